// What `gpuAllocation: auto` means for one job, in a cluster that has NVIDIA's DeviceClass: DRA where the
// nodes that the job may use offer it, unless that would get round a quota. Pure functions, for any thread.
#pragma once

#include <variant>

#include "operator/admission/cluster.h"
#include "operator/render/render.h"

namespace gradkeel::control {

// All that the operator keeps of a ResourceQuota. Kubernetes counts the two kinds of GPUs apart.
struct GpuQuota {
  std::string name;
  bool limits_plugin_gpus = false;
  bool limits_dra_gpus = false;

  bool operator==(const GpuQuota&) const = default;
};

GpuQuota summarize_quota(const Json& object);

// The allocation, or why the job must wait for one. `quotas` are those of the job's namespace.
std::variant<GpuAllocation, std::string> choose_allocation(const render::ResolvedJob& resolved,
                                                           const Cluster& cluster,
                                                           const std::vector<GpuQuota>& quotas);

}  // namespace gradkeel::control
