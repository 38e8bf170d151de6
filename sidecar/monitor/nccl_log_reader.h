// Reads the call logs that the NCCL plugin writes in one rank's processes, and says what the rank has called
// on each communicator and what it is waiting in.
//
// Only the monitor's thread calls it. The processes write their logs meanwhile, and may write anything:
// whatever comes out of here names only known operations and types, and a reading takes bounded time. A log
// stays readable after its process has ended, so that a rank's last calls can still be compared.
#pragma once

#include <functional>
#include <list>
#include <memory>

#include "common/ipc/nccl_call_log.h"
#include "sidecar/monitor/call_log_reader.h"

namespace gradkeel {

// What the monitor is given of a process whose NCCL has loaded the plugin.
struct WatchedProcess {
  std::shared_ptr<const NcclCallLog> log;
  std::function<bool()> is_frozen;
};

// By communicator: the report of the member that has made the fewest calls.
using SlowestMembers = std::map<uint64_t, CommunicatorReport>;

class NcclLogReader {
 public:
  explicit NcclLogReader(int rank) : rank_(rank) {}

  void connect(WatchedProcess process);

  // The next reading is that process's last. Null stands for all of them.
  void disconnect(const NcclCallLog* log);

  // Brings `report` up to date, and returns the waits: at most one on each communicator.
  std::vector<ObservedWait> read(RankReport& report, const SlowestMembers& slowest);

  bool is_frozen() const;

  // It changes whenever the rank calls NCCL, or makes or destroys a communicator.
  uint64_t changes() const { return changes_; }

  // It changes only with a call.
  uint64_t calls_made() const { return calls_made_; }

  // It changes when a kernel ends, and also with each call, since NCCL does not report every kernel.
  uint64_t progress() const { return progress_; }

  // The rank may be replaying a CUDA graph of which NCCL reports nothing.
  bool may_hide_progress() const;

  // Since it was last called.
  std::vector<CallTotals> take_totals() { return std::exchange(totals_, {}); }

  // These are empty if the call has left the ring, or was not in the latest reading.
  std::optional<NcclCallLog::Call> call(const CollectiveId& id) const;
  std::optional<std::chrono::microseconds> duration(const CollectiveId& id) const;

  uint64_t calls_finished(uint64_t communicator) const;

 private:
  struct Process {
    WatchedProcess given;
    bool has_ended = false;
    std::vector<uint64_t> serials;  // by entry: of the communicator that was last seen there
    TotalsReader totals;
  };
  struct Counts {
    uint64_t calls = 0;
    uint64_t transfers = 0;

    bool operator==(const Counts&) const = default;
  };
  struct Communicator {
    const NcclCallLog::Communicator& shared() const { return log->communicators[entry]; }
    bool is_in_log() const;

    std::shared_ptr<const NcclCallLog> log;
    size_t entry = 0;
    uint64_t serial = 0;
    Counts made;
    uint64_t calls_finished = 0;
    uint64_t kernel_events = 0;
    std::map<uint64_t, Counts>
        kernels;                 // that are running, each with what had been called when it was first seen
    uint64_t wait_restarts = 0;  // how often a wait in a collective has begun anew
    bool is_waiting = false;
    std::optional<Counts> shrunk_at;
  };

  void read_totals(Process& process);
  void find_communicators(Process& process, RankReport& report);
  void add(const NcclCallLog::Identity& identity, Communicator communicator, RankReport& report);
  void read_counts(uint64_t id, Communicator& communicator, CommunicatorReport& report);
  static std::vector<NcclCallLog::Kernel> running_kernels(Communicator& communicator);
  std::optional<ObservedWait> find_wait(uint64_t id, Communicator& communicator, CommunicatorReport& report,
                                        const SlowestMembers& slowest, bool has_called) const;

  const int rank_;
  std::list<Process> processes_;
  std::map<uint64_t, Communicator> communicators_;  // by id, as in the report
  std::list<uint64_t> destroyed_;                   // oldest first
  std::vector<CallTotals> totals_;
  uint64_t changes_ = 0;
  uint64_t calls_made_ = 0;
  uint64_t progress_ = 0;
};

Signature signature_of(uint64_t communicator, const NcclCallLog::Call& call);

}  // namespace gradkeel
