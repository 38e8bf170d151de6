#include "trainer/client/call_runner.h"

#include <utility>

namespace gradkeel::client {

CallRunner::CallRunner(const Region& region, CallLogWriter& log, std::atomic<bool>& staging_is_busy)
    : log_(log), staging_is_busy_(staging_is_busy), calls_(region, log, interruption_) {}

CallRunner::CallRunner(uint64_t number, int world_size, Fd file, std::atomic<bool>& staging_is_busy)
    : region_number_(number),
      own_region_(std::in_place, world_size, std::move(file)),
      own_log_(std::in_place, own_region_->call_log()),
      log_(*own_log_),
      staging_is_busy_(staging_is_busy),
      calls_(*own_region_, log_, interruption_) {}

Work::State CallRunner::advance(Work& work, Deadline deadline) {
  if (!is_posted()) {
    if (is_interrupted()) return Work::State::kFailed;
    work.input_copy.fill(work.inputs);
    has_staging_ = work.pod_memory != nullptr && take_staging(work);
    calls_.post(work, work.pod_memory != nullptr && !has_staging_);
    is_posted_.store(true, std::memory_order_release);
    // The choice of its executor waits for the sidecar, so no executor can be the one to wake that.
    if (has_staging_) calls_.control.for_sidecar.notify();
  }
  if (executor_ == nullptr) executor_ = choose_executor(work, deadline);
  if (executor_ != nullptr && executor_->advance(deadline)) return Work::State::kDone;
  return is_interrupted() ? Work::State::kFailed : Work::State::kPending;
}

// The one place where the rank's data path is chosen. Whether a call that could be a fused copy is one
// depends on the other ranks, so the sidecar decides that. Null if the deadline or a failure came first.
Executor* CallRunner::choose_executor(const Work& work, Deadline deadline) {
  if (work.on_gpu()) return &storage_.emplace<GpuExecutor>(calls_);
  if (has_staging_) {
    const Control& control = calls_.control;
    const uint64_t first_step = calls_.first_step();
    if (!calls_.await([&] { return control.last_agreed.load() > first_step; }, deadline)) return nullptr;
    if (control.last_fused.load() > first_step) return &storage_.emplace<FusedCopyExecutor>(work, calls_);
    release_staging();
  }
  if (work.place.buffer != 0) return &storage_.emplace<InPlaceExecutor>(calls_);
  return &storage_.emplace<SlotExecutor>(work, calls_);
}

// A failed call never gives the staging area back, since other ranks may yet write to it.
void CallRunner::finish(const Work& work, Work::State state) {
  executor_ = nullptr;
  storage_.emplace<std::monostate>();
  const bool was_posted = is_posted();
  is_posted_.store(false, std::memory_order_release);
  if (!was_posted || work.on_gpu()) return;
  if (state == Work::State::kDone) {
    release_staging();
    log_.finish_host_call();
  } else if (work.group->state->has_failed.load()) {
    // Nobody waits for this rank's part any more.
    --calls_.control.in_flight;
    log_.finish_host_call();
  }
}

// Counters that are not 0 are those of a call that failed in an earlier process of this rank. Other ranks
// would take them for this call's, so the area then stays busy, as it did in that process.
bool CallRunner::take_staging(const Work& work) {
  if (staging_is_busy_.exchange(true)) return false;
  const StagingArea& own = work.pod_memory->staging_area(work.group->members[work.group->position]);
  return own.staged.load() == 0 && own.taken.load() == 0;
}

void CallRunner::release_staging() {
  if (std::exchange(has_staging_, false)) staging_is_busy_.store(false);
}

void CallRunner::interrupt() {
  interruption_.set("interrupted");
  calls_.control.for_rank.notify();
}

bool CallRunner::has_started() const {
  return is_posted() && calls_.control.calls_taken.load() == calls_.control.calls_posted.load();
}

}  // namespace gradkeel::client
