// The rank's side of the data paths. Each path is an Executor, and a CallRunner chooses one for each call.
//
// Only the thread that is running a queue's oldest collective uses any of this, so nothing here takes a
// lock. That may be another thread after a deadline, which is why an executor keeps its progress in members.
#pragma once

#include <unordered_map>

#include "common/error/failure.h"
#include "common/ipc/region.h"
#include "trainer/client/work.h"

namespace gradkeel::client {

// The counters in the region through which a rank and its sidecar pace one call after another.
class CallControl {
 public:
  CallControl(const Region& shared, CallLogWriter& log, const Failure& interruption)
      : region(shared), control(shared.control()), failure(interruption), log_(log) {}

  // Writes the call to the call log. It has started once the sidecar has taken it, or the rank says so.
  void log(const Work& work);
  void start_without_sidecar() const {
    control.calls_taken.store(calls_logged_.load(), std::memory_order_release);
  }
  bool has_started() const { return control.calls_taken.load() == calls_logged_.load(); }

  // Writes the logged call to the region. It does not wake the sidecar: the executor does, with its first
  // data.
  void post(const Work& work);

  // Waits for the sidecar to make `ready` true. False if the deadline or a failure came first. A wait that is
  // not urgent sleeps at once, without yielding first.
  bool await(const auto& ready, Deadline deadline, bool is_urgent = true) const {
    FutexEvent& event = control.for_rank;
    const auto over = [&] { return ready() || failure.is_set(); };
    if (Clock::now() < deadline) is_urgent ? event.wait(over, deadline) : event.wait_asleep(over, deadline);
    return ready();
  }

  // The rest is for calls in host memory. Steps are counted from the start of the current call.
  uint64_t first_step() const { return first_step_; }
  void mark_staged(uint64_t steps) const;
  bool is_done(uint64_t step) const { return control.steps_done[step % kSlots].load() > first_step_ + step; }

  // A call that bypasses the slots counts as one step with no data. This stages it and waits for its end.
  bool run_empty_step(Deadline deadline) const;

  void end_call(uint64_t steps) { first_step_ += steps; }

  const Region& region;
  Control& control;
  const Failure& failure;  // of the job, or of the present call's group

 private:
  CallLogWriter& log_;
  std::unordered_map<uint64_t, CallLogWriter::GroupCursor> log_cursors_;  // by group
  std::atomic<uint64_t> calls_logged_ = 0;  // has_started() may be called from any thread
  uint64_t first_step_ = 0;
};

// Carries out one collective that has been posted.
class Executor {
 public:
  virtual ~Executor() = default;

  // True when the next collective may be posted. False if the deadline or a failure came first; after a
  // deadline it can be called again.
  virtual bool advance(Deadline deadline) = 0;
};

// Copies the inputs into the region's slots and the results out, a step at a time.
class SlotExecutor final : public Executor {
 public:
  SlotExecutor(const Work& work, CallControl& calls);
  bool advance(Deadline deadline) override;

 private:
  const Work& work_;
  CallControl& calls_;
  const Plan plan_;
  uint64_t steps_;
  size_t slots_ = kSlots;
  bool knows_agreement_ = false;
  uint64_t staged_ = 0;
  uint64_t drained_ = 0;
};

// The data is in a shared buffer, where the sidecar reduces it. The rank only waits.
class InPlaceExecutor final : public Executor {
 public:
  explicit InPlaceExecutor(CallControl& calls) : calls_(calls) {}
  bool advance(Deadline deadline) override;

 private:
  CallControl& calls_;
};

// The copies are on a stream already (see Gpu::enqueue), so this only waits until the sidecar has read the
// call. The GPU finishes the work later.
class GpuExecutor final : public Executor {
 public:
  explicit GpuExecutor(const CallControl& calls);
  bool advance(Deadline deadline) override;

 private:
  const CallControl& calls_;
};

// The paths that need no sidecar are in eager_copy.h and fused_copy.h.

}  // namespace gradkeel::client
