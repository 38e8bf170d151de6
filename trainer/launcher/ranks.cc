#include "trainer/launcher/ranks.h"

#include "common/ipc/messages.h"
#include "common/ipc/nccl_call_log.h"
#include "common/job/cause.h"
#include "common/text/text.h"
#include "common/worker/placeholders.h"

namespace gradkeel {

namespace {

std::string location_of(const WorkerRuntime& runtime, std::optional<int> local_rank) {
  std::vector<std::string> parts;
  if (!runtime.node.empty()) parts.push_back("node " + runtime.node);
  if (local_rank && !runtime.gpus.empty()) parts.push_back(runtime.gpus.at(*local_rank).uuid);
  return parts.empty() ? "" : cat(" (", join(parts, ", "), ')');
}

// NCCL loads one profiler plugin, so gradkeel's passes the events on to any that was named before.
void load_nccl_plugin(Environment& environment, const std::string& prefix) {
  const std::string kernel_events =
      environment.contains(kKernelEventsVariable) ? environment[kKernelEventsVariable] : "";
  if (!kernel_events.empty() && kernel_events != "on" && kernel_events != "off")
    throw InvalidInput(
        cat(kKernelEventsVariable, " must be on or off, not \"", printable(kernel_events), '"'));
  if (kernel_events != "off") environment.emplace(kAllGatherVVariable, "0");
  const std::string plugin = prefix + "/lib/libnccl-profiler-gradkeel.so";
  const std::string named = std::exchange(environment[kProfilerVariable], plugin);
  if (!named.empty() && named != plugin) environment[kNextProfilerVariable] = named;
}

}  // namespace

std::string metrics_url(int port) { return cat("http://", kLoopback, ':', port, "/metrics"); }

Environment worker_environment(const WorkerConfig& config, const WorkerRuntime& runtime,
                               Environment environment) {
  environment.erase("GRADKEEL_SECRET");
  environment[kSocketVariable] = config.socket_path;
  std::string& python_path = environment["PYTHONPATH"];
  python_path = cat(runtime.prefix, "/python", python_path.empty() ? "" : ":", python_path);
  if (config.intercepts) python_path = cat(runtime.prefix, "/python/gradkeel/_startup:", python_path);
  environment.emplace("PYTHONUNBUFFERED", "1");
  return environment;
}

std::vector<Child> rank_processes(const WorkerConfig& config, const WorkerRuntime& runtime, Command command) {
  const int local_ranks = config.ranks.ranks_of(config.worker);
  Environment& environment = command.environment;
  environment = worker_environment(config, runtime, environment);
  environment["GRADKEEL_ATTEMPT"] = cat(config.attempt);
  environment["GRADKEEL_METRICS_URL"] = metrics_url(runtime.metrics_port);
  environment["CUDA_VISIBLE_DEVICES"] = gpu::visible_devices(runtime.gpus);
  if (local_ranks > 1 || runtime.shares_machine) environment.emplace("OMP_NUM_THREADS", "1");

  if (config.watches && !runtime.gpus.empty()) load_nccl_plugin(environment, runtime.prefix);

  Environment of_pod{{"WORLD_SIZE", cat(config.ranks.world_size())},
                     {"LOCAL_WORLD_SIZE", cat(local_ranks)},
                     {"GROUP_RANK", cat(config.worker)},
                     {"MASTER_ADDR", config.master.host},
                     {"MASTER_PORT", cat(config.master.port)}};
  if (config.per_pod) {
    environment["PET_NNODES"] = cat(config.ranks.workers());
    environment["PET_NPROC_PER_NODE"] = cat(local_ranks);
    environment["PET_NODE_RANK"] = cat(config.worker);
    environment["PET_MASTER_ADDR"] = config.master.host;
    environment["PET_MASTER_PORT"] = cat(config.master.port);
    // The command can refer to the pod's variables, though it is left to set them for its ranks.
    of_pod.insert(environment.begin(), environment.end());
    return {{cat("worker ", config.worker), fill_placeholders(command, of_pod), config.worker == 0,
             config.worker, config.ranks.first_rank(config.worker), local_ranks,
             location_of(runtime, std::nullopt), !runtime.gpus.empty()}};
  }

  for (const auto& [name, value] : of_pod) environment[name] = value;
  std::vector<Child> children;
  for (int local = 0; local < local_ranks; ++local) {
    const int rank = config.ranks.first_rank(config.worker) + local;
    environment["RANK"] = cat(rank);
    environment["LOCAL_RANK"] = cat(local);
    if (config.own_gpu_only && !runtime.gpus.empty()) {
      // Scripts take LOCAL_RANK for their device's number.
      environment["CUDA_VISIBLE_DEVICES"] = runtime.gpus.at(local).uuid;
      environment["LOCAL_RANK"] = "0";
    }
    children.push_back({cat("rank ", rank), fill_placeholders(command, environment), rank == 0, config.worker,
                        rank, 1, location_of(runtime, local), !runtime.gpus.empty()});
  }
  return children;
}

Command sidecar_command(std::vector<std::string> arguments, Environment environment) {
  arguments.insert(arguments.begin(), install_prefix() + "/bin/gradkeel-sidecar");
  return fill_placeholders({std::move(arguments), std::move(environment)}, {});
}

Command sidecar_command(const WorkerConfig& config, Environment environment) {
  std::vector<std::string> arguments = to_arguments(config, WorkerProgram::kSidecar);
  arguments.insert(arguments.begin(), "serve");
  return sidecar_command(std::move(arguments), std::move(environment));
}

}  // namespace gradkeel
