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
  // `staging_is_busy` is shared by a rank's runners, since it has one staging area for fused copies.
  // This is for the rank's first region, which the caller keeps.
  CallRunner(const Region& region, CallLogWriter& log, std::atomic<bool>& staging_is_busy);

  // And this is for a further one.
  CallRunner(uint64_t number, int world_size, Fd file, std::atomic<bool>& staging_is_busy);

  uint64_t region_number() const { return region_number_; }

  // Posts the call if that is yet to do, and takes it as far as it gets by the deadline.
  Work::State advance(Work& work, Deadline deadline);

  // After advance() has said that the call is done or has failed.
  void finish(const Work& work, Work::State state);

  // Makes advance() fail, now or when it is next called.
  void interrupt();
  bool is_interrupted() const { return interruption_.is_set(); }

  // Of the present call. Once it has started, the monitor knows of it.
  bool is_posted() const { return is_posted_.load(); }
  bool has_started() const;

 private:
  Executor* choose_executor(const Work& work, Deadline deadline);
  bool take_staging(const Work& work);
  void release_staging();

  const uint64_t region_number_ = 0;
  const std::optional<Region> own_region_;
  std::optional<CallLogWriter> own_log_;
  CallLogWriter& log_;
  std::atomic<bool>& staging_is_busy_;
  Failure interruption_;
  CallControl calls_;

  // The state of the present call.
  std::atomic<bool> is_posted_ = false;
  bool has_staging_ = false;
  Executor* executor_ = nullptr;  // null until chosen; it lives in the variant, so no call allocates one
  std::variant<std::monostate, SlotExecutor, InPlaceExecutor, FusedCopyExecutor, GpuExecutor> storage_;
};

}  // namespace gradkeel::client
