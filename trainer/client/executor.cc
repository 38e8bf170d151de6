#include "trainer/client/executor.h"

#include <algorithm>

namespace gradkeel::client {

void CallControl::log(const Work& work) {
  const Group& group = *work.group;
  ++control.in_flight;
  if (log_cursors_.size() > 2 * CallLog::kGroups)
    log_cursors_.clear();  // most have lost their entries by now
  CallLogWriter::GroupCursor& cursor = log_cursors_[group.id];
  cursor = {group.id, work.number, cursor.entry};
  log_.add_call(cursor, group.members, work.signature, work.timeout, work.first_gpu_step + work.gpu_steps,
                work.order);
  calls_logged_.store(calls_logged_.load() + 1, std::memory_order_release);
}

void CallControl::post(const Work& work) {
  const Group& group = *work.group;
  std::ranges::copy(group.members, region.members().begin());
  if (work.signature.op == Op::kAllToAll) {
    std::ranges::transform(work.inputs, region.send_bytes().begin(), &View::bytes);
    std::ranges::transform(work.outputs, region.recv_bytes().begin(), &View::bytes);
  }
  control.call = {.signature = work.signature,
                  .first_step = work.on_gpu() ? work.first_gpu_step : first_step_,
                  .timeout_ms = work.timeout.count(),
                  .factor = work.factor,
                  .group_size = group.size(),
                  .place = work.place,
                  .log_index = calls_logged_.load() - 1,
                  .waited_ns = work.group_memory ? (Clock::now() - work.started) / 1ns : 0};
  ++control.calls_posted;
}

void CallControl::mark_staged(uint64_t steps) const {
  control.steps_staged.store(first_step_ + steps);
  control.for_sidecar.notify();
}

bool CallControl::run_empty_step(Deadline deadline) const {
  if (control.steps_staged.load() <= first_step_) mark_staged(1);
  return await([this] { return is_done(0); }, deadline);
}

SlotExecutor::SlotExecutor(const Work& work, CallControl& calls)
    : work_(work),
      calls_(calls),
      plan_(work.signature.op, work.group->size()),
      steps_(plan_.steps(work.signature.bytes)) {}

bool SlotExecutor::advance(Deadline deadline) {
  const Region& region = calls_.region;
  const auto result_ready = [this] { return drained_ < staged_ && calls_.is_done(drained_); };
  const auto is_newly_agreed = [this] {
    return !knows_agreement_ && calls_.control.last_agreed.load() > calls_.first_step();
  };
  while (drained_ < steps_) {
    // Read first: whoever sees a result also sees the agreement.
    const bool has_result = result_ready();
    if (is_newly_agreed()) {
      // An all-to-all may take more steps than this rank can know, and a long link more slots.
      knows_agreement_ = true;
      steps_ = calls_.control.agreed_steps.load();
      slots_ = calls_.control.agreed_slots.load();
    } else if (has_result) {
      for (size_t part = 0; const View& view : work_.outputs) {
        view.write(drained_ * plan_.piece(), plan_.length(view.bytes(), drained_),
                   region.output(work_.signature.op, drained_, slots_) + part++ * plan_.piece());
      }
      ++drained_;
    } else if (!calls_.failure.is_set() && staged_ < std::min(steps_, drained_ + slots_)) {
      for (size_t part = 0; const View& view : work_.inputs) {
        view.read(staged_ * plan_.piece(), plan_.length(view.bytes(), staged_),
                  region.input(staged_, slots_) + part++ * plan_.piece());
      }
      calls_.mark_staged(++staged_);
    } else {
      // While all slots are full the sidecar has work, and a prompt wake-up gains nothing.
      const bool is_urgent = staged_ == steps_;
      if (!calls_.await([&] { return result_ready() || is_newly_agreed(); }, deadline, is_urgent))
        return false;
    }
  }
  calls_.end_call(steps_);
  return true;
}

bool InPlaceExecutor::advance(Deadline deadline) {
  if (!calls_.run_empty_step(deadline)) return false;
  calls_.end_call(1);
  return true;
}

GpuExecutor::GpuExecutor(const CallControl& calls) : calls_(calls) { calls.control.for_sidecar.notify(); }

bool GpuExecutor::advance(Deadline deadline) {
  return calls_.await([this] { return calls_.has_started(); }, deadline);
}

}  // namespace gradkeel::client
