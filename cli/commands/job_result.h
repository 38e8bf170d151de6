// Waits for a TrainingJob and tells how it goes, for `gradkeel submit` and `gradkeel wait` on the main
// thread. The ranks' output goes to standard output, and the job's status to standard error.
#pragma once

#include "cli/cluster/connection.h"
#include "common/os/clock.h"

namespace gradkeel::cli {

inline constexpr int kExitCodeOfTimeout = 124;  // as timeout(1) has it

struct WaitOptions {
  bool with_logs = false;
  bool as_json = false;  // in place of the lines of status, one object on standard output at the end
  Deadline deadline = kNever;
};

// Returns the exit code. Ctrl-C ends the process and leaves the job running, with a message that says so.
int wait_for_result(const cluster::Options& cluster, const cluster::Connection& connection, const Json& job,
                    const WaitOptions& options);

}  // namespace gradkeel::cli
