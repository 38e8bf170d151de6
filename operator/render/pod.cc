// Renders a worker's pod: the user's template, with the launcher around the trainer's command, and the
// containers and volumes that gradkeel adds.
#include <nlohmann/json.hpp>

#include "common/text/text.h"
#include "operator/api/references.h"
#include "operator/render/avoidance.h"
#include "operator/render/code.h"
#include "operator/render/conventions.h"
#include "operator/render/gpus.h"
#include "operator/render/kueue.h"
#include "operator/render/nccl_settings.h"
#include "operator/render/node_affinity.h"
#include "operator/render/sidecar_image.h"
#include "operator/render/user_containers.h"
#include "operator/render/worker_config.h"

namespace gradkeel::render {
namespace {

constexpr const char* kSidecarProgram = "/opt/gradkeel/bin/gradkeel-sidecar";
constexpr const char* kVerbsProviders = "/opt/gradkeel/lib/libibverbs";
constexpr const char* kSharedMemoryPath = "/dev/shm";
constexpr const char* kMembersFile = "list.json";
constexpr int kImageUser = 65532;

std::string tools_path() { return cat(api::kMountRoot, "/tools"); }
std::string socket_folder() { return cat(api::kMountRoot, "/run"); }
std::string socket_path() { return socket_folder() + "/sidecar.sock"; }
std::string members_folder() { return cat(api::kMountRoot, "/members"); }

Json mount(const char* volume, const std::string& path) { return {{"name", volume}, {"mountPath", path}}; }

const Json* find_mount(const Json& container, std::string_view path) {
  for (const Json& each : at(container, {"volumeMounts"})) {
    const std::string mounted = text_at(each, {"mountPath"});
    if (mounted == path || mounted == cat(path, '/')) return &each;
  }
  return nullptr;
}

Json port(const ResolvedJob& resolved, const char* name, int number) {
  Json declared = {{"name", name}, {"containerPort", number}};
  if (resolved.ports.on_host()) declared["hostPort"] = number;
  return declared;
}

std::string peer_addresses(const ResolvedJob& resolved) {
  const auto address = [&](std::string_view name, int worker) {
    return cat(resolved.names.host(resolved.attempt, name), ':', resolved.ports.peer(worker));
  };
  if (!resolved.ports.differ_by_worker()) return address("{}", 0);
  std::vector<std::string> each(resolved.layout.workers.size());
  for (int worker = 0; worker < std::ssize(each); ++worker) each[worker] = address(cat(worker), worker);
  return join(each, ",");
}

// The job's settings, and where this worker is on the cluster. `trainer` and `sidecar` are the containers
// that run its launcher and its sidecar.
WorkerConfig config_of_pod(const ResolvedJob& resolved, int worker, const Json& trainer,
                           const Json& sidecar) {
  WorkerConfig config = worker_config(resolved.job, resolved.layout.ranks);
  config.job_id = resolved.job.uid;
  config.attempt = resolved.attempt;
  config.worker = worker;
  config.master = {resolved.master_host(), resolved.ports.master()};
  config.peers = peer_addresses(resolved);
  config.pod = resolved.pod_name(worker);
  config.socket_path = socket_path();
  config.termination_log = text_at(trainer, {"terminationMessagePath"});
  if (config.termination_log.empty()) config.termination_log = "/dev/termination-log";
  config.metrics_port = resolved.ports.metrics(worker);
  if (resolved.job.restarts_in_place) {
    config.member = config.pod;
    config.members_file = cat(members_folder(), '/', kMembersFile);
    config.is_replaceable = true;
  }
  set_gpus(resolved, trainer, sidecar, config);
  return config;
}

// The arguments of a pod's two programs, escaped for the kubelet.
struct Arguments {
  std::vector<std::string> launcher;
  std::vector<std::string> sidecar;
};

Arguments as_document(const std::string& document, bool launcher_starts_sidecar) {
  Arguments arguments{{"--config", api::escape_dollars(document)},
                      {"serve", "--config", api::escape_dollars(document)}};
  if (launcher_starts_sidecar) arguments.launcher.emplace_back("--with-sidecar");
  return arguments;
}

Arguments as_flags(const WorkerConfig& config, bool launcher_starts_sidecar) {
  Arguments arguments{.sidecar = {"serve", "--node", "$(GRADKEEL_NODE)"}};
  for (const std::string& word : to_flags(config, WorkerProgram::kLauncher))
    arguments.launcher.push_back(api::escape_dollars(word));
  for (const std::string& word : to_flags(config, WorkerProgram::kSidecar))
    arguments.sidecar.push_back(api::escape_dollars(word));
  if (!launcher_starts_sidecar) return arguments;
  for (const std::string& word : arguments.sidecar) arguments.launcher.push_back("--sidecar-arg=" + word);
  return arguments;
}

// Nothing says which release an image is, so one that the job names may be too old to read the document.
Arguments arguments_for(const ResolvedJob& resolved, const WorkerConfig& config) {
  const bool launcher_starts_sidecar = sidecar_runs_in_trainer(resolved, config.worker);
  const std::string document = to_document(config);
  const bool may_be_older = resolved.sidecar_may_be_older || !at(resolved.job.sidecar(), {"image"}).is_null();
  return may_be_older || !fits_one_argument(document) ? as_flags(config, launcher_starts_sidecar)
                                                      : as_document(document, launcher_starts_sidecar);
}

Json command_line(const std::string& program, const std::vector<std::string>& arguments) {
  Json command = arguments;
  command.insert(command.begin(), program);
  return command;
}

// A container's ports need different names, so this one may have to be declared on another of the pod's.
bool has_metrics_port(const Json& container) {
  const Json& ports = at(container, {"ports"});
  return std::any_of(ports.begin(), ports.end(),
                     [](const Json& each) { return text_at(each, {"name"}) == "metrics"; });
}

// Adds the sidecar's ports, mounts and variables to the container that runs it. Of two variables with one
// name, the later wins.
void add_sidecar_needs(const ResolvedJob& resolved, int worker, Json& container) {
  if (!has_metrics_port(container))
    container["ports"].push_back(port(resolved, "metrics", resolved.ports.metrics(worker)));
  if (!resolved.ports.on_host())
    container["ports"].push_back(port(resolved, "gradkeel-peer", resolved.ports.peer(worker)));
  for (const Json& own : at(resolved.job.sidecar(), {"volumeMounts"})) {
    if (find_mount(container, text_at(own, {"mountPath"})) == nullptr)
      container["volumeMounts"].push_back(own);
  }
  // The whole folder, since a kubelet never updates a file that is mounted by subPath.
  if (resolved.job.restarts_in_place)
    container["volumeMounts"].push_back(mount(api::kMembersVolume, members_folder()));
  Json& env = container["env"];
  for (const Json& variable : at(resolved.job.sidecar(), {"env"})) env.push_back(variable);
  env.push_back({{"name", "GRADKEEL_NODE"}, {"valueFrom", {{"fieldRef", {{"fieldPath", "spec.nodeName"}}}}}});
  env.push_back({{"name", "GRADKEEL_SECRET"},
                 {"valueFrom", {{"secretKeyRef", {{"name", resolved.secret_name()}, {"key", kSecretKey}}}}}});
}

Json added_container(const ResolvedJob& resolved, const char* name, Json container) {
  container["name"] = name;
  container["terminationMessagePolicy"] = "FallbackToLogsOnError";
  if (const Json& image = at(resolved.job.sidecar(), {"image"}); !image.is_null()) container["image"] = image;
  // A pod that asks for root would pass that on, and these containers would be refused.
  if (at(resolved.job.pod_template(), {"spec", "securityContext", "runAsUser"}) == 0) {
    container["securityContext"].emplace("runAsUser", kImageUser);
  }
  return container;
}

Json install_container(const ResolvedJob& resolved, int worker, const Json& defaults) {
  Json container = added_container(resolved, api::kInstallContainer, defaults);
  container["command"] = {kSidecarProgram, "install", tools_path()};
  if (sidecar_runs_in_trainer(resolved, worker)) {
    container["command"].push_back("--with-sidecar");
    if (has_metrics_port(resolved.job.trainer()))
      container["ports"].push_back(port(resolved, "metrics", resolved.ports.metrics(worker)));
  }
  container["volumeMounts"].push_back(mount(api::kToolsVolume, tools_path()));
  // Every container counts towards the pod's quality of service, and a quota may demand limits of each.
  if (const Json& resources = at(resolved.job.sidecar(), {"resources"}); !resources.is_null())
    container["resources"] = resources;
  return container;
}

// All of it but its command.
Json sidecar_container(const ResolvedJob& resolved, int worker, const Json& defaults,
                       const Json& shared_memory) {
  const api::TrainingJob& job = resolved.job;
  Json container = added_container(resolved, api::kSidecarContainer, defaults);
  for (const char* field : {"resources", "securityContext", "volumeMounts"}) {
    if (const Json& own = at(job.sidecar(), {field}); !own.is_null()) container[field] = own;
  }
  container["restartPolicy"] = "Always";
  container["startupProbe"] = {{"exec", {{"command", {kSidecarProgram, "probe", socket_path()}}}},
                               {"periodSeconds", 1},
                               {"timeoutSeconds", 5},
                               {"failureThreshold", 120}};
  pass_nccl_settings(job, resolved.allocation_of(worker).has_value(), container);
  add_sidecar_needs(resolved, worker, container);
  if (find_mount(container, kSharedMemoryPath) == nullptr) container["volumeMounts"].push_back(shared_memory);
  container["volumeMounts"].push_back(mount(api::kSocketVolume, socket_folder()));
  return container;
}

void wrap_trainer(const ResolvedJob& resolved, int worker, const std::vector<std::string>& launcher_arguments,
                  Json& trainer) {
  if (sidecar_runs_in_trainer(resolved, worker)) add_sidecar_needs(resolved, worker, trainer);
  Json command = command_line(tools_path() + "/bin/gradkeel-launcher", launcher_arguments);
  command.push_back("--");
  command.insert(command.end(), trainer["command"].begin(), trainer["command"].end());
  trainer["command"] = std::move(command);

  // On the trainer, since a scheduler may overlook the host ports of init containers.
  if (resolved.ports.on_host()) {
    trainer["ports"].push_back(port(resolved, "gradkeel-peer", resolved.ports.peer(worker)));
    // In place any pod may come to be the first, so one on each node keeps the port free.
    if (resolved.job.restarts_in_place ? resolved.ports.is_first_on_node(worker) : worker == 0)
      trainer["ports"].push_back(port(resolved, "gradkeel-master", resolved.ports.master()));
  }

  Json tools = mount(api::kToolsVolume, tools_path());
  tools["readOnly"] = true;
  trainer["volumeMounts"].push_back(tools);
  if (sidecar_runs_in_trainer(resolved, worker)) {
    // libibverbs looks for its providers only where the sidecar's image has them.
    tools.update({{"mountPath", kVerbsProviders}, {"subPath", "lib/libibverbs"}});
    trainer["volumeMounts"].push_back(tools);
  }
  trainer["volumeMounts"].push_back(mount(api::kSocketVolume, socket_folder()));
  if (const Json& resources = *resolved.layout.workers[worker].resources; !resources.is_null()) {
    trainer["resources"].merge_patch(resources);
  }
}

// Its one file is empty until the pod has the annotation.
Json members_volume() {
  const Json file = {{"path", kMembersFile},
                     {"fieldRef", {{"fieldPath", cat("metadata.annotations['", kMembersAnnotation, "']")}}}};
  return {{"name", api::kMembersVolume}, {"downwardAPI", {{"items", Json::array({file})}}}};
}

Json render_spec(const ResolvedJob& resolved, int worker, const Json& sidecar_defaults) {
  Json spec = at(resolved.job.pod_template(), {"spec"});
  inform_user_containers(resolved, worker, spec);
  spec["restartPolicy"] = "Never";
  spec["hostname"] = resolved.pod_name(worker);
  spec["subdomain"] = resolved.names.base();
  if (resolved.job.host_network()) spec.emplace("dnsPolicy", "ClusterFirstWithHostNet");
  const WorkerGpus* named = resolved.named_gpus(worker);
  if (const std::string& node = named == nullptr ? resolved.layout.workers[worker].node : named->node;
      !node.empty())
    require_node(spec, node);
  avoid_nodes(resolved, worker, spec);

  Json& trainer = spec["containers"][0];
  Json& volumes = spec["volumes"];
  // MPS needs the /dev/shm of its daemon, which NVIDIA's plugins or hostIPC bring.
  const bool uses_mps = resolved.job.needs_mps && resolved.allocation_of(worker);
  if (!uses_mps && find_mount(trainer, kSharedMemoryPath) == nullptr) {
    volumes.push_back({{"name", api::kSharedMemoryVolume}, {"emptyDir", {{"medium", "Memory"}}}});
    trainer["volumeMounts"].push_back(mount(api::kSharedMemoryVolume, kSharedMemoryPath));
  }
  for (const char* name : {api::kToolsVolume, api::kSocketVolume})
    volumes.push_back({{"name", name}, {"emptyDir", Json::object()}});
  if (resolved.job.restarts_in_place) volumes.push_back(members_volume());

  const bool has_sidecar_container = !sidecar_runs_in_trainer(resolved, worker);
  Json sidecar = has_sidecar_container ? sidecar_container(resolved, worker, sidecar_defaults,
                                                           *find_mount(trainer, kSharedMemoryPath))
                                       : Json();
  const Arguments arguments = arguments_for(
      resolved, config_of_pod(resolved, worker, trainer, has_sidecar_container ? sidecar : trainer));
  wrap_trainer(resolved, worker, arguments.launcher, trainer);

  // After the user's, so that a mesh proxy is up first and a slow download keeps no sidecar waiting.
  spec["initContainers"].push_back(install_container(resolved, worker, sidecar_defaults));
  add_code(resolved.job, spec);
  if (has_sidecar_container) {
    sidecar["command"] = command_line(kSidecarProgram, arguments.sidecar);
    spec["initContainers"].push_back(std::move(sidecar));
  }
  return spec;
}

void annotate(const ResolvedJob& resolved, int worker, Json& annotations) {
  const std::string trainer = text_at(resolved.job.trainer(), {"name"});
  annotations[api::kTrainerAnnotation] = trainer;
  annotations.emplace("kubectl.kubernetes.io/default-container", trainer);
  const std::string metrics_port = cat(resolved.ports.metrics(worker));
  // A template that was copied from a running pod may have these.
  if (resolved.job.restarts_in_place) annotations.erase(kMembersAnnotation);
  annotations.erase(kMetricsPortAnnotation);
  annotations.erase(kExitCodeAnnotation);
  if (resolved.ports.on_host()) annotations[kMetricsPortAnnotation] = metrics_port;
  // There is room for one port, so a template that has its own keeps it.
  if (resolved.scrape_annotations && !annotations.contains("prometheus.io/scrape")) {
    annotations.update({{"prometheus.io/scrape", "true"},
                        {"prometheus.io/port", metrics_port},
                        {"prometheus.io/path", "/metrics"}});
  }
}

}  // namespace

Json pod(const ResolvedJob& resolved, int worker, const Json& sidecar_defaults) {
  Json pod = resolved.job.pod_template();
  pod["apiVersion"] = "v1";
  pod["kind"] = "Pod";
  pod["spec"] = render_spec(resolved, worker, sidecar_defaults);
  Json& metadata = pod["metadata"];
  metadata = child_metadata(resolved, resolved.pod_name(worker), metadata);
  metadata["labels"][kNodeRankLabel] = cat(resolved.pod_id(worker).number);
  metadata["labels"][kAttemptLabel] = cat(resolved.attempt);
  annotate(resolved, worker, metadata["annotations"]);
  if (resolved.job.restarts_in_place) note_sidecar_image(pod);
  label_for_kueue(resolved, worker, metadata);
  attach_gpus(resolved, worker, pod);
  follow_conventions(resolved, worker, pod);
  if (const auto found = resolved.exclusions.find(worker); found != resolved.exclusions.end())
    exclude_nodes(found->second, pod);
  return pod;
}

}  // namespace gradkeel::render
