#include "operator/admission/allocation_choice.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <ranges>

#include "common/text/text.h"
#include "operator/admission/gpu_request.h"

namespace gradkeel::control {
namespace {

constexpr const char* kDraQuota = "gpu.nvidia.com.deviceclass.resource.k8s.io/devices";

// How far the nodes of one allocation go for a job, if they are idle.
enum class Offer : uint8_t { kNothing, kPart, kEnough };

Offer offer_of(const render::ResolvedJob& job, const Cluster& cluster, GpuAllocation allocation) {
  if (std::ranges::none_of(std::views::iota(0, cluster.size()),
                           [&](int node) { return cluster.capacity(node, allocation) > 0; }))
    return Offer::kNothing;
  render::ResolvedJob resolved = job;
  resolved.gpus = Assignment{allocation};
  bool has_any = false;
  bool has_enough = true;
  for (const PodGroup& group : request_of(std::move(resolved)).groups) {
    int pods = 0;
    // Not by nodes_for(), which only the admission thread may call.
    for (int node = 0; node < cluster.size() && pods < group.min_pods; ++node) {
      if (cluster.capacity(node, allocation) == 0 || !cluster.why_not(node, group.filter).empty()) continue;
      has_any = true;
      pods += cluster.capacity(node, allocation) / group.gpus;
    }
    has_enough = has_enough && pods >= group.min_pods;
  }
  if (has_enough) return Offer::kEnough;
  return has_any ? Offer::kPart : Offer::kNothing;
}

// It asks for what assign() refuses under the device plugin.
bool needs_dra(const api::TrainingJob& job) {
  return !at(job.sidecar(), {"securityContext"}).is_null() || at(job.sidecar(), {"container"}) == "own" ||
         std::ranges::any_of(job.workers, [&](const api::Worker& entry) {
           return !entry.gpus.empty() || (job.needs_mps && entry.gpu_count > 1);
         });
}

}  // namespace

GpuQuota summarize_quota(const Json& object) {
  const Json& hard = at(object, {"spec", "hard"});
  // An extended resource is limited only with this prefix.
  return {text_at(object, {"metadata", "name"}), hard.contains(cat("requests.", api::kGpuResource)),
          hard.contains(kDraQuota)};
}

std::variant<GpuAllocation, std::string> choose_allocation(const render::ResolvedJob& resolved,
                                                           const Cluster& cluster,
                                                           const std::vector<GpuQuota>& quotas) {
  const bool only_dra = needs_dra(resolved.job);
  const Offer plugin = only_dra ? Offer::kNothing : offer_of(resolved, cluster, GpuAllocation::kDevicePlugin);
  const auto dra = [&] {
    return only_dra ? Offer::kEnough : offer_of(resolved, cluster, GpuAllocation::kDra);
  };
  const auto quota = std::ranges::find_if(quotas, &GpuQuota::limits_plugin_gpus);
  if (quota == quotas.end() || std::ranges::any_of(quotas, &GpuQuota::limits_dra_gpus))
    return plugin == Offer::kNothing || dra() >= plugin ? GpuAllocation::kDra : GpuAllocation::kDevicePlugin;
  if (plugin != Offer::kNothing || dra() == Offer::kNothing) return GpuAllocation::kDevicePlugin;
  return cat("the ResourceQuota ", quota->name, " limits ", api::kGpuResource,
             " and would not count this job's GPUs, which only DRA can give; add a limit on ", kDraQuota,
             " to it, or have the chart's gpuAllocation set to dra");
}

}  // namespace gradkeel::control
