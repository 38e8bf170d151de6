// Finds a rank that has been left behind: a call timed out waiting for it, the rank that waited has exited,
// and it has finished nothing since. Nobody waits for it any more, so nothing else would end the job.
//
// Only the monitor's thread calls it. Each worker looks after its own ranks.
#pragma once

#include <map>
#include <optional>

#include "common/text/text.h"
#include "sidecar/monitor/rank_tracker.h"

namespace gradkeel {

class LeftBehindRanks {
 public:
  // So long after that exit, the rank counts as stuck.
  static constexpr auto kGrace = 30s;

  // Each of this worker's ranks that held up the call is followed from now on.
  void take(const GroupFailMessage& timeout, const RankTracker& own, int worker) {
    for (const int rank : own.ranks()) {
      if (std::ranges::count(timeout.culprits, rank) == 0) continue;
      Suspect& suspect = suspects_[rank] = {timeout.cause, timeout.waiting_rank, own.progress_of(rank)};
      if (rank != timeout.cause.rank)
        suspect.cause.text += cat("\nRank ", rank, " has finished no call since");
      suspect.cause.rank = rank;
      suspect.cause.worker = worker;
    }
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
      if (has_exited(static_cast<int>(suspect.waiting_rank)))
        suspect.stuck_at = std::min(suspect.stuck_at, now + kGrace);
      if (now < suspect.stuck_at) continue;
      Cause cause = std::move(suspect.cause);
      suspects_.clear();
      return cause;
    }
    return std::nullopt;
  }

 private:
  struct Suspect {
    Cause cause;
    uint64_t waiting_rank = 0;
    uint64_t progress = 0;
    Deadline stuck_at = kNever;
  };

  std::map<int, Suspect> suspects_;  // by rank
};

}  // namespace gradkeel
