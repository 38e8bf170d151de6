// Finds a rank that has been left behind: a call timed out waiting for it, the rank that waited has exited,
// and it has finished nothing since. Nobody waits for it any more, so nothing else would end the job.
//
// Only the monitor's thread calls it. Each worker looks after its own ranks.
#pragma once

#include <map>
#include <optional>

#include "sidecar/monitor/rank_tracker.h"

namespace gradkeel {

class LeftBehindRanks {
 public:
  // So long after that exit, the rank counts as stuck.
  static constexpr auto kGrace = 30s;

  // A timeout for which a rank of this worker is blamed.
  void take(const GroupFailMessage& timeout, const RankTracker& own) {
    suspects_[timeout.cause.rank] = {timeout, own.progress_of(timeout.cause.rank)};
  }

  // The time so far does not count.
  void start_again() {
    for (auto& [rank, suspect] : suspects_) suspect.stuck_at = kNever;
  }

  // Returns the timeout's cause, once.
  std::optional<Cause> find(const RankTracker& own, const HangAnalyzer& reports, Clock::time_point now) {
    const auto has_exited = [&](int rank) {
      const RankReport* report =
          std::ranges::count(own.ranks(), rank) > 0 ? &own.report(rank) : reports.of_rank(rank);
      return report != nullptr && report->presence == RankReport::Presence::kExited;
    };
    std::erase_if(suspects_, [&](const auto& entry) {
      return has_exited(entry.first) || own.progress_of(entry.first) != entry.second.progress;
    });
    for (auto& [rank, suspect] : suspects_) {
      if (has_exited(static_cast<int>(suspect.timeout.waiting_rank)))
        suspect.stuck_at = std::min(suspect.stuck_at, now + kGrace);
      if (now < suspect.stuck_at) continue;
      Cause cause = std::move(suspect.timeout.cause);
      suspects_.clear();
      return cause;
    }
    return std::nullopt;
  }

 private:
  struct Suspect {
    GroupFailMessage timeout;
    uint64_t progress = 0;
    Deadline stuck_at = kNever;
  };

  std::map<int, Suspect> suspects_;  // by rank
};

}  // namespace gradkeel
