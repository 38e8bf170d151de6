// Takes collectives through one region, one at a time, each with the executor of its data path.
//
// Collectives owns it. advance() is called outside that class's lock, by the one thread that is running the
// queue. The other methods are called under the lock. A runner that has been interrupted starts no further
// call: the sidecar may still be at work in its region, and the counters there say nothing any more.
#pragma once

#include <atomic>
#include <optional>
#include <variant>

#include "trainer/client/executor.h"
#include "trainer/client/fused_copy.h"

namespace gradkeel::client {

class CallRunner {
 public:
  // This is for the rank's first region, which the caller keeps.
  CallRunner(const Region& first, CallLogWriter& log);

  // And this is for a further one.
  CallRunner(const Region& first, uint64_t number, Fd file);

  uint64_t region_number() const { return region_number_; }

  // Begins the call if that is yet to do, and takes it as far as it gets by the deadline.
  Work::State advance(Work& work, Deadline deadline);

  // After advance() has said that the call is done or has failed.
  void finish(const Work& work, Work::State state);

  // Makes advance() fail, now or when it is next called.
  void interrupt();
  bool is_interrupted() const { return interruption_.is_set(); }

  // Of the present call. Once it has started, the monitor knows of it.
  bool is_logged() const { return is_logged_.load(); }
  bool has_started() const { return is_logged() && calls_.has_started(); }

 private:
  void begin(Work& work);
  bool run(const Work& work, Deadline deadline);
  Executor* post_to_sidecar(const Work& work);
  void add_to_totals(const Work& work) const;

  Control& totals_;  // the first region's, for all
  const uint64_t region_number_ = 0;
  const std::optional<Region> own_region_;
  std::optional<CallLogWriter> own_log_;
  CallLogWriter& log_;
  Failure interruption_;
  CallControl calls_;
  Scratch scratch_;

  // The state of the present call.
  std::atomic<bool> is_logged_ = false;
  std::optional<PodCall> pod_call_;  // until it is posted to the sidecar
  Clock::duration lateness_{};
  Executor* executor_ = nullptr;  // null until chosen; it lives in the variant, so no call allocates one
  std::variant<std::monostate, SlotExecutor, InPlaceExecutor, FusedCopyExecutor, GpuExecutor> storage_;
};

}  // namespace gradkeel::client
