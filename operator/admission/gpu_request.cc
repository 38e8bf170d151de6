#include "operator/admission/gpu_request.h"

#include <nlohmann/json.hpp>

#include "operator/admission/cluster.h"
#include "operator/render/avoidance.h"
#include "operator/render/kueue.h"

namespace gradkeel::control {
namespace {

bool has_host_port(const Json& pod) {
  for (const Json& container : at(pod, {"spec", "containers"})) {
    for (const Json& port : at(container, {"ports"})) {
      if (integer_at(port, {"hostPort"}) > 0) return true;
    }
  }
  return false;
}

// Whether it forbids a second pod with its own labels on its node.
bool repels_its_like(const Json& pod) {
  const Json& labels = at(pod, {"metadata", "labels"});
  const Json& terms =
      at(pod, {"spec", "affinity", "podAntiAffinity", "requiredDuringSchedulingIgnoredDuringExecution"});
  return std::any_of(terms.begin(), terms.end(), [&](const Json& term) {
    const Json& wanted = at(term, {"labelSelector", "matchLabels"});
    bool matches = wanted.is_object() && at(term, {"topologyKey"}) == "kubernetes.io/hostname" &&
                   at(term, {"labelSelector", "matchExpressions"}).empty();
    for (const auto& label : wanted.items()) matches = matches && at(labels, {label.key()}) == label.value();
    return matches;
  });
}

}  // namespace

bool needs_reservation(const api::TrainingJob& job, const std::vector<Pod>& pods) {
  return job.uses_gpus() &&
         (!render::is_queued_by_kueue(job) || std::ranges::any_of(pods, [](const Pod& pod) {
           return pod.awaits_gpus && !pod.deletion_deadline;
         }));
}

GpuRequest request_of(render::ResolvedJob resolved) {
  resolved.pod_ids.clear();
  resolved.exclusions.clear();
  GpuRequest request{.allocation = resolved.gpus->allocation,
                     .is_ordered = !render::is_queued_by_kueue(resolved.job)};
  for (int next = 0; const api::Worker& entry : resolved.job.workers) {
    const int worker = std::exchange(next, next + entry.replicas);
    if (!entry.uses_gpus()) continue;
    const Json pod = render::pod(resolved, worker, Json::object());
    request.priority_class = text_at(pod, {"spec", "priorityClassName"});
    PodGroup group{.entry = entry.entry,
                   .gpus = entry.ranks(),
                   .min_pods = entry.min_replicas.value_or(entry.replicas),
                   .max_pods = entry.replicas,
                   .filter = node_filter_of(at(pod, {"spec"})),
                   .node = render::named_node(resolved, worker)};
    if (const WorkerGpus* named = resolved.named_gpus(worker)) group.named = named->gpus;
    group.one_per_node =
        group.node.empty() && (resolved.job.host_network() || has_host_port(pod) || repels_its_like(pod));
    for (const Avoided& each : resolved.avoided) {
      if (each.reason == Avoided::Reason::kGpuUnhealthy && render::claim_can_exclude(resolved, worker, each))
        group.unhealthy.push_back(each.what);
    }
    request.groups.push_back(std::move(group));
  }
  return request;
}

}  // namespace gradkeel::control
