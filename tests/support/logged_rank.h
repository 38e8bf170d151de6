// A call log in ordinary memory, with a rank that only writes to it. Nothing carries out its collectives.
//
// The monitor's tests use it. One thread plays the rank, and may be another than the one that reads the log.
#pragma once

#include <map>
#include <vector>

#include "common/ipc/call_log.h"

namespace gradkeel {

class LoggedRank {
 public:
  explicit LoggedRank(int world_size)
      : memory(CallLog::size_for(world_size)), log(progress, memory.data(), world_size), writer(log) {}

  // Posts a collective, which has yet to start.
  void post(const std::vector<int>& members, Signature signature = {}, Milliseconds timeout = -1ms) {
    CallLogWriter::GroupCursor& group = groups_[members];
    group.digest = digest_of(members);
    signature.sequence = group.calls;
    writer.add_call(group, members, signature, timeout, signature.on_gpu != 0 ? ++gpu_steps_ : 0);
    ++progress.calls_posted;
  }

  void start(const std::vector<int>& members, const Signature& signature = {}, Milliseconds timeout = -1ms) {
    post(members, signature, timeout);
    ++progress.calls_taken;
  }

  void finish() {
    writer.clear_blocked();
    writer.finish_host_call();
  }

  // No other thread of it can make a call.
  void block(uint64_t last_region = 0) { writer.set_blocked(last_region); }

  CallProgress progress;
  std::vector<std::byte> memory;
  const CallLog log;
  CallLogWriter writer;

 private:
  std::map<std::vector<int>, CallLogWriter::GroupCursor> groups_;
  uint64_t gpu_steps_ = 0;
};

}  // namespace gradkeel
