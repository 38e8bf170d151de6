// What each sidecar tells all the others about its ranks, so that any of them can say who is missing.
//
// These are plain values, for any thread. The monitor makes them, and wire_format.cc gives their bytes.
// A later report of a worker replaces its earlier ones, so each is complete in itself.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/ipc/nccl_call_log.h"

namespace gradkeel {

// Distinct ranks, kept short: a group is nearly always a few evenly spaced runs.
class RankSet {
 public:
  struct Run {
    int32_t first = 0;
    int32_t count = 1;
    int32_t stride = 1;

    bool operator==(const Run&) const = default;
  };

  RankSet() = default;
  explicit RankSet(std::vector<int> ranks);

  // Ascending.
  std::vector<int> list() const;

  bool operator==(const RankSet&) const = default;

  std::vector<Run> runs;
};

// One collective, by a name that is the same in every pod.
struct CollectiveId {
  uint64_t group = 0;   // its id
  uint64_t number = 0;  // how many collectives it has had before

  auto operator<=>(const CollectiveId&) const = default;
};

struct CallReport {
  CollectiveId id;
  Signature signature;
  RankSet members;

  bool operator==(const CallReport&) const = default;
};

// A rank's part in a communicator that the framework uses itself. No rank knows the other members: they are
// the ranks that report the same id.
struct CommunicatorReport {
  // Whether the two number their first `count` calls in the same way, which capturing a CUDA graph changes.
  bool counts_alike(const CommunicatorReport& other, uint64_t count) const {
    return graph_from == other.graph_from || count <= std::min(graph_from, other.graph_from);
  }

  bool operator==(const CommunicatorReport&) const = default;

  int32_t size = 0;  // 0 if NCCL does not say
  int32_t position = 0;
  uint64_t calls = 0;  // collectives
  CallsDigest digest;
  uint64_t graph_from = NcclCallLog::kNoGraph;
  uint64_t calls_started = 0;        // on the GPU
  bool has_queued_transfer = false;  // a send or receive that its GPU has yet to reach
  bool has_running_kernel = false;   // or had one when the communicator was destroyed
  bool is_destroyed = false;
  bool is_ambiguous = false;  // its id or the order of its calls cannot be relied on
  std::optional<Signature> last;
};

// What a rank waits in on such a communicator. Ranks are given by their positions in it.
struct WatchedWait {
  bool operator==(const WatchedWait&) const = default;

  Signature call;
  std::vector<int32_t> peers;  // of sends and receives
  bool is_inferred = false;    // from a member's count of calls, and not from a running kernel
};

struct RankReport {
  enum class Presence : uint8_t { kAwaited, kConnected, kDisconnected, kExited };

  // What a late rank was doing. It is there only for a few seconds after a monitor has asked for it.
  struct Diagnostics {
    std::string stack;
    std::string output;

    bool operator==(const Diagnostics&) const = default;
  };

  bool has_reached(const CollectiveId& collective) const;
  std::vector<const CallReport*> unfinished_calls() const;
  bool has_process() const { return presence == Presence::kConnected || is_watched; }
  bool operator==(const RankReport&) const = default;

  Presence presence = Presence::kAwaited;
  int32_t generation = 0;      // how many processes have been this rank
  bool frozen = false;         // by a signal or a debugger
  bool in_call = false;        // its last collective is unfinished
  bool stream_behind = false;  // and its GPU has yet to supply the input
  int32_t peer = -1;           // whom it waits for in a send or receive
  std::string gpu;
  std::map<uint64_t, uint64_t> calls;  // how many collectives it has called, by group
  std::optional<CallReport> last;
  std::optional<Diagnostics> diagnostics;

  // The rest is about the NCCL calls that the framework makes itself.
  bool is_watched = false;                               // a process of this rank has the plugin connected
  std::map<uint64_t, CommunicatorReport> communicators;  // by id
  uint64_t latest_communicator = 0;                      // that had a collective
  std::vector<WatchedWait> watched_waits;                // that have lasted a while, or that it has given up

  // These two are about served calls again.
  std::vector<CallReport> other_calls;  // unfinished, on other groups than `last`
  uint64_t blocked = 0;  // not 0 if only the end of an unfinished call lets it go on; new each time
};

// Asks for one rank's calls on a communicator from `number` on, or for every rank's call with that number.
struct CallQuery {
  static constexpr int32_t kEveryRank = -1;

  auto operator<=>(const CallQuery&) const = default;

  uint64_t communicator = 0;
  int32_t rank = kEveryRank;
  uint64_t number = 0;
};

struct LoggedCall {
  bool operator==(const LoggedCall&) const = default;

  int32_t rank = 0;
  Signature signature;
  bool starts_group = false;
};

struct CallAnswer {
  bool operator==(const CallAnswer&) const = default;

  CallQuery query;
  std::vector<LoggedCall> calls;
};

// The longest that any of a worker's GPUs spent in a watched collective.
struct LongCall {
  bool operator==(const LongCall&) const = default;

  CollectiveId id;
  uint32_t microseconds = 0;
};

// The stack that some of a worker's ranks have in common, or why they gave none.
struct StackReport {
  bool operator==(const StackReport&) const = default;

  RankSet ranks;
  std::string stack;
  std::string why_none;
};

struct Report {
  // Throws Error unless it has that many ranks, and names only ranks of the world.
  void validate(int rank_count, int world_size) const;

  bool operator==(const Report&) const = default;

  std::string node;
  bool launched = false;     // the launcher has started: no image is being pulled any more
  uint64_t query = 0;        // when it rises, every worker sends a new report
  int32_t suspect = -1;      // whose diagnostics that query asks for
  std::string late_warning;  // who keeps this worker's ranks waiting
  std::vector<RankReport> ranks;
  std::optional<CallQuery> call_query;
  std::vector<CallAnswer> answers;  // to those in the workers' latest reports
  std::vector<LongCall> long_calls;

  // These two are used only in an attempt that a coordinator has started.
  bool wants_presence = false;  // a rank has a long wait, so the others are to say when ranks come or go
  uint64_t failed_exits = 0;    // when it rises, the others compare their watched calls with these at once

  bool is_idle = false;             // no collective has finished here for the stall timeout
  uint64_t stack_query = 0;         // when it rises, every worker gathers its ranks' stacks
  std::vector<StackReport> stacks;  // for a few seconds after that

  bool is_debugging = false;  // a rank is in a debugger, so no worker's timeouts run
};

}  // namespace gradkeel
