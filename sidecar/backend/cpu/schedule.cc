#include "sidecar/backend/cpu/schedule.h"

#include <algorithm>

namespace gradkeel::cpu {

void Schedule::add_copies(Rounds rounds) {
  for (auto& [sent, received] : rounds) {
    Stage& stage = add_stage();
    if (sent) stage.sent.push_back(std::move(*sent));
    if (!received) continue;
    const size_t bytes = total_bytes(received->parts);
    stage.received.push_back({.pod = received->pod, .bytes = bytes, .parts = std::move(received->parts)});
  }
}

bool Schedule::can_advance() const {
  return std::ranges::all_of(posted_, [](const auto& receive) { return receive->is_over(); });
}

bool Schedule::advance(Exchange& exchange, const std::function<void()>& wake) {
  for (; current_ < stages_.size(); ++current_) {
    if (posted_.empty()) begin(stages_[current_], exchange, wake);
    if (!can_advance()) return false;
    finish(stages_[current_]);
  }
  return true;
}

void Schedule::begin(const Stage& stage, Exchange& exchange, const std::function<void()>& wake) {
  if (stage.work) stage.work();
  for (const Incoming& each : stage.received)
    posted_.push_back(exchange.post(each.pod, each.bytes, each.parts, wake));
  for (const PodMessage& each : stage.sent) exchange.send_parts(each.pod, each.parts);
}

void Schedule::finish(const Stage& stage) {
  for (size_t i = 0; i < posted_.size(); ++i) {
    const Incoming& incoming = stage.received[i];
    const std::optional<Payload> elsewhere = posted_[i]->finish();
    if (incoming.use) {
      incoming.use(elsewhere ? elsewhere->data() : incoming.parts.front().data());
    } else if (elsewhere) {
      copy_to_parts(elsewhere->data(), incoming.parts);
    }
  }
  posted_.clear();
}

}  // namespace gradkeel::cpu
