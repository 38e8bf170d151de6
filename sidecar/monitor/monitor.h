// Decides, from the ranks' call logs and the other workers' reports, who is late, who disagrees and when a
// wait has lasted too long. Nothing in a collective's own path has a deadline: all timeouts are kept here.
//
// It does no I/O and reads no clock. One thread tells it what has happened, calls tick() with the time, and
// carries out the Actions that come back; in the sidecar that is MonitorThread. It links no backend, so it
// works the same whoever carries out the collectives.
#pragma once

#include <map>
#include <optional>
#include <set>

#include "sidecar/monitor/call_comparer.h"
#include "sidecar/monitor/lateness_tracker.h"
#include "sidecar/monitor/left_behind.h"
#include "sidecar/monitor/presence_policy.h"
#include "sidecar/monitor/stack_collector.h"
#include "sidecar/monitor/stall_detector.h"

namespace gradkeel {

struct Timeouts {
  std::optional<Milliseconds> hang;   // in place of each call's own timeout. A watched call has no other
  Milliseconds start = 600s;          // for a rank that has yet to connect
  Milliseconds late = 60s;            // before a warning
  std::optional<Milliseconds> stall;  // in which no collective finishes anywhere
};

class Monitor {
 public:
  struct Config {
    RankMap ranks;
    int worker = 0;
    std::string node;
    std::vector<std::string> gpus;  // UUIDs, in rank order; none for CPU ranks
    Timeouts timeouts;

    // A coordinator has started the attempt, as for a restart in place. Then every worker's launcher is known
    // to run, and every monitor lasts until the attempt is over everywhere. So it sends far fewer reports.
    bool is_coordinated = false;
  };

  struct Actions {
    std::optional<Cause> fail;          // the attempt
    bool stop_job = false;              // the ranks have had their time to act on that failure
    std::optional<Report> publish;      // to the other workers
    std::vector<int> ask_for_stack;     // these ranks
    std::vector<int> ask_for_output;    // the launcher, about these ranks
    std::vector<int> signal_for_stack;  // have the launcher do that to these ranks
    bool all_launched = false;          // once, when every worker's launcher has started

    std::vector<GroupFailMessage> fail_groups;  // a call on each has passed the script's own timeout

    std::optional<std::string> warning;        // for the user
    std::optional<std::string> stall_in_full;  // for the log, if `fail` has no room for every stack

    // What watched calls have added to the metrics.
    std::vector<CallTotals> totals;
    std::map<int, Clock::duration> lateness;  // by rank

    // The answer to ask_for_all_stacks.
    std::optional<std::string> all_stacks;

    // The answer to check_exit: a Cause as text, or nothing.
    std::optional<std::string> exit_checked;

    // These are set when they have changed.
    std::optional<std::map<int, Clock::duration>> waiting;  // how long, by rank
    std::optional<std::string> late_warning;                // empty when nobody is late any more
    std::optional<bool> is_debugging;                       // whether any rank of the job is in a debugger
  };

  // Call tick() at least this often, and sooner while is_busy().
  static constexpr auto kTickPeriod = 100ms;

  explicit Monitor(Config config);

  RankTracker& ranks() { return tracker_; }

  // Another worker's, which has been validated.
  void take_report(int worker, Report report) { new_reports_[worker] = std::move(report); }

  // A group has failed, by this monitor's decision or another's. Its calls are timed no more.
  void take_group_failure(const GroupFailMessage& failed);

  // The answers to ask_for_stack, signal_for_stack and ask_for_output.
  void take_stack(int rank, std::string_view text);
  void take_signalled_stack(int rank, std::string_view text) { stacks_.take_signalled(rank, text); }
  void take_output(int rank, std::string_view text);

  // Whether a rank of this worker is in a debugger. While any worker's is, no timeout runs, and afterwards
  // each starts from zero.
  void set_debugging(bool is_debugging);

  // For `gradkeel stacks`. Requests that come before the answer share it.
  void ask_for_all_stacks();

  // The launcher is about to say how its ranks have ended. First their last watched calls are compared with
  // the other ranks', which may yet fail the attempt. If they had given up a wait, the answer says for whom.
  void check_exit(ExitedRanks ranks) { exit_check_ = {ranks}; }

  // Once the attempt has failed, for whatever reason, no wait is timed any more.
  Actions tick(Clock::time_point now, bool has_failed);

  bool is_busy() const { return query_ || must_publish_ || exit_check_ || comparer_.query(); }

  // What to publish last: every rank has exited. Nobody needs that at the end of a coordinated attempt.
  std::optional<Report> final_report(Clock::time_point now);

 private:
  using Key = ObservedWait::Key;

  static constexpr auto kAnswerTimeout = 1s;
  // A disagreement is named within 2 s, even if a worker does not answer or a member never makes the call.
  static constexpr auto kCallsAnswerTimeout = 600ms;
  // After a timeout that fails the job, the ranks that waited get an exception, and this long to act on it
  // before they are stopped with the culprit. A script may have plans of its own for a timeout that it has
  // set itself.
  static constexpr auto kGraceAfterJobsTimeout = 2s;
  static constexpr auto kGraceAfterScriptsTimeout = 30s;

  struct Timer {
    Clock::time_point since;  // of the last progress
    Clock::time_point starting_since;
    uint64_t activity = 0;
    bool starting = false;  // a rank that it waits for has yet to connect
    bool published = false;
    bool warned = false;
    std::optional<WatchedWait> watched;
  };
  // A rank's last long watched wait, until it calls NCCL again. A framework's timeout aborts the communicator
  // or ends the process, and the wait is explained then, while the rank that it was for is still there.
  struct EndedWait {
    ObservedWait observed;
    Milliseconds length{};
    uint64_t calls_made = 0;
    bool is_explained = false;
    std::optional<Cause> cause;
  };
  // From this worker's last warning.
  struct LateStack {
    Key key;
    int rank = 0;
    std::string text;
  };
  struct ExitCheck {
    ExitedRanks ranks;
    std::optional<Clock::time_point> asked;
  };
  // Before a rank is blamed for a wait, every worker is asked for a new report, and then the culprit's worker
  // for that rank's diagnostics.
  struct Query {
    Key key;
    Clock::time_point asked_all;
    std::optional<Clock::time_point> asked_culprit;
    std::set<int> silent;  // workers that did not answer
  };
  struct StackRequest {
    std::optional<Clock::time_point> asked;
    Clock::time_point earliest_answer;
  };
  // About one of this worker's ranks.
  struct DiagnosticsRequest {
    Clock::time_point began;
    bool awaits_stack = false;
    bool awaits_output = false;
    bool is_complete = false;  // answered, or given up on
    RankReport::Diagnostics diagnostics;
  };

  void take_new_reports();
  void note_debugging(int worker, bool is_debugging);
  void report_presence(RankTracker::Changes changes);
  void check_for_stall(bool has_wait);
  void gather_stacks();
  void advance_stack_request();  // in stack_request.cc
  void expire_diagnostics();
  bool has_answered(int worker, Clock::time_point asked) const;
  std::set<int> silent_since(Clock::time_point asked) const;
  bool advance_query(const ObservedWait& observed);
  void ask_workers(int suspect);
  void request_diagnostics(int rank);
  Report own_report() const;
  void publish();
  void update_late_warning(bool is_over);

  // In wait_timers.cc.
  void update_timers(const std::vector<ObservedWait>& waits);
  std::optional<Cause> check(const ObservedWait& observed);
  std::optional<Cause> time_out(const ObservedWait& observed, Milliseconds limit,
                                const std::set<int>& silent);
  bool can_fail_alone(const ObservedWait& observed) const;
  void check_left_behind();
  void find_blocked_ranks(const std::vector<ObservedWait>& waits);
  std::optional<Milliseconds> exceeded_limit(const Wait& wait, const Timer& timer) const;

  // In watched_calls.cc.
  uint64_t watched_changes() const;
  void report_watched_calls();
  void compare_watched_calls();
  void remember_ended_waits(const std::map<Key, Timer>& continuing);
  void explain_ended_waits();

  // In exit_check.cc.
  void advance_exit_check(bool has_failed);
  bool asks_only_witnesses(const ExitCheck& check) const;
  bool is_witness(int worker, int of) const;
  bool has_heard_enough(const ExitCheck& check) const;
  void answer_failed_exit(int worker, const Report& report);

  const Config config_;
  const Milliseconds slack_;  // a report takes longer to spread in a large job, and costs more
  RankTracker tracker_;
  HangAnalyzer analyzer_;
  CallComparer comparer_;
  LatenessTracker lateness_;
  StackCollector stacks_;
  LeftBehindRanks left_behind_;
  std::optional<StallDetector> stall_;      // if there is a stall timeout
  std::optional<PresencePolicy> presence_;  // if the attempt is coordinated

  // Of the tick that is under way.
  Clock::time_point now_;
  Actions actions_;

  std::optional<Clock::time_point> last_tick_;
  std::map<int, Report> new_reports_;
  std::vector<Clock::time_point> last_heard_;  // by worker
  std::set<int> debugging_workers_;
  std::map<Key, Timer> timers_;
  std::map<int, uint64_t> blocked_;  // by rank: RankReport::blocked, where that is to be reported
  std::optional<Query> query_;
  uint64_t queries_ = 0;
  uint64_t stack_queries_ = 0;
  std::optional<StackRequest> stack_request_;
  uint64_t failed_exits_ = 0;
  int suspect_ = -1;
  std::map<int, DiagnosticsRequest> diagnostics_;  // by rank
  std::optional<std::pair<Key, std::string>> late_warning_;
  Clock::time_point next_publication_;
  std::map<int, EndedWait> ended_waits_;  // by rank
  std::optional<LateStack> late_stack_;
  std::optional<ExitCheck> exit_check_;
  uint64_t changes_compared_ = 0;  // as watched_changes() was then
  uint64_t changes_reported_ = 0;
  bool has_uncompared_reports_ = false;
  Clock::time_point next_comparison_;
  Clock::time_point next_watch_report_;
  Deadline stop_job_at_ = kNever;
  bool must_publish_ = false;
  bool all_launched_ = false;
  bool has_warned_ = false;
};

}  // namespace gradkeel
