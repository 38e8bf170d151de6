// Finds the job in which no collective has finished anywhere for the stall timeout.
//
// Each worker times its own ranks, and says so in a report once they have been idle for that long. So workers
// that make progress send nothing. When all are idle, one of them asks for every rank's stack. The answers
// also show whether all are still idle, and only then does the attempt fail.
//
// Only the monitor's thread calls it. It does no I/O and reads no clock.
#pragma once

#include "sidecar/monitor/rank_tracker.h"

namespace gradkeel {

class StallDetector {
 public:
  struct Step {
    bool ask_workers = false;  // for a new report
    bool ask_for_stacks = false;
    // Set if the job has stalled. It holds the workers that have not answered.
    std::optional<std::set<int>> silent;
  };

  // `slack` is the time that a report may take to spread.
  StallDetector(Milliseconds timeout, int worker, Milliseconds slack)
      : timeout_(timeout), worker_(worker), slack_(slack) {}

  // Another worker's.
  void take(const Report& report) { is_any_other_idle_ |= report.is_idle; }

  // The time for which the ranks have been idle so far does not count.
  void start_again() { idle_for_ = {}; }

  // Call it after each reading of the logs. Returns a warning, once, if the timeout cannot be applied.
  std::optional<std::string> observe(const RankTracker& own, Clock::time_point now);

  // For the worker's report.
  bool is_idle() const { return is_idle_; }

  // `reports` must hold this worker's own, if it is idle. `heard` says when each other worker's came.
  Step decide(const HangAnalyzer& reports, std::span<const Clock::time_point> heard, bool has_wait,
              Clock::time_point now);

 private:
  struct Inquiry {
    Clock::time_point asked;
    bool is_for_stacks = false;
  };

  std::set<int> not_idle(const HangAnalyzer& reports, std::span<const Clock::time_point> heard,
                         Clock::time_point now) const;
  Step conclude(const HangAnalyzer& reports, std::span<const Clock::time_point> heard, Clock::time_point now);

  const Milliseconds timeout_;
  const int worker_;
  const Milliseconds slack_;

  std::optional<Clock::time_point> last_observed_;
  uint64_t progress_ = 0;
  bool has_begun_ = false;  // a collective has finished, here or elsewhere
  bool is_any_other_idle_ = false;
  Clock::duration idle_for_{};
  std::set<int> frozen_;  // ranks
  bool is_idle_ = false;
  bool has_warned_ = false;

  std::optional<Clock::time_point> all_idle_since_;
  std::optional<Clock::time_point> next_probe_;
  std::optional<Inquiry> inquiry_;
};

}  // namespace gradkeel
