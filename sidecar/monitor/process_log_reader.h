// Reads all the call logs of one process, which has one in each of its regions, and makes one report of them.
//
// Only the monitor's thread calls it. The logs are read one after another while the rank writes them. So the
// report says that the rank is blocked only if it was, without a break, from before the first reading until
// after the last.
#pragma once

#include <map>
#include <memory>

#include "sidecar/monitor/call_log_reader.h"

namespace gradkeel {

class ProcessLogReader {
 public:
  // `report` is what is known of the rank's earlier processes.
  ProcessLogReader(const CallLog& first, int rank, const RankReport& report);

  // `memory` keeps the log mapped.
  void open(uint64_t region, const CallLog& log, std::shared_ptr<const void> memory);

  // Reads it once more. The first log stays, since it has the sends and receives.
  void close(uint64_t region, RankReport& report);

  // These two are as for one log.
  std::vector<ObservedWait> read(RankReport& report, Clock::time_point now);
  uint64_t progress() const;

 private:
  struct Log {
    std::shared_ptr<const void> memory;
    CallLogReader reader;
  };

  void choose_last_call(RankReport& report) const;
  void forget_old_groups(RankReport& report);

  const CallLog first_;
  const int rank_;
  const RankReport earlier_;
  std::map<uint64_t, Log> logs_;  // by region
  uint64_t last_region_ = 0;
  uint64_t closed_progress_ = 0;
  size_t forget_at_ = 2 * CallLog::kGroups;  // groups in the report
};

}  // namespace gradkeel
