// The admitted pods that the scheduler has yet to place, as plan() counts them.
#pragma once

#include "operator/admission/gpu_pool.h"

namespace gradkeel::control {

// Pods without a node, by the nodes that accept them and by their number of GPUs.
using PodShape = std::pair<const std::vector<int>*, int>;
struct PendingPods {
  int pods = 0;
  GpuAllocation allocation{};
  bool exclude_nodes = false;
  std::map<int, int> counted;  // GPUs, by node
};
using PendingShapes = std::map<PodShape, PendingPods>;

void add_pending(const PlannedJob& job, const std::vector<Slot>& slots, PendingShapes& shapes);

// Whether some node accepts both.
bool overlap(const PodShape& one, const PodShape& other);

// Whether all these pods find room in whatever order, and on whichever nodes, the scheduler places them.
// `uncounted` are those of them whose GPUs the pool does not have as used.
bool fit_anyhow(const GpuPool& pool, const PendingShapes& all, const PendingShapes& uncounted);

}  // namespace gradkeel::control
