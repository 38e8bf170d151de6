#include "operator/render/gpus.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "common/text/text.h"
#include "operator/api/sidecar_container.h"
#include "operator/layout/inventory.h"
#include "operator/render/avoidance.h"
#include "operator/render/kueue.h"

namespace gradkeel::render {
namespace {

std::string indices_of(const WorkerGpus& named) {
  std::vector<std::string> indices;
  for (const Gpu& gpu : named.gpus) {
    if (gpu.index) indices.push_back(cat(*gpu.index));
  }
  return join(indices, ",");
}

std::vector<std::string> uuids_of(const WorkerGpus& named) {
  std::vector<std::string> uuids;
  for (const Gpu& gpu : named.gpus) {
    if (!gpu.uuid.empty()) uuids.push_back(gpu.uuid);
  }
  return uuids;
}

// A selector that names an attribute which some device lacks would abort the allocation.
std::string is_among(const std::vector<std::string>& uuids) {
  return cat("device.attributes['", kGpuDriver, "'].?uuid.orValue('') in ['", join(uuids, "', '"), "']");
}

std::string is_none_of(const std::vector<std::string>& uuids) { return cat("!(", is_among(uuids), ')'); }

std::string selector(const ResolvedJob& resolved, int worker) {
  if (const WorkerGpus* named = resolved.named_gpus(worker)) return is_among(uuids_of(*named));
  // Otherwise this worker could take a GPU that another of the job names, which would then wait for ever.
  const std::string& node = resolved.layout.workers[worker].node;
  std::vector<std::string> named_by_others;
  for (const auto& [other, named] : resolved.gpus->named) {
    if (node.empty() || node == named.node)
      std::ranges::move(uuids_of(named), std::back_inserter(named_by_others));
  }
  return named_by_others.empty() ? "" : is_none_of(named_by_others);
}

void add_selector(Json& devices, const std::string& expression) {
  devices["selectors"].push_back({{"cel", {{"expression", expression}}}});
}

// Kubernetes allows a request 32 selectors of 10 KiB.
void exclude_reserved_gpus(const std::set<std::string>& uuids, Json& devices) {
  constexpr size_t kPerSelector = 200;
  constexpr size_t kMost = 24 * kPerSelector;
  const std::vector<std::string> all(
      uuids.begin(), std::next(uuids.begin(), static_cast<int64_t>(std::min(uuids.size(), kMost))));
  for (auto first = all.begin(); first != all.end();) {
    const auto last = first + std::min<int64_t>(kPerSelector, all.end() - first);
    add_selector(devices, is_none_of({std::exchange(first, last), last}));
  }
}

// A worker that avoids blamed GPUs asks first for others, and failing that for any.
Json gpu_request(const ResolvedJob& resolved, int worker) {
  Json devices = {{"deviceClassName", kGpuDriver},
                  {"allocationMode", "ExactCount"},
                  {"count", resolved.layout.workers[worker].ranks()}};
  if (const std::string expression = selector(resolved, worker); !expression.empty())
    add_selector(devices, expression);
  if (const auto unhealthy = excluded_gpus(resolved, worker, Avoided::Reason::kGpuUnhealthy);
      !unhealthy.empty())
    add_selector(devices, is_none_of(unhealthy));
  if (const auto found = resolved.exclusions.find(worker); found != resolved.exclusions.end())
    exclude_reserved_gpus(found->second.gpus, devices);
  const auto blamed = excluded_gpus(resolved, worker, Avoided::Reason::kBlamed);
  // Kueue refuses a request with alternatives.
  if (blamed.empty() || is_queued_by_kueue(resolved.job))
    return {{"name", "gpus"}, {"exactly", std::move(devices)}};
  Json preferred = devices;
  add_selector(preferred, is_none_of(blamed));
  preferred["name"] = "not-blamed";
  devices["name"] = "any";
  return {{"name", "gpus"}, {"firstAvailable", Json::array({std::move(preferred), std::move(devices)})}};
}

// A driver compares these with the name in the allocation, which for an alternative is REQUEST/ALTERNATIVE.
Json names_in(const Json& request) {
  const std::string name = text_at(request, {"name"});
  if (!request.contains("firstAvailable")) return Json::array({name});
  Json names = Json::array();
  for (const Json& each : request["firstAvailable"]) names.push_back(cat(name, '/', text_at(each, {"name"})));
  return names;
}

Json claim_spec(const ResolvedJob& resolved, int worker) {
  const Json request = gpu_request(resolved, worker);
  Json spec;
  spec["devices"]["requests"].push_back(request);
  if (resolved.job.needs_mps) {
    // NVIDIA's driver then runs an MPS daemon for this claim's GPUs, for as long as the claim is in use.
    const Json parameters = {{"apiVersion", "resource.nvidia.com/v1beta1"},
                             {"kind", "GpuConfig"},
                             {"sharing", {{"strategy", "MPS"}}}};
    spec["devices"]["config"].push_back(
        {{"requests", names_in(request)}, {"opaque", {{"driver", kGpuDriver}, {"parameters", parameters}}}});
  }
  return spec;
}

// A template cannot be changed, so its name follows from what it asks for. Pods must share it, since Kueue
// takes pods with different templates for different roles, and allows a group only a few.
std::string claim_template_name(const ResolvedJob& resolved, const Json& spec) {
  return cat(resolved.names.base(), "-gpus-", to_hex(bytes_of(stable_hash(to_text(spec)))));
}

bool sets_visible_devices(const Json& variable) {
  return text_at(variable, {"name"}) == api::kVisibleDevices;
}

// An empty value leaves the variable to the device plugin.
void set_visible_devices(Json& container, const std::string& value) {
  Json& env = container.emplace("env", Json::array()).first.value();
  if (env.is_array()) env.erase(std::remove_if(env.begin(), env.end(), sets_visible_devices), env.end());
  if (!value.empty()) env.push_back({{"name", api::kVisibleDevices}, {"value", value}});
}

// Only a container of a job without GPU workers can: validation refuses it in any other.
bool requests_own_gpus(const Json& container) {
  const Json& env = at(container, {"env"});
  for (const auto& limit : at(container, {"resources", "limits"}).items()) {
    if (api::is_gpu_resource(limit.key())) return true;
  }
  return std::any_of(env.begin(), env.end(), sets_visible_devices);
}

void give_gpus(const ResolvedJob& resolved, int worker, Json& container) {
  switch (resolved.gpus->allocation) {
    case GpuAllocation::kDra:
      container["resources"]["claims"].push_back({{"name", api::kGpuClaim}});
      return set_visible_devices(container, "void");
    case GpuAllocation::kDevicePlugin:
      container["resources"]["limits"][api::kGpuResource] = resolved.layout.workers[worker].gpu_count;
      return set_visible_devices(container, "");
    case GpuAllocation::kDirect:
      return set_visible_devices(container, indices_of(*resolved.named_gpus(worker)));
  }
}

}  // namespace

bool sidecar_runs_in_trainer(const ResolvedJob& resolved, int worker) {
  return resolved.allocation_of(worker) == GpuAllocation::kDevicePlugin ||
         api::sidecar_joins_trainer(resolved.job, resolved.layout.workers[worker]);
}

void set_gpus(const ResolvedJob& resolved, const Json& trainer, const Json& sidecar, WorkerConfig& config) {
  if (!resolved.allocation_of(config.worker)) {
    config.needs_mps = false;
    return;
  }
  const WorkerGpus* named = resolved.named_gpus(config.worker);
  // A privileged container has every GPU of its node, under the node's own indices. Only GPUs that have
  // names can be told from the rest there.
  const auto sees_only_its_gpus = [&](const Json& container) {
    return named == nullptr || at(container, {"securityContext", "privileged"}) != true;
  };
  config.launcher_sees_only_its_gpus = sees_only_its_gpus(trainer);
  config.sidecar_sees_only_its_gpus = sees_only_its_gpus(sidecar);
  config.gpus = "all";
  if (named == nullptr) return;
  const std::string uuids = join(uuids_of(*named), ",");
  config.gpu_indices = indices_of(*named);
  config.gpus = uuids.empty() ? config.gpu_indices : uuids;
}

void attach_gpus(const ResolvedJob& resolved, int worker, Json& pod) {
  const std::optional<GpuAllocation> allocation = resolved.allocation_of(worker);
  Json& spec = pod["spec"];
  const Json* trainer = &spec["containers"][0];
  for (const char* list : {"initContainers", "containers"}) {
    for (Json& container : spec[list]) {
      if (allocation && (&container == trainer || text_at(container, {"name"}) == api::kSidecarContainer)) {
        give_gpus(resolved, worker, container);
      } else if (!requests_own_gpus(container)) {
        // CUDA images set it to "all", which NVIDIA's runtime would honour.
        set_visible_devices(container, "void");
      }
    }
  }
  const bool is_queued = is_queued_by_kueue(resolved.job);
  if (allocation == GpuAllocation::kDra && is_queued) {
    spec["resourceClaims"].push_back(
        {{"name", api::kGpuClaim},
         {"resourceClaimTemplateName", claim_template_name(resolved, claim_spec(resolved, worker))}});
  } else if (allocation == GpuAllocation::kDra) {
    spec["resourceClaims"].push_back(
        {{"name", api::kGpuClaim}, {"resourceClaimName", resolved.pod_name(worker)}});
  }
  // The device plugin runs MPS for a whole node or not at all. NVIDIA's feature discovery labels such nodes.
  if (allocation == GpuAllocation::kDevicePlugin && resolved.job.needs_mps)
    spec["nodeSelector"]["nvidia.com/mps.capable"] = "true";
  Json& annotations = pod["metadata"]["annotations"];
  annotations.erase(kHeldGpusAnnotation);
  if (allocation == GpuAllocation::kDirect) {
    const WorkerGpus& named = *resolved.named_gpus(worker);
    annotations[kHeldGpusAnnotation] = cat(named.node, '/', indices_of(named));
    if (is_queued) spec["schedulingGates"].push_back({{"name", kGpuGate}});
  }
}

Json claim(const ResolvedJob& resolved, int worker) {
  const Json spec = claim_spec(resolved, worker);
  if (is_queued_by_kueue(resolved.job)) {
    return {{"apiVersion", "resource.k8s.io/v1"},
            {"kind", "ResourceClaimTemplate"},
            {"metadata", child_metadata(resolved, claim_template_name(resolved, spec), Json())},
            {"spec", {{"spec", spec}}}};
  }
  Json claim = {{"apiVersion", "resource.k8s.io/v1"},
                {"kind", "ResourceClaim"},
                {"metadata", child_metadata(resolved, resolved.pod_name(worker), Json())},
                {"spec", spec}};
  claim["metadata"]["labels"][kNodeRankLabel] = cat(resolved.pod_id(worker).number);
  return claim;
}

}  // namespace gradkeel::render
