#include "operator/render/render.h"

#include <nlohmann/json.hpp>

namespace gradkeel::render {

ResolvedJob::ResolvedJob(api::TrainingJob parsed)
    : job(std::move(parsed)), layout(job), names(job.name, job.name_space, job.uid), ports(job, layout) {}

std::optional<GpuAllocation> ResolvedJob::allocation_of(int worker) const {
  if (!layout.workers[worker].uses_gpus()) return std::nullopt;
  return gpus.value().allocation;
}

const WorkerGpus* ResolvedJob::named_gpus(int worker) const {
  return layout.workers[worker].gpus.empty() ? nullptr : &gpus.value().named.at(worker);
}

Json child_metadata(const ResolvedJob& resolved, const std::string& name, Json metadata) {
  const api::TrainingJob& job = resolved.job;
  metadata["name"] = name;
  metadata["namespace"] = job.name_space;
  metadata["labels"][kJobLabel] = resolved.names.label();
  metadata["labels"][kUidLabel] = job.uid;
  metadata["ownerReferences"].push_back({{"apiVersion", api::kApiVersion},
                                         {"kind", api::kKind},
                                         {"name", job.name},
                                         {"uid", job.uid},
                                         {"controller", true},
                                         {"blockOwnerDeletion", true}});
  return metadata;
}

Json service(const ResolvedJob& resolved) {
  // Pods must find each other before any of them is ready.
  const Json spec = {{"clusterIP", "None"},
                     {"publishNotReadyAddresses", true},
                     {"selector", {{kUidLabel, resolved.job.uid}}}};
  return {{"apiVersion", "v1"},
          {"kind", "Service"},
          {"metadata", child_metadata(resolved, resolved.names.base(), Json())},
          {"spec", spec}};
}

Json secret(const ResolvedJob& resolved, const std::string& value) {
  return {{"apiVersion", "v1"},
          {"kind", "Secret"},
          {"metadata", child_metadata(resolved, resolved.secret_name(), Json())},
          {"immutable", true},
          {"stringData", {{kSecretKey, value}}}};
}

}  // namespace gradkeel::render
