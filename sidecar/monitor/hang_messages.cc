// The words of HangAnalyzer's reports. hang_analyzer.cc works out who is to blame.
#include <algorithm>
#include <map>

#include "common/text/text.h"
#include "common/text/unicode.h"
#include "sidecar/monitor/hang_analyzer.h"

namespace gradkeel {
namespace {

constexpr size_t kMaxCallsDescribed = 8;
constexpr size_t kMaxCulpritsDescribed = 3;
constexpr size_t kMaxLastCalls = 5;

// The launcher and the operator add to a cause, and must not have to cut its middle.
constexpr size_t kMaxStallBytes = Cause::kMaxBytes - 400;
constexpr size_t kLeastRoomForStacks = 1400;

std::string describe_tag(const Wait& wait) { return wait.watched ? "" : cat(" with tag ", wait.tag); }

std::string describe_timeout(const Wait& wait, Milliseconds limit, const std::vector<int>& awaited) {
  const std::string timed_out = cat(" timed out after ", describe(limit));
  if (wait.is_transfer() && !wait.call.members.runs.empty()) {
    return cat("rank ", wait.rank, timed_out,
               wait.call.signature.op == Op::kSend ? " sending to " : " receiving from ",
               wait.any_source ? "any rank" : describe_ranks(wait.call.members.list()), describe_tag(wait));
  }
  const char* otherwise = wait.call.signature.on_gpu != 0 ? "the other GPUs" : "its data";
  return cat(describe_wait(wait), timed_out, " waiting for ",
             awaited.empty() ? otherwise : describe_ranks(awaited));
}

}  // namespace

std::string describe_wait(const Wait& wait) {
  const Signature& call = wait.call.signature;
  // NCCL reports no empty call. This one has left the ring, so its size is no longer known.
  if (wait.watched && !wait.is_transfer() && call.bytes == 0)
    return cat(name_of(call.op), " #", call.sequence);
  if (!wait.is_transfer()) return describe(call);
  return cat(call.op == Op::kSend ? "a send" : "a receive", describe_tag(wait));
}

std::string describe_disagreement(std::span<const RankCall> calls) {
  std::map<Signature, std::vector<int>> callers;
  for (const RankCall& call : calls) callers[call.signature].push_back(call.rank);
  std::vector<std::pair<std::vector<int>, Signature>> sides;
  for (auto& [signature, ranks] : callers) {
    std::ranges::sort(ranks);
    sides.emplace_back(ranks, signature);
  }
  std::ranges::sort(sides);

  std::vector<std::string> parts;
  for (const auto& [ranks, signature] : sides) {
    if (parts.size() == kMaxCallsDescribed) {
      parts.push_back(cat("and ", sides.size() - parts.size(), " more"));
      break;
    }
    const bool same_group = signature.group == sides.front().second.group;
    parts.push_back(cat(describe_ranks(ranks), " called ", describe(signature),
                        same_group ? "" : " on another group of the same ranks"));
  }
  return cat("ranks disagree: ", join(parts, "; "));
}

std::string HangAnalyzer::describe_location(int rank) const {
  const Report* worker = of_worker(ranks_.worker_of(rank));
  if (worker == nullptr || worker->node.empty()) return "";
  const std::string& gpu = of_rank(rank)->gpu;
  return cat(" (node ", worker->node, gpu.empty() ? "" : ", ", gpu, ')');
}

std::string HangAnalyzer::describe_state(int rank, const Wait& missed, const std::set<int>& silent) const {
  const int worker = ranks_.worker_of(rank);
  const RankReport* report = of_rank(rank);
  if (report == nullptr)
    return cat("has never been heard from: worker ", worker, " has not started, or cannot be reached");
  if (silent.contains(worker))
    return cat("gives no answer: the sidecar of worker ", worker,
               " is frozen, its node is lost, or the network is cut");
  if (report->presence == RankReport::Presence::kAwaited && !missed.watched)
    return of_worker(worker)->launched ? "has started, but has not reached init_process_group"
                                       : "has not started";
  // The rank that waited has failed, and this one may have been stopped only because of that.
  if (missed.is_given_up && !report->is_watched &&
      (missed.is_transfer() || !report->has_reached(missed.call.id)))
    return "has not made the call, and is no longer running";
  if (report->presence == RankReport::Presence::kExited) return "has exited";
  if (missed.watched ? !report->is_watched : report->presence == RankReport::Presence::kDisconnected)
    return "has ended its program, and not connected again";
  if (report->frozen) return "is frozen by a signal or a debugger";
  const CommunicatorReport* member = of_member(rank, missed.call.id.group);
  if (member != nullptr && member->is_destroyed) return "has destroyed or aborted the communicator";
  if (is_behind(rank, missed)) return "has made the call, but its GPU is still at the work ahead of it";
  if (report->in_call) return "is in another collective";
  if (!report->watched_waits.empty())
    return report->watched_waits.front().peers.empty() ? "is in another collective"
                                                       : "is in a send or receive";
  return report->peer < 0 ? "is running, but has not made the call"
                          : cat("waits for rank ", report->peer, " in a send or receive");
}

std::string HangAnalyzer::describe_last_calls(bool watched) const {
  std::map<uint64_t, std::map<int, int>> members;  // by communicator
  const auto describe_last = [&](int rank, const RankReport& report) -> std::string {
    if (!watched) return report.last ? describe(report.last->signature) : "none";
    const uint64_t id = report.latest_communicator;
    const CommunicatorReport* member = of_member(rank, id);
    if (member == nullptr || !member->last) return "none";
    if (!members.contains(id)) members[id] = members_of(id);
    return describe(with_root_in_job(*member->last, members[id]));
  };
  std::map<std::string, std::vector<int>> by_call;
  for (int rank = 0; rank < ranks_.world_size(); ++rank) {
    if (const RankReport* report = of_rank(rank)) by_call[describe_last(rank, *report)].push_back(rank);
  }
  std::vector<std::pair<std::vector<int>, std::string>> sides;
  sides.reserve(by_call.size());
  for (const auto& [call, ranks] : by_call) sides.emplace_back(ranks, call);
  // The smallest sides come first, since the few ranks that differ say the most.
  std::ranges::stable_sort(sides, {},
                           [](const auto& side) { return std::pair(side.first.size(), side.first[0]); });
  std::vector<std::string> parts;
  for (const auto& [ranks, call] : sides) {
    const bool full = parts.size() == kMaxLastCalls;
    parts.push_back(full ? cat("and ", sides.size() - parts.size(), " more")
                         : cat(describe_ranks(ranks), ": ", call));
    if (full) break;
  }
  return join(parts, "; ");
}

std::string HangAnalyzer::describe_culprits(const Wait& wait, const Blame& blame,
                                            const std::set<int>& silent) const {
  std::string text =
      blame.culprits == blame.awaited ? "" : cat(", held up in turn by ", describe_ranks(blame.culprits));
  if (blame.culprits.empty()) {
    const CommunicatorReport* own = of_member(wait.rank, wait.call.id.group);
    const bool knows_all = own == nullptr || std::ssize(members_of(wait.call.id.group)) == own->size;
    text +=
        knows_all && !wait.call.members.runs.empty()
            ? "\nEvery rank has made the call and every sidecar answers, but no data moves"
            : "\nNo rank is known to be missing, but NCCL has not named all the ranks of this communicator";
  }
  for (const int rank :
       std::span(blame.culprits).first(std::min(blame.culprits.size(), kMaxCulpritsDescribed)))
    text += cat("\nRank ", rank, describe_location(rank), ' ',
                describe_state(rank, blame.missed.at(rank), silent));
  return text;
}

std::string HangAnalyzer::describe_blame(const Wait& wait, const Blame& blame,
                                         const std::set<int>& silent) const {
  std::string text = describe_culprits(wait, blame, silent);
  if (const Cycle cycle = find_cycle(wait, false); !cycle.empty()) {
    text +=
        cat("\nThe ranks wait for each other in different groups, which is a deadlock unless another thread "
            "makes a missing call: ",
            describe_cycle(cycle));
  }
  text += cat("\nLast collective of ", describe_last_calls(wait.watched.has_value()));
  const RankReport* first = blame.culprits.empty() ? nullptr : of_rank(blame.culprits.front());
  if (first == nullptr || !first->diagnostics) return text;
  if (!first->diagnostics->stack.empty())
    text += cat("\nStack of rank ", blame.culprits.front(), ":\n", first->diagnostics->stack);
  if (!first->diagnostics->output.empty())
    text += cat("\nLast output of rank ", blame.culprits.front(), ":\n", first->diagnostics->output);
  return text;
}

Cause HangAnalyzer::hang_caused_by(const Blame& blame, std::string text, const std::set<int>& silent) const {
  Cause cause{Cause::Kind::kHang, std::move(text)};
  if (blame.culprits.empty()) return cause;
  cause.rank = blame.culprits.front();
  cause.worker = ranks_.worker_of(cause.rank);
  if (silent.contains(cause.worker)) cause.kind = Cause::Kind::kWorkerLost;
  return cause;
}

Cause HangAnalyzer::explain_timeout(const Wait& wait, Milliseconds limit, const std::set<int>& silent) const {
  const Blame found = blame(wait, silent);
  const Wait whole = with_members(wait);
  Cause cause = hang_caused_by(
      found, describe_timeout(whole, limit, found.awaited) + describe_blame(whole, found, silent), silent);
  if (found.culprits.empty() || wait.follows_a_collective()) return cause;
  const Report* worker = of_worker(cause.worker);
  if (worker == nullptr ||
      (!worker->launched && of_rank(cause.rank)->presence == RankReport::Presence::kAwaited))
    cause.kind = Cause::Kind::kNeverArrived;
  return cause;
}

std::string HangAnalyzer::explain_delay(const Wait& wait, Milliseconds delay,
                                        const std::set<int>& silent) const {
  const Blame found = blame(wait, silent);
  const Wait whole = with_members(wait);
  return cat("rank ", wait.rank, " has waited ", describe(delay), " in ", describe_wait(whole),
             found.awaited.empty() ? "" : cat(" for ", describe_ranks(found.awaited)),
             describe_blame(whole, found, silent));
}

std::optional<Cause> HangAnalyzer::explain_giving_up(const Wait& wait, Milliseconds waited,
                                                     const std::set<int>& silent) const {
  const Blame found = blame(wait, silent);
  if (found.culprits.empty()) return std::nullopt;
  const Wait whole = with_members(wait);
  return hang_caused_by(
      found,
      cat("rank ", wait.rank, " gave up ", describe_wait(whole), " after ", describe(waited), " waiting for ",
          describe_ranks(found.awaited), describe_blame(whole, found, silent)),
      silent);
}

std::vector<RanksStack> HangAnalyzer::all_stacks(const std::set<int>& silent) const {
  std::vector<RanksStack> stacks;
  for (int worker = 0; worker < ranks_.workers(); ++worker) {
    const Report* report = of_worker(worker);
    if (report != nullptr && !report->stacks.empty() && !silent.contains(worker)) {
      for (const auto& [ranks, stack, why_none] : report->stacks)
        stacks.push_back({ranks.list(), printable(stack), printable(why_none)});
      continue;
    }
    for (int rank = ranks_.first_rank(worker); rank < ranks_.first_rank(worker + 1); ++rank) {
      const bool has_exited = report != nullptr && of_rank(rank)->presence == RankReport::Presence::kExited;
      stacks.push_back({{rank}, "", has_exited ? "exited" : "the sidecar does not answer"});
    }
  }
  return merge_stacks(std::move(stacks));
}

HangAnalyzer::Stall HangAnalyzer::explain_stall(Milliseconds limit, const std::set<int>& silent,
                                                int worker) const {
  std::vector<RanksStack> stacks = all_stacks(silent);
  Cause cause{Cause::Kind::kStall};
  std::string head = cat("no collective has finished for ", describe(limit));
  bool is_watched = true;  // unless a rank has made a call that the sidecar serves
  for (int rank = 0; rank < ranks_.world_size(); ++rank)
    is_watched &= of_rank(rank) == nullptr || !of_rank(rank)->last;

  if (const std::optional<BlamedWait> found = find_blamed_wait(silent)) {
    const auto& [wait, blamed] = *found;
    cause = hang_caused_by(blamed, "", silent);
    if (cause.kind == Cause::Kind::kHang) cause.kind = Cause::Kind::kStall;
    is_watched = wait.watched.has_value();
    // A report does not say which of the two a served rank waits in.
    head += cat(": rank ", wait.rank, " waits in ",
                wait.is_transfer() && !is_watched ? "a send or receive" : describe_wait(wait), " for ",
                describe_ranks(blamed.awaited), describe_culprits(wait, blamed, silent));
    std::ranges::stable_partition(
        stacks, [&](const RanksStack& one) { return std::ranges::binary_search(one.ranks, cause.rank); });
  }
  head += cat("\nLast collective of ", describe_last_calls(is_watched));

  const std::string all = describe_stacks(stacks);
  cause.text = cat(head, "\nStacks:\n", all);
  if (cause.text.size() <= kMaxStallBytes) return {std::move(cause)};
  Stall stall{cause, cause.text};
  if (constexpr size_t kMost = kMaxStallBytes - kLeastRoomForStacks; head.size() > kMost)
    head = cat(valid_utf8_prefix(std::string_view(head).substr(0, kMost)), "...");
  head += cat("\nStacks, which the sidecar of worker ", worker, " has logged in full:\n");
  stall.cause.text = head + describe_stacks(stacks, kMaxStallBytes - head.size());
  return stall;
}

}  // namespace gradkeel
