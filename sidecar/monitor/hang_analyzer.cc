#include "sidecar/monitor/hang_analyzer.h"

#include <algorithm>
#include <map>

#include "common/text/text.h"

namespace gradkeel {

Signature with_root_in_job(Signature call, const std::map<int, int>& members) {
  if (has_root(call.op) && members.contains(call.root)) call.root = members.at(call.root);
  return call;
}

void HangAnalyzer::assume_all_started() {
  int most_ranks = 0;
  for (int worker = 0; worker < ranks_.workers(); ++worker)
    most_ranks = std::max(most_ranks, ranks_.ranks_of(worker));
  assumed_ = std::make_unique<Report>(Report{.launched = true});
  assumed_->ranks.resize(most_ranks, {.presence = RankReport::Presence::kConnected});
}

const Report* HangAnalyzer::of_worker(int worker) const {
  const std::unique_ptr<Report>& report = reports_.at(worker);
  return report ? report.get() : assumed_.get();
}

const RankReport* HangAnalyzer::of_rank(int rank) const {
  const int worker = ranks_.worker_of(rank);
  const Report* report = of_worker(worker);
  return report == nullptr ? nullptr : &report->ranks.at(rank - ranks_.first_rank(worker));
}

const CommunicatorReport* HangAnalyzer::of_member(int rank, uint64_t communicator) const {
  const RankReport* report = of_rank(rank);
  if (report == nullptr) return nullptr;
  const auto found = report->communicators.find(communicator);
  return found == report->communicators.end() ? nullptr : &found->second;
}

std::map<int, int> HangAnalyzer::members_of(uint64_t communicator) const {
  std::map<int, int> members;
  std::optional<int> size;
  for (int rank = 0; rank < ranks_.world_size(); ++rank) {
    const CommunicatorReport* report = of_member(rank, communicator);
    if (report == nullptr) continue;
    const bool is_another = size.value_or(report->size) != report->size || members.contains(report->position);
    if (report->is_ambiguous || is_another) return {};
    members[report->position] = rank;
    size = report->size;
  }
  return members;
}

Wait HangAnalyzer::with_members(Wait wait) const {
  if (!wait.watched) return wait;
  const auto& [call, peers, is_inferred] = *wait.watched;
  const std::map<int, int> members = members_of(call.group);
  std::vector<int> ranks;
  const std::set<int> peer_positions(peers.begin(), peers.end());
  for (const auto& [position, rank] : members) {
    if (peers.empty() || peer_positions.contains(position)) ranks.push_back(rank);
  }
  wait.call = {{call.group, call.sequence}, with_root_in_job(call, members), RankSet(std::move(ranks))};
  return wait;
}

bool HangAnalyzer::all_launched() const {
  return assumed_ ||
         std::ranges::all_of(reports_, [](const auto& report) { return report && report->launched; });
}

std::vector<int> HangAnalyzer::absent_from(const CallReport& call) const {
  std::vector<int> ranks = call.members.list();
  std::erase_if(ranks,
                [&](int rank) { return of_rank(rank) != nullptr && of_rank(rank)->has_reached(call.id); });
  return ranks;
}

std::vector<int> HangAnalyzer::awaited_in(const Wait& wait) const {
  return wait.is_transfer() ? wait.call.members.list() : absent_from(wait.call);
}

// A rank may run several programs in turn, and each works with the others' of the same generation.
bool HangAnalyzer::has_left(int rank, int generation) const {
  const RankReport* report = of_rank(rank);
  return report != nullptr &&
         (report->presence == RankReport::Presence::kExited ||
          (report->presence == RankReport::Presence::kDisconnected && report->generation >= generation));
}

std::optional<Cause> HangAnalyzer::find_exit(const Wait& wait) const {
  if (wait.watched) return std::nullopt;
  if (wait.matched) return std::nullopt;  // the data may be on its way
  const std::vector<int> awaited = awaited_in(wait);
  const auto left = [&](int rank) { return has_left(rank, wait.generation); };
  const auto gone = std::ranges::find_if(awaited, left);
  if (gone == awaited.end() || (wait.any_source && !std::ranges::all_of(awaited, left))) return std::nullopt;
  return Cause{.kind = Cause::Kind::kRankLeft,
               .text = cat("rank ", *gone, describe_location(*gone), " has exited, but rank ", wait.rank,
                           " waits for it in ", describe_wait(wait)),
               .rank = *gone,
               .worker = ranks_.worker_of(*gone)};
}

// It compares even when all have come, since a call on the host within a pod never meets one on a GPU.
std::optional<Cause> HangAnalyzer::find_disagreement(const Wait& wait) const {
  std::vector<RankCall> calls;
  for (const int rank : wait.call.members.list()) {
    const RankReport* report = of_rank(rank);
    if (report == nullptr) continue;
    if (report->last && report->last->id == wait.call.id) calls.push_back({rank, report->last->signature});
    for (const CallReport& other : report->other_calls) {
      if (other.id == wait.call.id) calls.push_back({rank, other.signature});
    }
  }
  if (std::ranges::all_of(calls, [&](const RankCall& call) { return call.signature == wait.call.signature; }))
    return std::nullopt;
  return Cause{.text = describe_disagreement(calls)};
}

HangAnalyzer::Start HangAnalyzer::start_of(const Wait& wait) const {
  Start start = Start::kOver;
  if (wait.follows_a_collective()) return start;
  for (const int rank : awaited_in(wait)) {
    const Report* worker = of_worker(ranks_.worker_of(rank));
    if (worker != nullptr && of_rank(rank)->presence != RankReport::Presence::kAwaited) {
      if (wait.any_source && !has_left(rank, wait.generation)) return Start::kOver;
    } else {
      start = std::max(start, worker != nullptr && !worker->launched ? Start::kPulling : Start::kUnderWay);
    }
  }
  return start;
}

std::set<int> HangAnalyzer::running_workers() const {
  std::set<int> workers;
  for (int rank = 0; rank < ranks_.world_size(); ++rank) {
    if (of_rank(rank) == nullptr || of_rank(rank)->presence != RankReport::Presence::kExited)
      workers.insert(ranks_.worker_of(rank));
  }
  return workers;
}

// The rank has made the call, and its GPU has not come to it.
bool HangAnalyzer::is_behind(int rank, const Wait& wait) const {
  if (!wait.watched) return of_rank(rank) != nullptr && of_rank(rank)->stream_behind;
  const auto [communicator, number] = wait.call.id;
  const CommunicatorReport* report = of_member(rank, communicator);
  if (report == nullptr || wait.watched->is_inferred) return false;
  return wait.is_transfer() ? report->has_queued_transfer && !report->has_running_kernel
                            : report->calls > number && report->calls_started <= number;
}

std::vector<int> HangAnalyzer::holding_up(const Wait& wait, const std::set<int>& silent) const {
  const std::vector<int> absent = awaited_in(wait);
  std::vector<int> ranks = wait.call.members.list();
  // With everybody there, it is held up by whoever does not do its part.
  std::erase_if(ranks, [&](int rank) {
    const RankReport* report = of_rank(rank);
    if (report == nullptr || silent.contains(ranks_.worker_of(rank)) ||
        std::ranges::binary_search(absent, rank))
      return false;
    return !absent.empty() || !(report->frozen || is_behind(rank, wait));
  });
  return ranks;
}

// A rank whose GPU is behind is not held up by the calls that its program has made since.
std::vector<Wait> HangAnalyzer::waits_of(int rank, bool is_behind) const {
  const RankReport& report = *of_rank(rank);
  std::vector<Wait> waits;
  for (const CallReport* call : report.unfinished_calls())
    waits.push_back({.rank = rank, .call = {call->id, call->signature, RankSet(absent_from(*call))}});
  if (waits.empty() && report.peer >= 0) {
    waits.push_back(
        {.rank = rank, .call = {.signature = {.op = Op::kRecv}, .members = RankSet({report.peer})}});
  }
  for (const WatchedWait& watched : report.watched_waits) {
    if (!is_behind || !watched.is_inferred) waits.push_back(with_members({.rank = rank, .watched = watched}));
  }
  return waits;
}

HangAnalyzer::Blame HangAnalyzer::blame(const Wait& wait, const std::set<int>& silent) const {
  Blame blame;
  std::vector<int> open;
  // The chain ends where it comes back to the rank that waits, unless that rank may be what holds it up.
  bool may_blame_own = true;
  const auto follow = [&](Wait next) {
    std::vector<int> ranks = holding_up(next, silent);
    next.call.members = {};
    next.is_given_up = wait.is_given_up;
    for (const int rank : ranks) {
      if ((rank != wait.rank || may_blame_own) && blame.missed.try_emplace(rank, next).second)
        open.push_back(rank);
    }
    return ranks;
  };
  blame.awaited = follow(with_members(wait));
  may_blame_own = wait.watched && wait.watched->is_inferred;
  while (!open.empty()) {
    const int rank = open.back();
    open.pop_back();
    bool is_held_up = false;
    if (of_rank(rank) != nullptr && !silent.contains(ranks_.worker_of(rank)) && !of_rank(rank)->frozen) {
      for (Wait& next : waits_of(rank, is_behind(rank, blame.missed.at(rank))))
        is_held_up |= !follow(std::move(next)).empty();
    }
    if (!is_held_up) blame.culprits.push_back(rank);
  }
  std::ranges::sort(blame.culprits);
  if (blame.culprits.empty()) blame.culprits = blame.awaited;
  return blame;
}

// Each collective is looked at once, though all its members may wait in it.
std::optional<HangAnalyzer::BlamedWait> HangAnalyzer::find_blamed_wait(const std::set<int>& silent) const {
  std::set<CollectiveId> seen;
  for (int rank = 0; rank < ranks_.world_size(); ++rank) {
    const RankReport* report = of_rank(rank);
    if (report == nullptr || report->frozen || silent.contains(ranks_.worker_of(rank))) continue;
    std::vector<Wait> waits;
    for (const CallReport* call : report->unfinished_calls()) waits.push_back({.rank = rank, .call = *call});
    if (report->peer >= 0)
      waits.push_back(
          {.rank = rank, .call = {.signature = {.op = Op::kRecv}, .members = RankSet({report->peer})}});
    for (const WatchedWait& watched : report->watched_waits) {
      waits.push_back({.rank = rank,
                       .call = {{watched.call.group, watched.call.sequence}, watched.call},
                       .watched = watched});
    }
    for (const Wait& wait : waits) {
      if (!wait.is_transfer() && !seen.insert(wait.call.id).second) continue;
      if (Blame found = blame(wait, silent); !found.culprits.empty())
        return BlamedWait{with_members(wait), std::move(found)};
    }
  }
  return std::nullopt;
}

}  // namespace gradkeel
