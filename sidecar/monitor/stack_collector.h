// Gathers the stacks of all of this worker's ranks, when any worker asks for every rank's.
//
// Only the monitor's thread calls it. It does no I/O: it says which ranks to ask, and its result goes out in
// the worker's report. Workers that ask at about the same time share one answer.
#pragma once

#include "common/text/merged_stacks.h"
#include "sidecar/monitor/rank_tracker.h"

namespace gradkeel {

class StackCollector {
 public:
  // How long a rank has to answer.
  static constexpr auto kTimeout = 2s;

  // Returns the ranks to ask.
  std::vector<int> start(const RankTracker& own, Clock::time_point now);

  // The ranks about which to ask the launcher, each once: those without a connection at the start, and later
  // those that have not answered. It signals their processes.
  std::vector<int> take_ranks_to_signal(Clock::time_point now);

  // The rank's own answer, and the launcher's.
  void take(int rank, std::string_view text);
  void take_signalled(int rank, std::string_view text);

  // True once after each start(), when stacks() is complete.
  bool advance(Clock::time_point now);

  // Merged. Empty until it is complete, and again a few seconds later.
  const std::vector<StackReport>& stacks() const { return stacks_; }

 private:
  std::optional<Clock::time_point> began_;  // while it gathers
  Clock::time_point completed_;
  std::set<int> awaited_;
  std::set<int> unconnected_;  // of those
  std::set<int> signalled_;
  std::vector<RanksStack> gathered_;
  std::vector<StackReport> stacks_;
};

}  // namespace gradkeel
