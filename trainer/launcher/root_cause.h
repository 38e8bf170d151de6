// RootCauseTracker: tells an attempt's first failure from the errors that follow from it. The Supervisor
// feeds it process exits and the sidecar's reports, on its thread. It does no I/O, and once the cause is set
// it stays.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "common/job/cause.h"
#include "common/os/clock.h"

namespace gradkeel {

// A process of this launcher's that has failed.
struct FailedProcess {
  int code = 1;
  std::string text;    // "rank 2 exited with code 7"
  std::string output;  // its last lines
  int worker = -1;
  int first_rank = -1;
  int ranks = 1;  // under perPod, all the worker's
};

// What a process has failed of, without whatever would differ between ranks that have the same bug: the error
// that ends its `output`, or else an exit code of its own. Empty if it shows neither.
std::string error_signature(int code, std::string_view output);

class RootCauseTracker {
 public:
  // The sidecar has failed the collectives. That alone ends nothing: a script may catch the error.
  void on_collective_failure(const Cause& cause);

  // A rank's program has been told that a group has failed, or with no cause has gone on since. If it fails
  // soon after the first, it has not caught that error, which is then the cause.
  void on_group_error(int rank, std::optional<Cause> cause, Clock::time_point now);

  // Sets the cause, unless there is one. `code` is what the launcher is to exit with.
  void set_cause(const Cause& cause, int code);

  void on_process_failed(const FailedProcess& failed, Clock::time_point now);

  // Keeps a failure back while the sidecar checks whether it follows from another rank's fault. Later
  // failures follow from it. False if it is not the first, and then belongs to on_process_failed().
  bool hold(const FailedProcess& failed);

  // Ends that. `culprit` is the sidecar's answer, if the process had given up waiting for another rank.
  void release(std::optional<Cause> culprit, Clock::time_point now);

  // After a rank has left a collective, the tracker waits for that rank's own exit, which says more. This
  // sets the cause without it. Call it at wait_until(), or when no process is left to wait for.
  void stop_waiting();
  Deadline wait_until() const { return wait_until_; }

  const std::optional<Cause>& collective_failure() const { return collective_failure_; }
  const std::optional<Cause>& cause() const { return cause_; }
  int code() const { return code_; }

  // The cause without the output that this launcher has shown already.
  const std::string& summary() const { return summary_; }

 private:
  struct GroupError {
    Cause cause;
    Clock::time_point told;
  };

  const Cause* uncaught_group_error(const FailedProcess& failed, Clock::time_point now) const;
  void set_cause(Cause cause, const FailedProcess& failed);

  std::map<int, GroupError> group_errors_;  // by rank
  std::optional<FailedProcess> held_;
  int64_t held_at_ms_ = 0;  // as in a Cause
  std::optional<Cause> collective_failure_;
  std::optional<FailedProcess> first_exit_after_failure_;
  Deadline wait_until_ = kNever;

  std::optional<Cause> cause_;
  int code_ = 0;
  std::string summary_;
};

}  // namespace gradkeel
