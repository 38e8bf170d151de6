// Measures how long a step takes, from the times at which rank 0 reports its steps.
//
// ProgressMetrics has one, and calls it under a lock. It reads no clock. The pace is the mean over the last
// quarter of an hour, so it includes evaluations and checkpoints. A restart is neither slow nor fast
// training: only two reports of one process are ever compared, and the old pace holds until there are two.
#pragma once

#include <cstdint>
#include <deque>

namespace gradkeel {

class StepPace {
 public:
  // `seconds` is the time of the report, by a monotonic clock of that process.
  void add(uint64_t process, double seconds, int64_t step);

  // 0 until it is known.
  double seconds_per_step() const { return seconds_per_step_; }

 private:
  struct Reading {
    double seconds = 0;
    int64_t step = 0;
  };

  uint64_t process_ = 0;
  Reading latest_;
  std::deque<Reading> window_;  // at least a second apart, the oldest first
  double seconds_per_step_ = 0;
};

}  // namespace gradkeel
