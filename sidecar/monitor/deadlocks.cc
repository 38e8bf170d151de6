// HangAnalyzer's search for ranks that wait for each other in the collectives of different groups.
//
// Such a cycle proves nothing by itself, since another thread of a rank may yet make the call that is
// missing. It is a deadlock in two cases:
// - All its calls are on GPUs, where a rank's collectives start in one order, whichever thread made them.
// - Each of some ranks is blocked until one of its calls ends, and each of those calls lacks one of these
// ranks.
//   The first of them to go on would have needed another to go on before it, so this holds for old reports
//   too.
#include <algorithm>

#include "common/text/text.h"
#include "sidecar/monitor/hang_analyzer.h"

namespace gradkeel {

std::optional<Cause> HangAnalyzer::find_conflict(const Wait& wait) const {
  if (wait.watched) return std::nullopt;
  if (wait.is_transfer()) return std::nullopt;  // another thread may yet post what is missing
  if (auto disagreement = find_disagreement(wait)) return disagreement;

  Cycle cycle = wait.call.signature.on_gpu != 0 ? find_cycle(wait, true) : Cycle();
  if (cycle.empty() && is_blocked_for_ever(wait.rank)) cycle = find_cycle(wait, false);
  if (cycle.empty()) return std::nullopt;
  return Cause{.text = cat("ranks disagree on the group, and would wait for each other for ever: ",
                           describe_cycle(cycle))};
}

HangAnalyzer::Cycle HangAnalyzer::find_cycle(const Wait& wait, bool only_on_gpus) const {
  Cycle cycle;
  std::set<CollectiveId> seen;
  if (!wait.watched && !wait.is_transfer()) extend_cycle(wait.call.id, wait.call, only_on_gpus, seen, cycle);
  return cycle;
}

// Follows the ranks that are absent from a call to the calls that they are in. True if that leads to the
// start.
bool HangAnalyzer::extend_cycle(const CollectiveId& start, const CallReport& from, bool only_on_gpus,
                                std::set<CollectiveId>& seen, Cycle& cycle) const {
  for (const int rank : absent_from(from)) {
    const RankReport* report = of_rank(rank);
    if (report == nullptr) continue;
    for (const CallReport* call : report->unfinished_calls()) {
      if (has_failed(call->id.group) || (only_on_gpus && call->signature.on_gpu == 0)) continue;
      if (call->id == start ||
          (seen.insert(call->id).second && extend_cycle(start, *call, only_on_gpus, seen, cycle))) {
        cycle[rank] = call;
        return true;
      }
    }
  }
  return false;
}

// It starts from all blocked ranks, and takes out each that has a call which could end without the rest.
bool HangAnalyzer::is_blocked_for_ever(int rank) const {
  const auto is_blocked = [this](int each) {
    return of_rank(each) != nullptr && of_rank(each)->blocked != 0 && of_rank(each)->in_call;
  };
  if (!is_blocked(rank)) return false;
  std::set<int> blocked;
  std::map<CollectiveId, std::vector<int>> absent;
  for (int each = 0; each < ranks_.world_size(); ++each) {
    if (!is_blocked(each)) continue;
    blocked.insert(each);
    for (const CallReport* call : of_rank(each)->unfinished_calls()) {
      if (!has_failed(call->id.group) && !absent.contains(call->id)) absent[call->id] = absent_from(*call);
    }
  }
  const auto lacks_no_blocked_rank = [&](const auto& entry) {
    return std::ranges::none_of(entry.second, [&](int each) { return blocked.contains(each); });
  };
  const auto may_go_on = [&](int each) {
    return std::ranges::any_of(of_rank(each)->unfinished_calls(),
                               [&](const CallReport* call) { return !absent.contains(call->id); });
  };
  do {
    std::erase_if(absent, lacks_no_blocked_rank);
  } while (std::erase_if(blocked, may_go_on) > 0 && blocked.contains(rank));
  return blocked.contains(rank);
}

std::string HangAnalyzer::describe_cycle(const Cycle& cycle) {
  std::vector<std::string> parts;
  parts.reserve(cycle.size());
  std::map<std::vector<int>, uint64_t> first_group_of;  // by members
  for (const auto& [rank, call] : cycle) {
    const std::vector<int> members = call->members.list();
    const bool is_another =
        first_group_of.try_emplace(members, call->id.group).first->second != call->id.group;
    parts.push_back(cat("rank ", rank, " called ", describe(call->signature),
                        is_another ? " on another group of " : " among ", describe_ranks(members)));
  }
  return join(parts, "; ");
}

}  // namespace gradkeel
