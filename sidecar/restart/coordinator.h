// Coordinator: decides when a job that restarts in place starts an attempt, stops one, and ends.
//
// The sidecar of the list's first member has one for each list. It does no I/O and reads no clock: one thread
// tells it what has happened, calls tick() with the time, and sends the messages that come back. A restart
// takes at most five messages for each member.
//
// An attempt starts only when every member is ready, so no process of the last one is left anywhere. A
// failure is counted here only if every member is still there to tell how it ended. Otherwise the operator
// knows better why, counts it, and makes a new list.
#pragma once

#include <optional>
#include <vector>

#include "common/job/restart_delay.h"
#include "sidecar/peer/messages/restart_messages.h"

namespace gradkeel {

struct RestartPolicy {
  int backoff_limit = 0;
  std::vector<int> fatal_exit_codes;
  std::chrono::seconds first_delay = kFirstRestartDelay;
  // If not, a member that has gone ends the job, as does one that has not come within the start timeout.
  bool is_replaceable = false;
  Milliseconds start_timeout = 600s;
};

class Coordinator {
 public:
  using Outbox = std::vector<std::pair<int, RestartMessage>>;  // each with the worker that it is for

  // `earlier` is this sidecar's coordinator for the list before, if it had one.
  Coordinator(RestartPolicy policy, MemberList list, Clock::time_point now,
              const Coordinator* earlier = nullptr);

  const MemberList& list() const { return list_; }

  // The operator has given up on this list, or has made a later one, and has counted that.
  void withdraw();

  void on_connected(int worker);
  void on_lost(int worker, const std::string& why);
  void on_state(int worker, MemberState state);

  // A save that was made in that attempt has become whole on all ranks. So the job is in no crash loop, and
  // the back-off starts anew. It does nothing unless that attempt is the one under way.
  void on_saved(int attempt);

  Outbox tick(Clock::time_point now);

  // When tick() is due even if nothing happens.
  Deadline next_tick() const;

  bool has_ended() const { return status_.phase == RestartStatus::Phase::kEnded; }
  // Whether a member that has never been reached has yet to hear of the end.
  bool has_untold_members() const { return has_ended() && std::ranges::count(was_reached_, false) > 0; }
  RestartStatus status() const;

 private:
  struct Peer {
    bool is(MemberState::Phase phase) const { return state && state->phase == phase; }

    bool is_connected = false;
    bool was_told_to_stop = false;
    std::optional<MemberState> state;  // none until it has answered on this connection
  };

  bool are_all_ready() const;
  int job_failures() const { return status_.counts.failures + list_.by_operator.failures; }
  void start(Clock::time_point now);
  void stop_running_members();
  void conclude(Clock::time_point now);
  std::optional<FailedAttempt> find_failure() const;
  std::optional<JobEnd> end_after(const Cause& cause) const;
  void give_up_if_absent(Clock::time_point now);
  void end(std::optional<JobEnd> how, std::optional<Cause> cause);
  void send_to_all(const RestartMessage& message);
  std::string describe(int worker) const;

  const RestartPolicy policy_;
  const MemberList list_;
  const Clock::time_point created_;
  std::vector<Peer> peers_;
  std::vector<bool> was_reached_;  // by worker, at any time
  RestartStatus status_;
  bool is_withdrawn_ = false;
  bool is_in_attempt_ = false;  // one that it has started, and has yet to conclude
  Clock::time_point attempt_began_;
  Clock::time_point earliest_start_;
  std::optional<Cause> absence_;  // of the first member to go
  std::optional<Cause> last_failure_;
  std::optional<ExitOrder> exit_order_;
  Outbox outbox_;
};

}  // namespace gradkeel
