// Reads one of a process's call logs, and says what that rank has called and what it is waiting in.
//
// Only the monitor's thread calls it. The rank writes the log meanwhile, and may write anything: whatever
// comes out of here names only ranks of the world and known operations, and a reading takes bounded time.
// A reading that meets a half-written entry is dropped, and the previous one stands.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "common/ipc/call_log.h"
#include "sidecar/monitor/hang_analyzer.h"

namespace gradkeel {

// A wait, with what tells whether it is the same one as at the last reading and whether it gets anywhere.
struct ObservedWait {
  struct Key {
    int rank = 0;
    int generation = 0;
    bool is_transfer = false;
    uint64_t id = 0;
    uint64_t communicator = 0;  // of a watched call
    uint64_t region = 0;        // of a served collective

    auto operator<=>(const Key&) const = default;
  };

  Key key;
  Wait wait;
  uint64_t activity = 0;

  // False for a send or receive that the rank has not confirmed since the last reading. It may have given up.
  bool is_confirmed = true;
};

class CallLogReader {
 public:
  // `report` is what is known of the rank's earlier processes, whose counts of calls this one's go on from.
  CallLogReader(const CallLog& log, int rank, const RankReport& report, uint64_t region = 0);

  // Brings the calls in `report` up to date, and returns the waits.
  std::vector<ObservedWait> read(RankReport& report, Clock::time_point now);

  // It changes whenever a collective, a send or a receive has finished, and is 0 until one has.
  uint64_t progress() const;

  struct Collective {
    CallLog::Call logged;
    CallReport report;
  };

  // The last to have started, as of the last reading.
  const std::optional<Collective>& latest() const { return latest_; }
  bool is_in_call() const { return is_in_call_; }

  // Adds the groups that have an entry in the log. False if one was being written.
  bool list_groups(std::set<uint64_t>& groups) const;

 private:
  struct Confirmation {
    uint64_t count = 0;
    Clock::time_point seen;
  };

  void read_collectives(RankReport& report);
  bool read_counts(uint64_t started, RankReport& report) const;
  void find_oldest_unfinished();
  std::optional<CallLog::Call> read_call(uint64_t index) const;
  std::optional<Collective> with_members(const CallLog::Call& call) const;
  bool has_finished(const CallLog::Call& call) const;
  uint64_t earlier_calls(uint64_t group) const;
  void read_transfers(RankReport& report, Clock::time_point now, std::vector<ObservedWait>& waits);

  const CallLog log_;
  const int rank_;
  const uint64_t region_;
  const int generation_;
  const std::map<uint64_t, uint64_t> earlier_calls_;

  uint64_t started_ = 0;              // calls
  uint64_t finished_ = 0;             // all calls before this one have
  std::optional<Collective> oldest_;  // unfinished: a rank goes on while its GPU works
  std::optional<Collective> latest_;
  bool is_in_call_ = false;
  std::vector<CallLog::Wait> logged_waits_;     // each entry as it was last read whole
  std::map<uint64_t, Confirmation> transfers_;  // by id
};

}  // namespace gradkeel
