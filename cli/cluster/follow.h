// Follows a TrainingJob to its end: its status, and if asked the output of its pods, through every restart.
// `gradkeel submit`, `wait` and `logs --follow` call it on the main thread.
//
// One thread watches the job, one its pods, and one reads each log. They hand what they learn to the calling
// thread, which alone holds the state and calls the handlers. Only `write` is called on the logs' threads,
// one at a time. All of them have ended when follow() returns.
#pragma once

#include <functional>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "cli/cluster/connection.h"
#include "cli/cluster/pod_log.h"
#include "common/os/clock.h"

namespace gradkeel::cluster {

struct FollowOptions {
  std::optional<LogSelection> logs;  // it also ends once the last of these attempts is over
  Deadline deadline = kNever;
  LineWriter write;
  std::function<void(const Json& job)> on_status;  // optional; for each change before the job's end
  std::function<void(const std::string&)> on_note;
  std::function<void(const std::string&)> on_unreadable_log;  // it may throw, to give up
};

struct FollowResult {
  enum class End : uint8_t { kFinished, kDeleted, kAttemptOver, kTimedOut, kReaderLeft };

  End end = End::kFinished;
  Json job;  // as it was last seen
};

// It waits out a cluster that cannot be reached. Throws Error if the cluster refuses to show the job.
FollowResult follow(const Connection& connection, const Json& job, const FollowOptions& options);

}  // namespace gradkeel::cluster
