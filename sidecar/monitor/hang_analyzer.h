// Keeps every worker's latest report, and works out from them whom a wait is for and whether it can ever end.
// All the messages about late, absent and disagreeing ranks are worded by it, in hang_messages.cc.
//
// Only the monitor's thread calls it. It has no clock and does no I/O: its answers follow from the reports
// alone.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "common/job/cause.h"
#include "common/job/rank_map.h"
#include "common/os/clock.h"
#include "common/text/merged_stacks.h"
#include "sidecar/peer/messages/messages.h"

namespace gradkeel {

// What one of this worker's ranks is waiting in.
struct Wait {
  bool is_transfer() const { return call.signature.op == Op::kSend || call.signature.op == Op::kRecv; }

  // Then all the members have started, even if a worker fell silent before its report said so.
  bool follows_a_collective() const { return watched || call.id.number > 0; }

  int rank = 0;
  int generation = 0;
  CallReport
      call;  // of a send or receive, only the group, the operation, and as members those that could end it
  Milliseconds timeout{-1};
  int tag = 0;
  bool any_source = false;
  bool matched = false;        // the other side has posted its receive or send
  bool keeps_timeout = false;  // even if the job has a longer hang timeout

  // Set if the framework called NCCL itself. HangAnalyzer then works `call` out from it.
  std::optional<WatchedWait> watched;
  bool is_given_up = false;  // by the framework, as at its own timeout
};

// "allreduce #7 (1000 x float32, sum)", or "a receive with tag 3".
std::string describe_wait(const Wait& wait);

// A watched call's root is a position in its communicator. `members` are the job's ranks, by position.
Signature with_root_in_job(Signature call, const std::map<int, int>& members);

// Says which ranks called what. The check before a collective's data moves fails with the same words.
std::string describe_disagreement(std::span<const RankCall> calls);

class HangAnalyzer {
 public:
  explicit HangAnalyzer(RankMap ranks) : ranks_(std::move(ranks)), reports_(ranks_.workers()) {}

  void take(int worker, Report report) { reports_.at(worker) = std::make_unique<Report>(std::move(report)); }

  // Until a worker reports otherwise, its launcher is taken to have started and its ranks to be connected.
  void assume_all_started();

  // Null until that worker has been heard from, unless that is assumed.
  const Report* of_worker(int worker) const;
  const RankReport* of_rank(int rank) const;
  const CommunicatorReport* of_member(int rank, uint64_t communicator) const;

  const RankMap& ranks() const { return ranks_; }

  // The ranks that have reported a communicator, by their positions in it. Empty if the reports show that its
  // id or the order of its calls cannot be relied on.
  std::map<int, int> members_of(uint64_t communicator) const;

  bool all_launched() const;

  // A group whose calls end in an error without the others' help. False if that was known.
  bool note_failure(uint64_t group) { return failed_groups_.insert(group).second; }
  bool has_failed(uint64_t group) const { return failed_groups_.contains(group); }

  // Why the wait can never end, if it cannot. These hold however old the reports are. They never say so of a
  // watched wait, which a program may still abort, and whose kernel may run beside another communicator's.
  std::optional<Cause> find_exit(const Wait& wait) const;
  std::optional<Cause> find_conflict(const Wait& wait) const;

  // Whether a rank that it waits for is in another collective that in turn waits for this one. That is a
  // deadlock unless some thread has yet to make a missing call.
  bool is_in_cycle(const Wait& wait) const { return !find_cycle(wait, false).empty(); }

  enum class Start : uint8_t {
    kOver,  // every rank that is waited for has connected
    kUnderWay,
    kPulling,  // and one's pod has yet to start its trainer
  };
  Start start_of(const Wait& wait) const;

  // Those with a rank that has not exited. Blame may lead to any of them.
  std::set<int> running_workers() const;

  struct Blame {
    std::vector<int> awaited;
    std::vector<int> culprits;   // who hold those up in turn, or else the same. Both may be empty
    std::map<int, Wait> missed;  // by rank: the wait that it holds up, without its members
  };
  // `silent` workers have not answered, so their reports may be outdated.
  Blame blame(const Wait& wait, const std::set<int>& silent) const;

  Cause explain_timeout(const Wait& wait, Milliseconds limit, const std::set<int>& silent) const;
  std::string explain_delay(const Wait& wait, Milliseconds delay, const std::set<int>& silent) const;

  // For a watched wait that its rank has ended by exiting or aborting. Empty if nobody is to blame.
  std::optional<Cause> explain_giving_up(const Wait& wait, Milliseconds waited,
                                         const std::set<int>& silent) const;

  // Any rank's wait that the reports show, and for which somebody is to blame.
  struct BlamedWait {
    Wait wait;
    Blame blame;
  };
  std::optional<BlamedWait> find_blamed_wait(const std::set<int>& silent) const;

  // From reports that hold the stacks. `worker` is the one that will log `in_full`.
  struct Stall {
    Cause cause;
    std::string in_full;  // every stack, if the cause has no room for that
  };
  Stall explain_stall(Milliseconds limit, const std::set<int>& silent, int worker) const;

  // Every rank's, merged, from the latest reports of all workers but the silent ones.
  std::vector<RanksStack> all_stacks(const std::set<int>& silent) const;

 private:
  Wait with_members(Wait wait) const;
  bool is_behind(int rank, const Wait& wait) const;
  std::vector<int> holding_up(const Wait& wait, const std::set<int>& silent) const;
  std::vector<Wait> waits_of(int rank, bool is_behind) const;
  Cause hang_caused_by(const Blame& blame, std::string text, const std::set<int>& silent) const;
  std::vector<int> absent_from(const CallReport& call) const;
  std::vector<int> awaited_in(const Wait& wait) const;
  bool has_left(int rank, int generation) const;
  std::optional<Cause> find_disagreement(const Wait& wait) const;

  // These are in deadlocks.cc. A cycle holds the call that each of its ranks is in.
  using Cycle = std::map<int, const CallReport*>;
  Cycle find_cycle(const Wait& wait, bool only_on_gpus) const;
  bool extend_cycle(const CollectiveId& start, const CallReport& from, bool only_on_gpus,
                    std::set<CollectiveId>& seen, Cycle& cycle) const;
  bool is_blocked_for_ever(int rank) const;
  static std::string describe_cycle(const Cycle& cycle);

  std::string describe_location(int rank) const;
  std::string describe_state(int rank, const Wait& missed, const std::set<int>& silent) const;
  std::string describe_last_calls(bool watched) const;
  std::string describe_culprits(const Wait& wait, const Blame& blame, const std::set<int>& silent) const;
  std::string describe_blame(const Wait& wait, const Blame& blame, const std::set<int>& silent) const;

  RankMap ranks_;
  std::set<uint64_t> failed_groups_;
  std::vector<std::unique_ptr<Report>> reports_;
  std::unique_ptr<Report> assumed_;  // has as many ranks as the largest worker
};

}  // namespace gradkeel
