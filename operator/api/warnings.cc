#include "operator/api/warnings.h"

#include <nlohmann/json.hpp>

#include "operator/api/field.h"
#include "operator/api/references.h"
#include "operator/api/sidecar_container.h"

namespace gradkeel::api {
namespace {

constexpr size_t kLongestQuotedName = 60;
constexpr const char* kSeesNoCollective =
    "with mode: none the sidecar sees only the collectives of GPU ranks that are watched; remove it";

bool runs_torchrun(const TrainingJob& job) {
  const std::string program = command_of(job.trainer()).front();
  return program == "torchrun" || program.ends_with("/torchrun");
}

void warn_of_modes(const TrainingJob& job, const Field& spec) {
  if (job.own_gpu_only && !job.uses_gpus()) {
    spec["gpuVisibility"].report(
        "own has no effect, since CPU ranks see no GPU; remove it, or give a worker gpus or gpuCount");
  }
  if (!job.watches && !job.uses_gpus())
    spec["aggregation"]["watch"].report("has no effect, since only GPU ranks are watched; remove it");
  if (job.hang_timeout_seconds && !job.sees_collectives()) {
    spec["hangTimeoutSeconds"].report("has no effect, since ", kSeesNoCollective,
                                      ", and set the timeout of the script's process group");
  }
  if (job.stall_timeout_seconds && !job.sees_collectives())
    spec["stallTimeoutSeconds"].report("has no effect, since ", kSeesNoCollective);
  if (spec["warmStandby"].present() && !job.restarts_in_place) {
    spec["warmStandby"].report(
        "has no effect, since only ranks that restart in place have a standby; remove it, or set "
        "restartStrategy: InPlace");
  }
  if (job.finish_timeout_seconds && at(job.pod_template(), {"spec", "containers"}).size() == 1)
    spec["finishTimeoutSeconds"].report("has no effect, since the trainer is the only container; remove it");
  if (job.placement.policy == placement::Policy::kPinned && !job.placement.exclude.empty()) {
    spec["aggregation"]["placement"]["exclude"].report(
        "has no effect, since under the policy pinned only the pinned ranks own anything; remove it");
  }
}

void warn_of_links(const TrainingJob& job, const Field& spec) {
  const Worker& first = job.workers.front();
  const bool has_one_pod = job.workers.size() == 1 && first.replicas == 1 && !first.min_replicas;
  constexpr const char* kOnePod =
      "has no effect, since nothing crosses between pods in a job of one; remove it";
  // The chart's defaults are for all jobs, and this one has nothing to remove.
  const auto is_own = [&](const char* path) {
    const Json& from_defaults = at(*job.source, {"status", "defaults", "fixed"});
    return std::find(from_defaults.begin(), from_defaults.end(), path) == from_defaults.end();
  };
  if (job.links.compression != Compression::kNone && is_own("/aggregation/compression")) {
    const Field compression = spec["aggregation"]["compression"];
    if (!job.aggregates) {
      compression.report("has no effect, since with mode: none the framework reduces; remove it");
    } else if (has_one_pod) {
      compression.report(kOnePod);
    } else if (job.uses_gpus()) {
      compression.report(
          "has no effect on tensors on a GPU, which NCCL carries as they are; for those, use DDP's "
          "bf16_compress_hook");
    }
  }
  if (job.links.encryption == Encryption::kNone) return;
  if (has_one_pod) {
    if (is_own("/encryption")) spec["encryption"].report(kOnePod);
  } else if (!job.aggregates || job.uses_gpus()) {
    spec["encryption"].report("has no effect on ",
                              job.aggregates ? "tensors on a GPU, which NCCL carries"
                                             : "tensors, which with mode: none the framework carries",
                              " over sockets of its own; for those, use a network that encrypts");
  }
}

void warn_of_exit_codes(const TrainingJob& job, const Field& codes) {
  if (job.fatal_exit_codes.empty()) return;
  if (job.per_pod && runs_torchrun(job) &&
      std::ranges::any_of(job.fatal_exit_codes, [](int code) { return code != 1; })) {
    codes.report(
        "has no effect on a rank's exit, since torchrun exits with 1 whatever the rank's code was; "
        "remove it, or use launch: perRank");
  } else if (job.backoff_limit == 0) {
    codes.report(
        "has no effect on restarts, since with backoffLimit: 0 every code ends the job; remove it, or allow "
        "restarts");
  }
}

// Only a job without GPU workers can have these. Validation refuses them in any other.
void warn_of_gpu_resources(const Field& resources) {
  for (const char* kind : {"requests", "limits"}) {
    const Field amounts = resources[kind];
    for (const auto& amount : amounts.value.items()) {
      if (!is_gpu_resource(amount.key()) || amount.value().is_null() || amount.value() == 0 ||
          amount.value() == "0")
        continue;
      amounts[amount.key()].report(
          "has no effect on the ranks, since CPU ranks see no GPU; use gpuCount in place of cpuRanks");
    }
  }
}

// Calls `why_unused` with each variable's name and value, and reports what it returns, unless that is empty.
void warn_of_variables(const Field& container, const auto& why_unused) {
  for (const Field& variable : container["env"].items()) {
    const std::string name = text_at(variable.value, {"name"});
    if (const std::string_view why = why_unused(name, text_at(variable.value, {"value"})); !why.empty())
      variable.report(name.substr(0, kLongestQuotedName), " has no effect, since ", why);
  }
}

std::string_view why_unused_by_trainer(const TrainingJob& job, std::string_view name,
                                       std::string_view value) {
  constexpr std::string_view kReplaced = "gradkeel sets it for each rank; remove it";
  constexpr std::string_view kNoGpus = "CPU ranks see no GPU; remove it, or give a worker gpus or gpuCount";
  if (one_of(name, {"GRADKEEL_SOCKET", "GRADKEEL_ATTEMPT", "GRADKEEL_METRICS_URL"})) return kReplaced;
  if (job.per_pod && one_of(name, {"PET_NNODES", "PET_NPROC_PER_NODE", "PET_NODE_RANK", "PET_MASTER_ADDR",
                                   "PET_MASTER_PORT"}))
    return kReplaced;
  if (!job.per_pod && one_of(name, {"GROUP_WORLD_SIZE", "ROLE_RANK", "ROLE_WORLD_SIZE",
                                    "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_USE_AGENT_STORE"}))
    return kReplaced;
  if (name == "GRADKEEL_SECRET") return "gradkeel keeps it from the ranks; remove it";
  if (!one_of(name, {kVisibleDevices, "CUDA_VISIBLE_DEVICES"})) return "";
  if (job.uses_gpus()) return "gradkeel gives this job its GPUs, from gpus or gpuCount; remove it";
  return one_of(value, {"", "void", "none", "-1"}) ? "" : kNoGpus;
}

std::string_view why_unused_by_sidecar(const TrainingJob& job, std::string_view name) {
  if (one_of(name, {"GRADKEEL_NODE", "GRADKEEL_SECRET"})) return "gradkeel sets it; remove it";
  if (name == kVisibleDevices && job.uses_gpus())
    return "gradkeel gives this job its GPUs, from gpus or gpuCount; remove it";
  if (name == "GRADKEEL_BACKOFF_SECONDS" && !job.restarts_in_place)
    return "the sidecar decides only restarts in place; remove it, or set restartStrategy: InPlace";
  if (name == "GRADKEEL_LATE_SECONDS" && !job.sees_collectives()) return kSeesNoCollective;
  if (!name.starts_with("NCCL_") && name != "CUDA_DEVICE_MAX_CONNECTIONS") return "";
  if (!job.uses_gpus()) return "the sidecar of CPU ranks does not use NCCL; remove it";
  // In either mode, this one lets the sidecar's ranks share a GPU.
  if (name == "NCCL_MULTI_RANK_GPU_ENABLE") return "";
  if (!job.aggregates) return "with mode: none the sidecar does not use NCCL; set it on the trainer";
  if (one_of(name, {"NCCL_COMM_BLOCKING", "NCCL_COMM_ID", "NCCL_LAUNCH_ORDER_IMPLICIT",
                    "CUDA_DEVICE_MAX_CONNECTIONS"}))
    return "the sidecar overrides it; remove it";
  return "";
}

// These differ between a pod's ranks, so only a command that is one rank has them.
void warn_of_rank_references(const TrainingJob& job, const Field& pod) {
  for (const char* list : {"containers", "initContainers"}) {
    for (const Field& container : pod[list].items()) {
      const bool is_trainer = &container.value == &job.trainer();
      if (is_trainer ? !job.per_pod : !container["envFrom"].value.empty()) continue;
      for (const std::string& name : outside_references(container.value)) {
        if (!one_of(name, {"RANK", "LOCAL_RANK"})) continue;
        container.report("$(", name, ") is not expanded, since ",
                         is_trainer ? "under perPod the command" : "this container",
                         " runs once in each pod; use $(GROUP_RANK)");
      }
    }
  }
}

void warn_of_pod_metadata(const TrainingJob& job, const Field& metadata) {
  const auto replaced = [](const Field& mapping, Words keys, std::string_view why) {
    for (const std::string_view key : keys) {
      if (mapping[key].present()) mapping[key].report("has no effect, since ", why, "; remove it");
    }
  };
  replaced(metadata, {"name", "generateName"}, "gradkeel names the pods");
  if (text_at(metadata.value, {"namespace"}) != job.name_space)
    replaced(metadata, {"namespace"}, "the pods are made in the job's namespace");

  const Field labels = metadata["labels"];
  const Field annotations = metadata["annotations"];
  replaced(labels, {"gradkeel.io/job", "gradkeel.io/job-uid", "gradkeel.io/node-rank", "gradkeel.io/attempt"},
           "gradkeel sets it");
  replaced(
      annotations,
      {kTrainerAnnotation, "gradkeel.io/gpus", "gradkeel.io/metrics-port", "gradkeel.io/trainer-exit-code"},
      "gradkeel sets it");

  if (job.restarts_in_place) replaced(annotations, {"gradkeel.io/members"}, "gradkeel sets it");

  constexpr const char* kQueue = "kueue.x-k8s.io/queue-name";
  const Json& job_labels = at(*job.source, {"metadata", "labels"});
  for (const char* key : {kQueue, "kueue.x-k8s.io/priority-class", "kueue.x-k8s.io/max-exec-time-seconds"}) {
    if (const Json& own = at(job_labels, {key}); !own.is_null() && own != labels[key].value)
      replaced(labels, {key}, "the job's own label takes its place");
  }
  if (at(job_labels, {kQueue}).is_null() && !labels[kQueue].present()) return;
  const bool is_elastic =
      std::ranges::any_of(job.workers, [](const Worker& worker) { return worker.min_replicas.has_value(); });
  const char* why = is_elastic ? "the pods of a job with minReplicas are queued one by one"
                               : "gradkeel makes each attempt a pod group of its own";
  replaced(labels, {"kueue.x-k8s.io/pod-group-name", "kueue.x-k8s.io/pod-group-pod-index"}, why);
  replaced(annotations, {"kueue.x-k8s.io/pod-group-total-count", "kueue.x-k8s.io/retriable-in-group"}, why);
}

// Whether the trainer's container has another mount at this one's path. It always has one at /dev/shm.
bool trainer_mounts_over(const TrainingJob& job, const Json& mount) {
  const std::string path = text_at(mount, {"mountPath"});
  for (const Json& own : at(job.trainer(), {"volumeMounts"})) {
    if (one_of(text_at(own, {"mountPath"}), {path, path + '/'}))
      return at(own, {"name"}) != at(mount, {"name"});
  }
  return path == "/dev/shm";
}

void warn_of_shared_container(const TrainingJob& job, const Field& sidecar, bool device_plugin) {
  const std::string no_effect =
      cat("has no effect on the sidecar, since ", device_plugin ? "under devicePlugin " : "",
          "it runs in the trainer's container");
  if (!sidecar["resources"].value.empty()) {
    sidecar["resources"].report(
        no_effect,
        "; it sizes only the init container, so add the sidecar's share to the trainer's resources");
  }
  for (const Field& mount : sidecar["volumeMounts"].items()) {
    if (trainer_mounts_over(job, mount.value))
      mount.report(no_effect, ", which has another volume there; use another path");
  }
}

void warn_of_unshared_network(const TrainingJob& job, const Field& sidecar) {
  const std::optional<std::string> field = field_needing_own_container(job);
  if (!field || sidecar["container"].present() || sidecar_has_own_devices(job)) return;
  for (const Worker& worker : job.workers) {
    if (const std::optional<std::string> setup = trainers_network_setup(job, worker)) {
      return sidecar[*field].report(
          "keeps the sidecar out of the trainer's container, so its NCCL may use TCP ", "for lack of ",
          *setup, "; set sidecar.container to trainer, or to own if this is meant");
    }
  }
}

void warn_of_shared_memory(const Field& trainer) {
  for (const Field& mount : trainer["volumeMounts"].items()) {
    if (one_of(text_at(mount.value, {"mountPath"}), {"/dev/shm", "/dev/shm/"}))
      mount.report("MPS needs its daemon's /dev/shm, which this mount may hide; remove it");
  }
}

}  // namespace

std::vector<std::string> find_warnings(const TrainingJob& job) {
  std::vector<std::string> warnings = misspelt_pod_fields(*job.source);
  const Field spec = Field(*job.source, "", warnings)["spec"];
  const Field trainer = spec["template"]["spec"]["containers"].items().front();
  warn_of_modes(job, spec);
  warn_of_links(job, spec);
  warn_of_exit_codes(job, spec["fatalExitCodes"]);
  for (const Field& worker : spec["workers"].items()) warn_of_gpu_resources(worker["resources"]);
  warn_of_gpu_resources(trainer["resources"]);
  warn_of_variables(trainer, [&](std::string_view name, std::string_view value) {
    return why_unused_by_trainer(job, name, value);
  });
  warn_of_variables(spec["sidecar"], [&](std::string_view name, std::string_view) {
    return why_unused_by_sidecar(job, name);
  });
  warn_of_rank_references(job, spec["template"]["spec"]);
  warn_of_pod_metadata(job, spec["template"]["metadata"]);
  return warnings;
}

std::vector<std::string> sidecar_image_warnings(const TrainingJob& job, bool default_may_be_older) {
  std::vector<std::string> warnings;
  const Field spec = Field(*job.source, "", warnings)["spec"];
  const bool has_own = spec["sidecar"]["image"].present();
  if (!has_own && !default_may_be_older) return warnings;
  const char* image = has_own ? "spec.sidecar.image" : "the chart's sidecar.image";
  const auto warn = [&](const Field& field) {
    field.report(
        "needs a sidecar image that supports it, and ", image,
        " may be too old; if the pods fail with an unknown flag, use the image of the operator's release");
  };
  if (job.restarts_in_place) warn(spec["restartStrategy"]);
  if (job.stall_timeout_seconds) warn(spec["stallTimeoutSeconds"]);
  if (job.links.compression != Compression::kNone) warn(spec["aggregation"]["compression"]);
  if (job.links.encryption != Encryption::kNone) warn(spec["encryption"]);
  for (const std::string& name : outside_references(job.trainer())) {
    // The operator writes out the others itself, and an image that can restart in place has been warned of.
    if (!is_rank_variable(job, name) || !(name.starts_with("PET_") || one_of(name, {"RANK", "LOCAL_RANK"})))
      continue;
    spec["template"]["spec"]["containers"].items().front().report(
        "$(", name, ") needs a sidecar image that expands it, and ", image,
        " may be too old; if the ranks get $(", name, ":...), use the image of the operator's release");
  }
  return warnings;
}

std::vector<std::string> container_warnings(const TrainingJob& job, bool device_plugin) {
  std::vector<std::string> warnings;
  const Field spec = Field(*job.source, "", warnings)["spec"];
  const Field sidecar = spec["sidecar"];
  if (sidecar["container"].value == "trainer" && !job.uses_gpus())
    sidecar["container"].report(
        "has no effect, since the sidecar of CPU ranks always has its own; remove it");
  if (job.needs_mps) warn_of_shared_memory(spec["template"]["spec"]["containers"].items().front());
  const auto is_shared = [&](const Worker& worker) {
    return (device_plugin && worker.uses_gpus()) || sidecar_joins_trainer(job, worker);
  };
  if (std::ranges::all_of(job.workers, is_shared)) {
    warn_of_shared_container(job, sidecar, device_plugin);
  } else if (!device_plugin && !job.needs_mps) {
    warn_of_unshared_network(job, sidecar);
  }
  return warnings;
}

}  // namespace gradkeel::api
