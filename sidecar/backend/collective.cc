#include "sidecar/backend/collective.h"

#include "common/text.h"
#include "sidecar/transport/transport.h"

namespace gradkeel {
namespace {

class TransportExchange final : public Exchange {
 public:
  TransportExchange(Transport& transport, const Collective::Terms& terms, uint64_t step)
      : Exchange(static_cast<int>(terms.group->pods.size()), terms.group->own),
        transport_(transport),
        terms_(terms),
        tag_{terms.group->id, terms.number, step} {}

  void send(int pod, std::span<const Bytes> parts) override {
    transport_.send(terms_.group->pods[pod].worker, tag_, parts, kNever);
  }

  Payload receive(int pod, size_t bytes) override {
    const int worker = terms_.group->pods[pod].worker;
    Payload payload = transport_.receive(worker, tag_, kNever).value();
    if (payload.size() != bytes)
      throw Error(cat("worker ", worker, " sent ", payload.size(), " bytes, not ", bytes));
    return payload;
  }

 private:
  Transport& transport_;
  const Collective::Terms& terms_;
  Tag tag_;
};

}  // namespace

std::unique_ptr<Exchange> Collective::Terms::exchange(Transport& transport, uint64_t step) const {
  return std::make_unique<TransportExchange>(transport, *this, step);
}

Collective::Collective(Terms agreed, uint64_t largest_part, Transport& transport, const Failure& failure,
                       std::function<void(const Collective&)> on_finished)
    : terms(std::move(agreed)),
      plan(terms.signature().op, terms.group->size()),
      steps(plan.steps(largest_part)),
      transport_(transport),
      failure_(failure),
      on_finished_(std::move(on_finished)),
      parts_left_(terms.signature().on_gpu != 0 ? terms.local.size() : steps) {
  for (const Participant& participant : terms.local) participant.region->control().agreed_steps.store(steps);
}

void Collective::await_inputs(uint64_t step) const {
  for (const Participant& participant : terms.local) {
    Control& control = participant.region->control();
    const auto staged = [&] { return control.steps_staged.load() > participant.call.first_step + step; };
    control.for_sidecar.wait([&] { return staged() || failure_.tripped(); }, kNever);
    failure_.throw_if_tripped();
    // Follows the thread that last used the slot. The rank orders them too, but out of a sanitizer's sight.
    std::ignore = control.steps_done[step % kSlots].load();
  }
}

void Collective::count_down() {
  if (parts_left_.fetch_sub(1) == 1) on_finished_(*this);
}

void Collective::finish_on_gpu() { count_down(); }

void Collective::finish_step(uint64_t step) {
  count_down();
  for (const Participant& participant : terms.local) {
    Control& control = participant.region->control();
    control.steps_done[step % kSlots].store(participant.call.first_step + step + 1);
    control.for_rank.ring();
  }
}

}  // namespace gradkeel
