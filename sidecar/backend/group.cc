#include "sidecar/backend/group.h"

#include <algorithm>
#include <map>

#include "common/error/error.h"
#include "common/ipc/call.h"
#include "common/text/text.h"

namespace gradkeel {

Group::Group(std::vector<int> world_ranks, const RankMap& ranks, int worker, const placement::Rules& rules)
    : members(std::move(world_ranks)) {
  validate_members(members, ranks.world_size());
  std::map<int, std::vector<int>> by_worker;
  for (int position = 0; position < size(); ++position) {
    by_worker[ranks.worker_of(members[position])].push_back(position);
    if (rules.may_own(members[position])) owners.push_back(position);
  }
  if (owners.size() == members.size()) owners.clear();
  for (auto& [index, positions] : by_worker) {
    if (index == worker) own = static_cast<int>(pods.size());
    pods.push_back({index, std::move(positions)});
  }
  if (own < 0) throw InvalidInput(cat("the group has no rank of worker ", worker));
}

int Group::pod_of(int position) const {
  const auto holds = [&](const Pod& pod) { return std::ranges::binary_search(pod.positions, position); };
  return static_cast<int>(std::ranges::find_if(pods, holds) - pods.begin());
}

std::vector<size_t> Group::blocks_by_pod(size_t bytes) const {
  std::vector<size_t> bounds{0};
  for (const Pod& pod : pods) bounds.push_back(bounds.back() + pod.positions.size() * bytes);
  return bounds;
}

std::vector<size_t> Group::slices_by_pod(size_t count) const {
  const auto owns = [&](int position) { return std::ranges::binary_search(owners, position); };
  std::vector<size_t> bounds{0};
  for (const Pod& pod : pods)
    bounds.push_back(bounds.back() + (owners.empty() ? 1 : std::ranges::count_if(pod.positions, owns)));
  const size_t shares = bounds.back();
  for (size_t& bound : bounds) bound = count * bound / shares;
  return bounds;
}

}  // namespace gradkeel
