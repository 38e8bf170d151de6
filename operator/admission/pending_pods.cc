#include "operator/admission/pending_pods.h"

#include <algorithm>

namespace gradkeel::control {

void add_pending(const PlannedJob& job, const std::vector<Slot>& slots, PendingShapes& shapes) {
  for (const Slot& slot : slots) {
    const PodGroup& group = job.groups()[slot.group];
    if (!group.named.empty()) continue;
    PendingPods& pending = shapes[{job.nodes[slot.group], group.gpus}];
    ++pending.pods;
    pending.allocation = job.allocation();
    if (job.input->last.excluding_entries.contains(group.entry)) pending.exclude_nodes = true;
    pending.counted[slot.node] += group.gpus;
  }
}

bool overlap(const PodShape& one, const PodShape& other) {
  const auto [few, many] = std::minmax(one.first, other.first, [](const auto* left, const auto* right) {
    return left->size() < right->size();
  });
  return std::ranges::any_of(*few, [all = many](int node) { return std::ranges::binary_search(*all, node); });
}

bool fit_anyhow(const GpuPool& pool, const PendingShapes& all, const PendingShapes& uncounted) {
  for (const auto& [shape, pending] : all) {
    std::map<int, int> counted;
    int at_risk = 0;
    for (const auto& [other_shape, other] : all) {
      if (!overlap(shape, other_shape)) continue;
      for (const auto& [node, gpus] : other.counted) counted[node] += gpus;
      if (other_shape != shape)
        at_risk += other.pods * ((other_shape.second + shape.second - 1) / shape.second);
    }
    if (at_risk == 0) continue;
    for (const auto& [other_shape, other] : uncounted) {
      if (!overlap(shape, other_shape)) continue;
      for (const auto& [node, gpus] : other.counted) counted[node] -= gpus;
    }
    int room = 0;
    for (const int node : *shape.first) {
      const int free = std::min(pool.free(node, pending.allocation), pool.node(node).allowance);
      room += std::max(free + counted[node], 0) / shape.second;
    }
    if (room - at_risk < pending.pods) return false;
  }
  return true;
}

}  // namespace gradkeel::control
