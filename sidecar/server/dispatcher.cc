#include "sidecar/server/dispatcher.h"

#include "common/os/thread.h"
#include "common/text/text.h"

namespace gradkeel {

Dispatcher::Dispatcher(const Context& context, std::shared_ptr<Region> region, bool serves_gpu)
    : context_(context),
      region_(std::move(region)),
      serves_gpu_(serves_gpu),
      thread_(start_thread("to serve collectives", [this](const std::stop_token& stopping) {
        run(stopping);
        has_ended_.store(true);
      })) {}

void Dispatcher::run(const std::stop_token& stop) try {
  Control& control = region_->control();
  const auto wake = [&] { control.for_sidecar.notify(); };
  const std::stop_callback on_stop(stop, wake);
  const std::stop_callback on_failure(context_.failure.token(), wake);
  const auto ending = [&] { return stop.stop_requested() || context_.failure.is_set(); };

  std::vector<int> members;
  for (uint64_t index = 0;; ++index) {
    control.for_sidecar.wait([&] { return control.calls_posted.load() > index || ending(); }, kNever);
    if (ending()) return;
    serve_call(members);
  }
} catch (const InvalidInput& error) {
  context_.failure.set(cat("rank ", context_.rank, " made an impossible call: ", error.what()));
} catch (const std::exception& error) {
  context_.failure.set(error.what());
}

void Dispatcher::serve_call(std::vector<int>& members) const try {
  Control& control = region_->control();
  Participant participant = read_call(members);
  const bool on_gpu = participant.call.signature.on_gpu != 0;
  if (on_gpu && !serves_gpu_)
    throw InvalidInput(context_.groups.has_gpus() ? "it is not in the region for its GPU" : "it has no GPU");
  // Before the call counts as taken, since the rank may release the group from then on.
  const GroupTable::Handle group = context_.held.hold(participant.call.signature, members);
  control.calls_taken.store(participant.call.log_index + 1);
  // Only after a call on a GPU does the rank wait for this, since it posts its next one straight away.
  if (on_gpu) control.for_rank.notify();
  const auto [collective, thread_index] = context_.groups.join(*group, std::move(participant));
  const Participant& own = collective->participant(context_.rank);
  own.executor->run(collective, own, thread_index);
} catch (const GroupError&) {
  // All groups' steps on a GPU take their turns in one buffer, so none can be left out.
  if (serves_gpu_) throw;
}

// Copies first and checks the copy, since the rank can write to its region at any time.
Participant Dispatcher::read_call(std::vector<int>& members) const {
  Participant participant{
      .rank = context_.rank, .region = region_, .call = region_->control().call, .arrived = Clock::now()};
  const PostedCall& call = participant.call;
  if (call.group_size < 1 || std::cmp_greater(call.group_size, region_->members().size())) {
    throw InvalidInput(cat("a group of ", call.group_size, " ranks"));
  }
  validate(call.signature, call.group_size, call.factor);
  participant.arrived -=
      std::clamp<Clock::duration>(call.waited_ns * 1ns, {}, participant.arrived.time_since_epoch());
  const auto copy = [&](auto table, auto& into) {
    into.assign(table.begin(), table.begin() + call.group_size);
  };
  copy(region_->members(), members);
  participant.position = static_cast<int>(std::ranges::find(members, context_.rank) - members.begin());
  if (participant.position == call.group_size) throw InvalidInput("it is not in the group");
  if (call.signature.op == Op::kAllToAll) {
    copy(region_->send_bytes(), participant.send_bytes);
    copy(region_->recv_bytes(), participant.recv_bytes);
  }
  return participant;
}

}  // namespace gradkeel
