// What this worker's ranks are doing: whether each is there, and what its call logs say.
//
// Only the monitor's thread calls it. It makes the worker's Report. A rank's log is read once more when the
// rank disconnects, so a report that says that a rank has gone also has all the calls that it made.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <ranges>
#include <vector>

#include "sidecar/monitor/nccl_log_reader.h"
#include "sidecar/monitor/process_log_reader.h"

namespace gradkeel {

// What the monitor is given of a rank's process.
struct RankProcess {
  int generation = 0;  // how many processes have been this rank, this one included
  CallLog log;
  std::shared_ptr<const void> memory;  // keeps the log mapped
  std::function<bool()> is_frozen;     // by a signal or a debugger
};

class RankTracker {
 public:
  struct Changes {
    bool any() const { return has_launch || has_arrival || has_departure; }

    bool has_launch = false;  // of the sidecar or the launcher
    bool has_arrival = false;
    bool has_departure = false;
  };

  // `gpus` has a UUID for each of the worker's ranks, or nothing.
  RankTracker(const RankMap& ranks, int worker, std::string node, const std::vector<std::string>& gpus);

  void launch();
  void connect(int rank, RankProcess process);
  void disconnect(int rank);
  void exit(int rank);

  // The logs in a connected rank's further regions. `memory` keeps one mapped.
  void open_log(int rank, uint64_t region, const CallLog& log, std::shared_ptr<const void> memory);
  void close_log(int rank, uint64_t region);

  // A rank's NCCL calls. It may have any number of such processes, with or without the one above.
  NcclLogReader& watched(int rank) { return at(rank).watched; }
  const NcclLogReader& watched(int rank) const { return ranks_.at(rank - first_rank_).watched; }

  auto ranks() const { return std::views::iota(first_rank_, first_rank_ + static_cast<int>(ranks_.size())); }

  // With the launcher gone, no rank is left or can come.
  void exit_all();

  // Reads the logs, and returns what the ranks are waiting in.
  std::vector<ObservedWait> read_logs(Clock::time_point now, const SlowestMembers& slowest = {});

  // As of that reading.
  Report report() const;
  const RankReport& report(int rank) const { return ranks_.at(rank - first_rank_).report; }

  bool has_launcher() const { return launched_ && !launcher_gone_; }

  // Now, and not as of the last reading.
  bool is_frozen(int rank) const;

  // It changes whenever a reading shows that a collective, a send or a receive has finished.
  uint64_t progress() const;
  uint64_t progress_of(int rank) const;  // the same, of its present process

  // Since it was last called.
  Changes take_changes() { return std::exchange(changes_, {}); }

 private:
  struct Rank {
    NcclLogReader watched;
    RankReport report;
    bool exited = false;
    std::optional<RankProcess> process;  // these two while it is connected
    std::optional<ProcessLogReader> reader;
  };

  Rank& at(int rank) { return ranks_.at(rank - first_rank_); }
  void set_presence(Rank& rank, RankReport::Presence presence);

  const int first_rank_;
  const std::string node_;
  std::vector<Rank> ranks_;
  bool launched_ = false;
  bool launcher_gone_ = false;
  Changes changes_{.has_launch = true};
  uint64_t earlier_progress_ = 0;  // of processes that have disconnected
};

}  // namespace gradkeel
