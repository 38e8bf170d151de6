#include "operator/api/validation.h"

#include <nlohmann/json.hpp>

#include "common/nested_launcher.h"
#include "common/rank_map.h"
#include "common/text.h"
#include "operator/api/training_job.h"

namespace gradkeel::api {
namespace {

constexpr size_t kMaxWorkerEntries = 1024;

using Names = std::initializer_list<std::string_view>;

bool one_of(std::string_view word, Names names) { return std::ranges::find(names, word) != names.end(); }

// A value and the way to it. As on the API server, null counts as absent.
class Field {
 public:
  Field(const Json& json, std::string where, std::vector<std::string>& problems)
      : value(json), path_(std::move(where)), problems_(problems) {}

  Field operator[](std::string_view key) const {
    return {at(value, {key}), cat(path_, path_.empty() ? "" : ".", key), problems_};
  }
  bool present() const { return !value.is_null(); }
  void refuse(const auto&... why) const { problems_.push_back(cat(path_, ": ", why...)); }

  // These refuse a value of another type, and pass an absent one.
  bool is_mapping() const { return has_type(value.is_object(), "a mapping"); }
  std::string text() const {
    return has_type(value.is_string(), "text, in quotes") ? value.get<std::string>() : "";
  }

  std::vector<Field> items() const {
    std::vector<Field> all;
    if (!has_type(value.is_array(), "a list")) return all;
    for (const Json& item : value) all.emplace_back(item, cat(path_, '[', all.size(), ']'), problems_);
    return all;
  }

  int64_t count(int64_t most, std::string_view remedy) const {
    if (!has_type(value.is_number_integer(), "a whole number")) return 1;
    const auto number = value.get<int64_t>();
    if (number >= 1 && number <= most) return number;
    refuse("must be from 1 to ", most, ", not ", number, "; ", remedy);
    return 1;
  }

  void allow_only(Names names) const {
    if (!is_mapping()) return;
    for (const auto& item : value.items()) {
      if (one_of(item.key(), names)) continue;
      (*this)[item.key()].refuse("unknown field; the fields here are ",
                                 join({names.begin(), names.end()}, ", "));
    }
  }

  const Json& value;

 private:
  bool has_type(bool matches, std::string_view type) const {
    if (present() && !matches) refuse("must be ", type, ", not ", to_text(value).substr(0, 60));
    return matches;
  }

  std::string path_;
  std::vector<std::string>& problems_;
};

void check_resources(const Field& resources) {
  resources.allow_only({"requests", "limits"});
  resources["requests"].is_mapping();
  resources["limits"].is_mapping();
}

void check_workers(const Field& workers) {
  if (workers.value.empty())
    return workers.refuse("a job needs at least one worker; add one, such as {cpuRanks: 2}");
  int64_t world_size = 0;
  for (const Field& worker : workers.items()) {
    worker.allow_only({"cpuRanks", "node", "replicas", "resources"});
    if (!worker["cpuRanks"].present())
      worker["cpuRanks"].refuse("is missing; say how many ranks this worker runs");
    world_size += worker["cpuRanks"].count(kMaxRanksPerWorker, "say how many ranks this worker runs") *
                  worker["replicas"].count(kMaxWorldSize, "leave it out for one pod");
    worker["node"].text();
    check_resources(worker["resources"]);
  }
  if (world_size > kMaxWorldSize) workers.refuse("a job has at most ", kMaxWorldSize, " ranks; use fewer");
  if (workers.value.size() > kMaxWorkerEntries)
    workers.refuse("has over ", kMaxWorkerEntries, " entries; use replicas");
}

void check_variables(const Field& env, Names derived) {
  for (const Field& variable : env.items()) {
    const std::string name = variable["name"].text();
    if (name.empty()) variable["name"].refuse("is missing; name the variable");
    if (one_of(name, derived)) variable.refuse("gradkeel sets ", name, " for each rank; remove it");
    variable["value"].text();
  }
}

void check_mounts(const Field& mounts) {
  for (const Field& mount : mounts.items()) {
    if (cat(mount["mountPath"].text(), '/').starts_with(cat(kMountRoot, '/'))) {
      mount["mountPath"].refuse(kMountRoot, " holds gradkeel's own files; mount it elsewhere");
    }
  }
}

void check_trainer(const Field& trainer, bool per_pod) {
  if (trainer["command"].value.empty()) {
    trainer["command"].refuse(
        "the trainer needs one, since gradkeel wraps it and cannot see the image's entrypoint; "
        "add one, such as [python, train.py]");
  }
  for (const char* list : {"command", "args"}) {
    for (const Field& word : trainer[list].items()) {
      if (!word.present()) word.refuse("must be text, in quotes, not null");
      word.text();
    }
  }
  if (const auto problem = nested_launcher_problem(command_of(trainer.value)); problem && !per_pod) {
    trainer["command"].refuse(*problem);
  }
  trainer["workingDir"].text();
  check_variables(trainer["env"], {"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK",
                                   "MASTER_ADDR", "MASTER_PORT"});
  check_mounts(trainer["volumeMounts"]);
}

void check_pod(const Field& pod, bool per_pod) {
  if (pod["containers"].value.empty()) {
    pod["containers"].refuse("a job needs a trainer; add a container with an image and a command");
  } else if (pod["containers"].value.is_array()) {
    check_trainer(pod["containers"].items().front(), per_pod);
  }
  for (const char* list : {"containers", "initContainers", "volumes"}) {
    for (const Field& item : pod[list].items()) {
      if (!item.is_mapping()) continue;
      const std::string name = item["name"].text();
      if (one_of(name,
                 {kSidecarContainer, kInstallContainer, kToolsVolume, kSocketVolume, kSharedMemoryVolume})) {
        item["name"].refuse("gradkeel adds its own ", name, "; choose another name");
      }
    }
  }
  for (const char* name : {"hostname", "subdomain"}) {
    if (pod[name].present())
      pod[name].refuse("gradkeel sets it, so that the pods can find each other; remove it");
  }
  if (!one_of(pod["restartPolicy"].text(), {"", "Never"})) {
    pod["restartPolicy"].refuse("one pod cannot restart without the others; remove it, or set it to Never");
  }
  if (const Field grace = pod["terminationGracePeriodSeconds"];
      grace.present() && !grace.value.is_number_integer()) {
    grace.refuse("must be a whole number");
  }
}

void check_sidecar(const Field& sidecar) {
  sidecar.allow_only({"image", "env", "resources", "volumeMounts", "securityContext"});
  sidecar["image"].text();
  sidecar["securityContext"].is_mapping();
  check_variables(sidecar["env"], {});
  check_resources(sidecar["resources"]);
  check_mounts(sidecar["volumeMounts"]);
}

}  // namespace

std::vector<std::string> validate(const Json& job) {
  std::vector<std::string> problems;
  const Field root(job, "", problems);
  root.allow_only({"apiVersion", "kind", "metadata", "spec", "status"});
  if (root["apiVersion"].text() != kApiVersion) root["apiVersion"].refuse("must be ", kApiVersion);
  if (root["metadata"]["name"].text().empty() && root["metadata"]["generateName"].text().empty()) {
    root["metadata"]["name"].refuse("is missing; name the job");
  }

  const Field spec = root["spec"];
  spec.allow_only({"workers", "template", "sidecar", "launch", "masterPort"});
  const std::string launch = spec["launch"].text();
  if (!one_of(launch, {"", "perRank", "perPod"}))
    spec["launch"].refuse("must be perRank or perPod, not ", launch);
  if (const int64_t port = spec["masterPort"].count(65535, "leave it out for 29500");
      port == kMetricsPort || port == kPeerPort) {
    spec["masterPort"].refuse("the sidecar listens on ", kMetricsPort, " and ", kPeerPort,
                              "; choose another port");
  }
  check_workers(spec["workers"]);
  check_pod(spec["template"]["spec"], launch == "perPod");
  check_sidecar(spec["sidecar"]);
  return problems;
}

}  // namespace gradkeel::api
