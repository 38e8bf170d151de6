// What a job asks of admission: its GPU pods, where they may go, and its priority class. It is read from the
// pods as they will be rendered, so all that the operator adds to a template counts. Pure functions, for any
// thread.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "operator/render/render.h"
#include "operator/state/child.h"

namespace gradkeel::control {

// The pods of one entry of spec.workers.
struct PodGroup {
  int entry = 0;
  int gpus = 0;  // of each
  int min_pods = 1;
  int max_pods = 1;
  std::string filter;  // from node_filter_of()
  std::string node;    // if the job names it
  std::vector<Gpu> named;
  std::vector<NodeOrGpu> unhealthy;  // GPUs that their claims exclude
  bool one_per_node = false;         // they share a host port, or an anti-affinity

  bool operator==(const PodGroup&) const = default;
};

struct GpuRequest {
  GpuAllocation allocation{};
  std::vector<PodGroup> groups;
  std::string priority_class;  // empty: the cluster's default
  bool is_ordered = true;      // false if Kueue orders it. It then waits only for its named GPUs to be free

  bool operator==(const GpuRequest&) const = default;
};

// False for a job without GPUs. One that Kueue queues needs it only under direct, from when Kueue admits its
// pods until they hold their GPUs.
bool needs_reservation(const api::TrainingJob& job, const std::vector<Pod>& pods);

// `resolved` must have its `gpus`. Throws Json::exception if the template cannot be rendered.
GpuRequest request_of(render::ResolvedJob resolved);

}  // namespace gradkeel::control
