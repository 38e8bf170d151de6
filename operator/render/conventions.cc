#include "operator/render/conventions.h"

#include <nlohmann/json.hpp>
#include <set>

#include "common/text/text.h"
#include "operator/api/field.h"

namespace gradkeel::render {
namespace {

// Kubernetes adds this toleration by itself only on some clusters, and only for the device plugin's resource.
void tolerate_gpu_nodes(Json& spec) {
  Json& tolerations = spec["tolerations"];
  const auto suffices = [](const Json& each) {
    return text_at(each, {"operator"}) == "Exists" &&
           api::one_of(text_at(each, {"key"}), {"", api::kGpuResource}) &&
           api::one_of(text_at(each, {"effect"}), {"", "NoSchedule"});
  };
  if (std::none_of(tolerations.begin(), tolerations.end(), suffices))
    tolerations.push_back({{"key", api::kGpuResource}, {"operator", "Exists"}, {"effect", "NoSchedule"}});
}

// Both autoscalers pass over a pod that has ended, so the marks need not be taken off.
void mark_against_consolidation(Json& annotations) {
  annotations.emplace("karpenter.sh/do-not-disrupt", "true");
  annotations.emplace("cluster-autoscaler.kubernetes.io/safe-to-evict", "false");
}

std::string port_list(const std::set<int64_t>& ports) {
  std::string list;
  for (const int64_t port : ports) list += cat(list.empty() ? "" : ",", port);
  return list;
}

// Adds to the ports that the annotation lists. Returns them all.
std::set<int64_t> add_listed_ports(Json& annotations, const char* name, const std::set<int64_t>& ports) {
  std::string list = text_at(annotations, {name});
  std::set<int64_t> listed;
  for (const std::string& word : split(list, ',')) listed.insert(parse_integer(trim(word)).value_or(0));
  for (const int64_t port : ports) {
    if (listed.insert(port).second) list += cat(list.empty() ? "" : ",", port);
  }
  // A value that is not text stays, for the API server to refuse.
  if (Json& value = annotations[name]; value.is_null() || value.is_string()) value = list;
  return listed;
}

// Istio's proxy sends plain TCP to a port that no Service lists, and under strict mTLS the other pod's proxy
// refuses that. NCCL and Gloo choose their ports as they run, so excluding ports is not enough: only those
// that the template declares go through the proxy.
void bypass_istio(const ResolvedJob& resolved, int worker, Json& annotations) {
  const Ports& ports = resolved.ports;
  add_listed_ports(annotations, "traffic.sidecar.istio.io/excludeOutboundPorts",
                   {ports.peer(worker), ports.master()});
  const std::set<int64_t> excluded =
      add_listed_ports(annotations, "traffic.sidecar.istio.io/excludeInboundPorts",
                       {ports.metrics(worker), ports.peer(worker), ports.master()});
  std::set<int64_t> declared;
  for (const char* list : {"initContainers", "containers"}) {
    for (const Json& container : at(resolved.job.pod_template(), {"spec", list})) {
      for (const Json& port : at(container, {"ports"})) {
        if (const int64_t number = integer_at(port, {"containerPort"}); !excluded.contains(number))
          declared.insert(number);
      }
    }
  }
  annotations.emplace("traffic.sidecar.istio.io/includeInboundPorts", port_list(declared));
  // The proxy then starts before gradkeel's sidecar, stops after it, and does not keep the pod running.
  annotations.emplace("sidecar.istio.io/nativeSidecar", "true");
}

// A policy that demands certain ids demands them of every container. The sidecar's privileges are not passed
// on.
void install_as_sidecars_user(const ResolvedJob& resolved, Json& spec) {
  for (Json& container : spec["initContainers"]) {
    if (text_at(container, {"name"}) != api::kInstallContainer) continue;
    for (const char* field : {"runAsUser", "runAsGroup", "runAsNonRoot", "seLinuxOptions"}) {
      if (const Json& value = at(resolved.job.sidecar(), {"securityContext", field}); !value.is_null())
        container["securityContext"][field] = value;
    }
    // The chart's runAsNonRoot would keep it from starting.
    if (at(resolved.job.sidecar(), {"securityContext", "runAsUser"}) == 0)
      container["securityContext"]["runAsNonRoot"] = false;
  }
}

}  // namespace

void follow_conventions(const ResolvedJob& resolved, int worker, Json& pod) {
  Json& spec = pod["spec"];
  const std::optional<GpuAllocation> allocation = resolved.allocation_of(worker);
  // The nodes need it for any pod to get its GPUs, whichever release began the job.
  if (allocation == GpuAllocation::kDirect && !resolved.direct_runtime_class.empty() &&
      at(spec, {"runtimeClassName"}).is_null())
    spec["runtimeClassName"] = resolved.direct_runtime_class;
  if (keeps_earlier_pods(resolved)) return;
  if (allocation) tolerate_gpu_nodes(spec);
  install_as_sidecars_user(resolved, spec);
  Json& annotations = pod["metadata"]["annotations"];
  mark_against_consolidation(annotations);
  // Istio leaves pods on the host's network alone.
  if (!resolved.job.host_network()) bypass_istio(resolved, worker, annotations);
}

}  // namespace gradkeel::render
