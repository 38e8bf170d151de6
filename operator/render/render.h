// Renders a job's children as JSON: its Service, Secret, ResourceClaims and pods. The controller creates
// them, and `gradkeel render` prints them. These are pure functions, for any thread.
//
// A child is rendered only to be created, and never compared with one that exists. So a release may render
// a pod differently without disturbing running jobs.
#pragma once

#include <string>

#include "operator/layout/assignment.h"
#include "operator/layout/bad_nodes.h"
#include "operator/layout/layout.h"
#include "operator/render/excluded_nodes.h"
#include "operator/render/names.h"
#include "operator/render/ports.h"

namespace gradkeel::render {

// A job with all that its children are rendered from: ranks, names, ports, attempt and GPUs.
struct ResolvedJob {
  explicit ResolvedJob(api::TrainingJob parsed);

  std::string master_host() const { return names.host(attempt, "0"); }

  std::string secret_name() const { return names.secret(secret_serial); }

  PodId pod_id(int worker) const { return pod_ids.empty() ? PodId{attempt, worker} : pod_ids.at(worker); }
  std::string pod_name(int worker) const { return names.pod(pod_id(worker)); }

  // Empty for a worker without GPUs.
  std::optional<GpuAllocation> allocation_of(int worker) const;
  // Null unless the worker names its GPUs.
  const WorkerGpus* named_gpus(int worker) const;

  api::TrainingJob job;
  Layout layout;
  Names names;
  Ports ports;
  int attempt = 0;                     // in place, the one for which the job last got a whole set of pods
  std::vector<PodId> pod_ids;          // in place, by worker, once the operator has planned them
  bool refuses_unknown_fields = true;  // of its pods, which the API server would otherwise drop
  int secret_serial = 0;               // how often its Secret has been replaced
  int64_t executed_seconds = 0;        // of Kueue's maximum execution time
  bool scrape_annotations = false;
  std::string direct_runtime_class;        // of GPU pods under direct; empty: the node's default
  bool sidecar_may_be_older = false;       // the chart's sidecar image is not known to be of this release
  std::optional<Assignment> gpus;          // a job that uses GPUs has no children without it
  std::vector<Avoided> avoided;            // from the job's status
  std::map<int, PodExclusion> exclusions;  // by worker, from admission
};

inline constexpr const char* kSecretKey = "secret";

Json service(const ResolvedJob& resolved);
Json secret(const ResolvedJob& resolved, const std::string& value);

// What a worker's pod names for its GPUs, under DRA. That is a ResourceClaim with the pod's name or, if Kueue
// queues the job, a ResourceClaimTemplate. Workers that ask for the same GPUs share one template.
Json claim(const ResolvedJob& resolved, int worker);

// `sidecar_defaults` holds the chart's fields of the containers that gradkeel adds: image and the like.
Json pod(const ResolvedJob& resolved, int worker, const Json& sidecar_defaults);

// Whether Kueue admits the job's pods together. Those of a job that can change its size are queued one by
// one.
bool is_kueue_group(const api::TrainingJob& job);

// A child's name, labels and owner, on top of `metadata`.
Json child_metadata(const ResolvedJob& resolved, const std::string& name, Json metadata);

}  // namespace gradkeel::render
