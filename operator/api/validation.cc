#include "operator/api/validation.h"

#include <map>
#include <nlohmann/json.hpp>

#include "common/job/cause.h"
#include "common/job/nested_launcher.h"
#include "common/job/rank_map.h"
#include "common/text/text.h"
#include "common/worker/restarts.h"
#include "operator/api/code.h"
#include "operator/api/field.h"
#include "operator/api/placement.h"
#include "operator/api/training_job.h"

namespace gradkeel::api {
namespace {

constexpr size_t kMaxWorkerEntries = 1024;
constexpr int64_t kMaxSeconds = 1'000'000'000;
constexpr int64_t kMaxExitCode = 255;

void check_resources(const Field& resources) {
  resources.allow_only({"requests", "limits"});
  resources["requests"].is_mapping();
  resources["limits"].is_mapping();
}

// The path at which each GPU was first named, by node and name. A UUID needs no node to be the same GPU.
using NamedGpus = std::map<std::pair<std::string, std::string>, std::string>;

void check_gpus(const Field& gpus, const std::string& node, NamedGpus& named) {
  if (gpus.value.is_number()) {
    const std::string number = to_text(gpus.value);
    return gpus.report("is ", number, " a count or an index? Write gpuCount: ", number,
                       " for any so many GPUs, or gpus: [", number, "] for that one");
  }
  if (gpus.value.is_array() && (gpus.value.empty() || gpus.value.size() > kMaxGpusPerWorker))
    gpus.report("must list from 1 to ", kMaxGpusPerWorker, " GPUs, such as [2, 3]");
  for (const Field& gpu : gpus.items()) {
    const std::string name = gpu_name(gpu.value);
    if (name.empty()) {
      gpu.report(to_text(gpu.value).substr(0, 60),
                 " is not a whole GPU; write an index without quotes, or a UUID as nvidia-smi -L shows it");
    } else if (const auto [first, added] = named.try_emplace({is_uuid(name) ? "" : node, name}, gpu.path);
               !added) {
      gpu.report("GPU ", name, " is named twice, here and at ", first->second,
                 "; each rank needs a GPU of its own");
    }
  }
}

// Returns the ranks of one of the worker's pods.
int64_t check_ranks(const Field& worker, NamedGpus& named) {
  const std::string node = worker["node"].text();
  const Field gpus = worker["gpus"];
  const Field gpu_count = worker["gpuCount"];
  const Field cpu_ranks = worker["cpuRanks"];
  std::vector<std::string> given;
  for (const char* name : {"gpus", "gpuCount", "cpuRanks"}) {
    if (worker[name].present()) given.emplace_back(name);
  }
  if (given.empty())
    cpu_ranks.report("is missing; say how many ranks this worker runs, or give gpus or gpuCount");
  if (given.size() > 1)
    worker.report("has ", join(given, " and "), "; keep just one of gpus, gpuCount and cpuRanks");
  if (gpus.present()) {
    check_gpus(gpus, node, named);
    if (integer_at(worker.value, {"replicas"}) > 1)
      worker["replicas"].report("pods cannot share the named GPUs; use gpuCount, or one worker for each pod");
    return static_cast<int64_t>(gpus.value.size());
  }
  return gpu_count.present() ? gpu_count.count(kMaxGpusPerWorker, "say how many GPUs this worker uses")
                             : cpu_ranks.count(kMaxRanksPerWorker, "say how many ranks this worker runs");
}

// Returns the fewest pods that the worker may have.
int64_t check_min_replicas(const Field& worker, int64_t replicas, bool in_place) {
  const Field min_replicas = worker["minReplicas"];
  if (!min_replicas.present()) return replicas;
  const int64_t least = min_replicas.count(kMaxWorldSize, "leave it out to need all the replicas");
  if (!in_place) min_replicas.report("needs restartStrategy: InPlace; set that, or remove minReplicas");
  if (worker["gpus"].present()) {
    min_replicas.report("a worker with named GPUs is always one pod; use gpuCount, or remove minReplicas");
  } else if (least > replicas && replicas == integer_at(worker.value, {"replicas"}, 1)) {
    min_replicas.report(
        "is above replicas, which is the most pods that this worker has; lower it, or raise replicas");
  }
  return std::min(least, replicas);
}

struct JobSize {
  bool can_change = false;
  int64_t pods = 0;
  int64_t ranks = 0;
  int64_t fewest_ranks = 0;  // with every worker at its minReplicas
};

JobSize check_workers(const Field& workers, bool in_place) {
  if (workers.value.empty())
    workers.report("a job needs at least one worker; add one, such as {cpuRanks: 2}");
  JobSize size;
  NamedGpus named;
  for (const Field& worker : workers.items()) {
    worker.allow_only({"gpus", "gpuCount", "cpuRanks", "node", "replicas", "minReplicas", "resources"});
    const int64_t ranks = check_ranks(worker, named);
    const int64_t replicas = worker["replicas"].count(kMaxWorldSize, "leave it out for one pod");
    size.can_change = size.can_change || worker["minReplicas"].present();
    size.pods += replicas;
    size.ranks += ranks * replicas;
    size.fewest_ranks += ranks * check_min_replicas(worker, replicas, in_place);
    check_resources(worker["resources"]);
  }
  if (size.ranks > kMaxWorldSize) workers.report("a job has at most ", kMaxWorldSize, " ranks; use fewer");
  if (in_place && size.pods > kMaxMembers) {
    workers.report("a job that restarts in place has at most ", kMaxMembers,
                   " pods; give each more ranks, or use restartStrategy: Recreate");
  }
  if (workers.value.size() > kMaxWorkerEntries)
    workers.report("has over ", kMaxWorkerEntries, " entries; use replicas");
  return size;
}

// The placement stays the same when the job's size changes, so it must hold at every size. A rule that holds
// at the smallest holds at all.
void check_placement(const Field& placement, const JobSize& size) {
  // A job of any other size has been refused, and its ranks cannot be checked.
  if (size.fewest_ranks < 1 || size.ranks > kMaxWorldSize) return;
  std::vector<std::string> at_full_size;
  read_placement({placement.value, placement.path, at_full_size}, static_cast<int>(size.ranks));
  if (!at_full_size.empty() || size.fewest_ranks == size.ranks) {
    read_placement(placement, static_cast<int>(size.ranks));
    return;
  }
  read_placement(placement, static_cast<int>(size.fewest_ranks),
                 "at the smallest size that minReplicas allows, ");
}

void check_aggregation(const Field& aggregation, const JobSize& size) {
  aggregation.allow_only({"mode", "intercept", "watch", "mps", "compression", "placement"});
  const bool aggregates = aggregation["mode"].choice("sidecar", "none") != "none";
  if (aggregation["intercept"].flag() && !aggregates)
    aggregation["intercept"].report("with mode: none the framework reduces; remove it, or use mode: sidecar");
  aggregation["watch"].flag();
  if (aggregation["mps"].flag() && !aggregates)
    aggregation["mps"].report(
        "with mode: none the sidecar runs nothing on a GPU; remove it, or use mode: sidecar");
  aggregation["compression"].choice("none", "bfloat16");
  check_placement(aggregation["placement"], size);
}

void check_variables(const Field& env, Words derived) {
  for (const Field& variable : env.items()) {
    const std::string name = variable["name"].text();
    if (name.empty()) variable["name"].report("is missing; name the variable");
    if (one_of(name, derived)) variable.report("gradkeel sets ", name, " for each rank; remove it");
    variable["value"].text();
  }
}

void check_mounts(const Field& mounts) {
  for (const Field& mount : mounts.items()) {
    if (cat(mount["mountPath"].text(), '/').starts_with(cat(kMountRoot, '/'))) {
      mount["mountPath"].report(kMountRoot, " holds gradkeel's own files; mount it elsewhere");
    }
  }
}

void check_trainer(const Field& trainer, bool per_pod, int64_t pods) {
  if (trainer["command"].value.empty()) {
    const std::string image = printable(text_at(trainer.value, {"image"}));
    trainer["command"].report(
        "the trainer needs one, since gradkeel wraps it and cannot see the image's entrypoint; "
        "add one, such as [python, train.py]. To run what the image runs, get its Entrypoint and Cmd from "
        "`docker image inspect ",
        image.empty() ? "IMAGE" : image, "`, and write ",
        trainer["args"].value.empty()
            ? "both as the command, in that order"
            : "the Entrypoint as the command; if it has none, rename args to command");
  }
  for (const char* list : {"command", "args"}) {
    for (const Field& word : trainer[list].items()) {
      if (!word.present()) word.report("must be text, in quotes, not null");
      word.text();
    }
  }
  if (const auto problem = launcher_problem(command_of(trainer.value), per_pod, pods)) {
    trainer["command"].report(*problem);
  }
  trainer["workingDir"].text();
  check_variables(trainer["env"], {"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK",
                                   "MASTER_ADDR", "MASTER_PORT"});
  check_mounts(trainer["volumeMounts"]);
}

void check_pod(const Field& pod, bool per_pod, int64_t pods, bool in_place, bool has_finish_timeout) {
  if (pod["containers"].value.empty()) {
    pod["containers"].report("a job needs a trainer; add a container with an image and a command");
  } else if (pod["containers"].value.is_array()) {
    check_trainer(pod["containers"].items().front(), per_pod, pods);
  }
  for (const char* list : {"containers", "initContainers", "volumes"}) {
    for (const Field& item : pod[list].items()) {
      if (!item.is_mapping()) continue;
      const std::string name = item["name"].text();
      if (one_of(name,
                 {kSidecarContainer, kInstallContainer, kToolsVolume, kSocketVolume, kSharedMemoryVolume}) ||
          (in_place && name == kMembersVolume) || (has_finish_timeout && name == kTrainerVolume)) {
        item["name"].report("gradkeel adds its own ", name, "; choose another name");
      }
    }
  }
  for (const char* name : {"hostname", "subdomain"}) {
    if (pod[name].present())
      pod[name].report("gradkeel sets it, so that the pods can find each other; remove it");
  }
  if (!one_of(pod["restartPolicy"].text(), {"", "Never"})) {
    pod["restartPolicy"].report("one pod cannot restart without the others; remove it, or set it to Never");
  }
  if (const Field grace = pod["terminationGracePeriodSeconds"];
      grace.present() && !grace.value.is_number_integer()) {
    grace.report("must be a whole number");
  }
}

void check_sidecar(const Field& sidecar) {
  sidecar.allow_only({"image", "container", "env", "resources", "volumeMounts", "securityContext"});
  if (sidecar["container"].choice("own", "trainer") == "trainer" && sidecar["securityContext"].present())
    sidecar["securityContext"].report("the sidecar runs in the trainer's container; set it on the trainer");
  sidecar["image"].text();
  sidecar["securityContext"].is_mapping();
  check_variables(sidecar["env"], {});
  check_resources(sidecar["resources"]);
  check_mounts(sidecar["volumeMounts"]);
}

void check_no_own_gpus(const Field& container) {
  constexpr const char* kRemedy = "gradkeel gives this job its GPUs, from gpus or gpuCount; remove it";
  for (const char* kind : {"requests", "limits"}) {
    const Field amounts = container["resources"][kind];
    for (const auto& amount : amounts.value.items()) {
      if (is_gpu_resource(amount.key())) amounts[amount.key()].report(kRemedy);
    }
  }
  if (!container["env"].value.is_array()) return;
  for (const Field& variable : container["env"].items()) {
    const std::string name = text_at(variable.value, {"name"});
    if (one_of(name, {kVisibleDevices, "CUDA_VISIBLE_DEVICES"}) &&
        !one_of(text_at(variable.value, {"value"}), {"void", "none"})) {
      variable.report("sets ", name, ", but ", kRemedy);
    }
  }
}

// A job that gets GPUs from gradkeel may not get more by other means, which no reservation would record.
void check_gpu_job(const Field& spec) {
  const Field pod = spec["template"]["spec"];
  for (const Field& list : {spec["workers"], pod["containers"], pod["initContainers"]}) {
    if (!list.value.is_array()) continue;
    for (const Field& item : list.items()) check_no_own_gpus(item);
  }
  check_no_own_gpus(spec["sidecar"]);
  for (const Field& claim : pod["resourceClaims"].items()) {
    if (claim["name"].text() == kGpuClaim)
      claim["name"].report("gradkeel adds its own ", kGpuClaim, "; choose another name");
  }
  if (pod["nodeName"].present())
    pod["nodeName"].report("bypasses the scheduler, which allocates the GPUs; use the worker's node instead");
}

void check_mps(const Field& spec, bool has_gpus) {
  const Field mps = spec["aggregation"]["mps"];
  if (mps.value != true) return;
  if (!has_gpus) mps.report("no worker has GPUs; remove it, or give a worker gpus or gpuCount");
  const Field sidecar = spec["sidecar"];
  if (sidecar["container"].value == "own" || sidecar["securityContext"].present()) {
    mps.report(
        "needs the sidecar in the trainer's container, as the same user; remove sidecar.container and "
        "sidecar.securityContext");
  }
}

// Pods on one named node each need host ports of their own, and a job takes its host ports only once.
void check_resizing_on_host_network(const Field& spec) {
  if (spec["template"]["spec"]["hostNetwork"].value != true || !spec["workers"].value.is_array()) return;
  for (const Field& worker : spec["workers"].items()) {
    if (!worker["minReplicas"].present() || text_at(worker.value, {"node"}).empty()) continue;
    worker["minReplicas"].report(
        "cannot go with both node and hostNetwork, since a job's host ports are fixed when it starts; remove "
        "one of the three");
  }
}

void check_lifecycle(const Field& spec) {
  spec["warmStandby"].flag();
  spec["backoffLimit"].between(0, kMaxBackoffLimit, "leave it out for 3 restarts");
  const std::vector<Field> codes = spec["fatalExitCodes"].items();
  if (codes.size() > kMaxExitCode)
    spec["fatalExitCodes"].report("must have at most ", kMaxExitCode, " items");
  for (const Field& code : codes) {
    if (!code.present()) code.report("must be a whole number, not null");
    code.count(kMaxExitCode, "write a signal as 128 plus its number");
  }
  spec["suspend"].flag();
  spec["startTimeoutSeconds"].count(kMaxSeconds, "leave it out for 600");
  spec["hangTimeoutSeconds"].count(kMaxSeconds, "leave it out for the timeout of the process group");
  spec["stallTimeoutSeconds"].count(kMaxSeconds, "leave it out for no limit");
  spec["finishTimeoutSeconds"].count(kMaxSeconds, "leave it out to stop the other containers with the job");
  spec["activeDeadlineSeconds"].count(kMaxSeconds, "leave it out for no deadline");
  spec["ttlSecondsAfterFinished"].between(0, kMaxSeconds, "leave it out to keep the job");
}

bool asks_for_gpus(const Json& worker) {
  return !at(worker, {"gpus"}).is_null() || !at(worker, {"gpuCount"}).is_null();
}

}  // namespace

std::vector<std::string> validate(const Json& job) {
  std::vector<std::string> problems;
  const Field root(job, "", problems);
  root.allow_only({"apiVersion", "kind", "metadata", "spec", "status"});
  if (root["apiVersion"].text() != kApiVersion) root["apiVersion"].report("must be ", kApiVersion);
  if (root["metadata"]["name"].text().empty() && root["metadata"]["generateName"].text().empty()) {
    root["metadata"]["name"].report("is missing; name the job");
  }

  const Field spec = root["spec"];
  spec.allow_only({"workers",
                   "template",
                   "code",
                   "sidecar",
                   "launch",
                   "gpuVisibility",
                   "aggregation",
                   "encryption",
                   "masterPort",
                   "restartStrategy",
                   "warmStandby",
                   "backoffLimit",
                   "fatalExitCodes",
                   "suspend",
                   "startTimeoutSeconds",
                   "hangTimeoutSeconds",
                   "stallTimeoutSeconds",
                   "finishTimeoutSeconds",
                   "activeDeadlineSeconds",
                   "ttlSecondsAfterFinished"});
  check_lifecycle(spec);
  const std::string launch = spec["launch"].choice("perRank", "perPod");
  if (spec["gpuVisibility"].choice("pod", "own") == "own" && launch == "perPod") {
    spec["gpuVisibility"].report(
        "own needs launch: perRank, since under perPod the command starts the ranks");
  }
  if (const int64_t port = spec["masterPort"].count(65535, "leave it out for 29500");
      port == kMetricsPort || port == kPeerPort) {
    spec["masterPort"].report("the sidecar listens on ", kMetricsPort, " and ", kPeerPort,
                              "; choose another port");
  }
  const bool in_place = spec["restartStrategy"].choice("Recreate", "InPlace") == "InPlace";
  const JobSize size = check_workers(spec["workers"], in_place);
  check_resizing_on_host_network(spec);
  check_aggregation(spec["aggregation"], size);
  spec["encryption"].choice("none", "tls");
  // The API server cannot read a command, so one that works only in a single pod is refused before it can
  // grow.
  const int64_t pods = size.can_change ? std::max<int64_t>(size.pods, 2) : size.pods;
  check_pod(spec["template"]["spec"], launch == "perPod", pods, in_place,
            spec["finishTimeoutSeconds"].present());
  check_code(spec);
  check_sidecar(spec["sidecar"]);
  const Json& workers = spec["workers"].value;
  const bool has_gpus = std::any_of(workers.begin(), workers.end(), asks_for_gpus);
  if (has_gpus) check_gpu_job(spec);
  check_mps(spec, has_gpus);
  return problems;
}

}  // namespace gradkeel::api
