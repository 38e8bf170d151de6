#include "trainer/client/call_runner.h"

#include <utility>

#include "trainer/client/eager_copy.h"

namespace gradkeel::client {
namespace {

// Looking takes a system call.
constexpr uint64_t kSmallCallsPerSpread = 32;

// For a counter with one writer at a time.
void add(std::atomic<uint64_t>& counter, uint64_t amount) {
  counter.store(counter.load(std::memory_order_relaxed) + amount, std::memory_order_relaxed);
}

}  // namespace

CallRunner::CallRunner(const Region& first, CallLogWriter& log)
    : totals_(first.control()), log_(log), calls_(first, log, interruption_) {}

CallRunner::CallRunner(const Region& first, uint64_t number, Fd file)
    : totals_(first.control()),
      region_number_(number),
      own_region_(std::in_place, static_cast<int>(first.members().size()), std::move(file)),
      own_log_(std::in_place, own_region_->call_log()),
      log_(*own_log_),
      calls_(*own_region_, log_, interruption_) {}

Work::State CallRunner::advance(Work& work, Deadline deadline) {
  if (!is_logged()) {
    if (is_interrupted()) return Work::State::kFailed;
    begin(work);
  }
  if (run(work, deadline)) return Work::State::kDone;
  return is_interrupted() ? Work::State::kFailed : Work::State::kPending;
}

// The log comes before the announcement. So once another rank has finished a call and exited, the monitor
// never finds this one absent from it.
void CallRunner::begin(Work& work) {
  work.input_copy.fill(work.inputs);
  calls_.log(work);
  if (work.group_memory) {
    calls_.start_without_sidecar();
    work.started = Clock::now();
    PodCall& call = pod_call_.emplace(work, scratch_);
    call.announce(stage_eagerly(call));
  } else {
    executor_ = post_to_sidecar(work);
  }
  is_logged_.store(true, std::memory_order_release);
}

// With post_to_sidecar(), the one place where the rank's data path is chosen.
bool CallRunner::run(const Work& work, Deadline deadline) {
  if (executor_ == nullptr) {
    if (!pod_call_->await_others(interruption_, deadline)) return false;
    lateness_ = pod_call_->lateness();
    switch (pod_call_->choose_path()) {
      case PodCall::Path::kEagerCopy:
        finish_eagerly(*pod_call_);
        if (pod_call_->number % kSmallCallsPerSpread == 0) pod_call_->spread_out();
        return true;
      case PodCall::Path::kFusedCopy:
        pod_call_->spread_out();
        executor_ = &storage_.emplace<FusedCopyExecutor>(*pod_call_, calls_);
        break;
      case PodCall::Path::kSidecar:
        pod_call_.reset();
        lateness_ = {};  // the sidecar counts it
        executor_ = post_to_sidecar(work);
    }
  }
  return executor_->advance(deadline);
}

Executor* CallRunner::post_to_sidecar(const Work& work) {
  calls_.post(work);
  if (work.on_gpu()) return &storage_.emplace<GpuExecutor>(calls_);
  if (work.place.buffer != 0) return &storage_.emplace<InPlaceExecutor>(calls_);
  return &storage_.emplace<SlotExecutor>(work, calls_);
}

void CallRunner::finish(const Work& work, Work::State state) {
  const bool is_done = state == Work::State::kDone;
  if (pod_call_) is_done ? add_to_totals(work) : pod_call_->withdraw();
  if (is_done) add(totals_.late_nanoseconds, std::exchange(lateness_, {}) / 1ns);
  executor_ = nullptr;
  storage_.emplace<std::monostate>();
  pod_call_.reset();
  const bool was_logged = is_logged();
  is_logged_.store(false, std::memory_order_release);
  // Once its group has failed, nobody waits for this rank's part any more.
  if (!was_logged || work.on_gpu() || (!is_done && !work.group->state->has_failed.load())) return;
  --calls_.control.in_flight;
  log_.finish_host_call();
}

void CallRunner::add_to_totals(const Work& work) const {
  uint64_t bytes = work.signature.bytes;
  if (work.signature.op == Op::kAllToAll) {
    for (const View& part : work.inputs) bytes += part.bytes();
  }
  const Clock::duration duration = Clock::now() - work.started;
  SharedTotals& totals = totals_.totals[static_cast<size_t>(work.signature.op)];
  add(totals.bytes, bytes);
  add(totals.nanoseconds, duration / 1ns);
  add(totals.bucket_of(duration), 1);
}

void CallRunner::interrupt() {
  interruption_.set("interrupted");
  calls_.control.for_rank.notify();
}

}  // namespace gradkeel::client
