#include "trainer/launcher/ranks.h"

#include "common/ipc/messages.h"
#include "common/ipc/nccl_call_log.h"
#include "common/job/cause.h"
#include "common/job/local_rank.h"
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

// The ranks' Python acts on this variable, and would take a misspelt value for off.
void check_gradient_setting(const Environment& environment) {
  const auto found = environment.find("GRADKEEL_CHECK_GRADIENTS");
  if (found == environment.end() || found->second.empty() || found->second == "on" || found->second == "off")
    return;
  throw InvalidInput(cat(found->first, " must be on or off, not \"", printable(found->second), '"'));
}

// What torchrun tells a rank besides its place. The user's own value wins where gradkeel does not depend on
// it.
void add_torchrun_variables(const WorkerConfig& config, const WorkerRuntime& runtime,
                            Environment& environment) {
  environment["GROUP_WORLD_SIZE"] = cat(config.ranks.workers());
  environment["ROLE_WORLD_SIZE"] = cat(config.ranks.world_size());
  environment["TORCHELASTIC_RESTART_COUNT"] = cat(config.attempt);
  // With True, rank 0 would look for the launcher's store, and not start its own.
  environment["TORCHELASTIC_USE_AGENT_STORE"] = "False";
  environment.emplace("ROLE_NAME", "default");
  environment.emplace("TORCHELASTIC_RUN_ID", runtime.run_id.empty() ? "none" : runtime.run_id);
  environment.emplace("TORCHELASTIC_MAX_RESTARTS", cat(runtime.max_restarts));
  environment.emplace("TORCHELASTIC_SIGNALS_TO_HANDLE", "SIGTERM,SIGINT,SIGHUP,SIGQUIT");
  environment.emplace("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1");
}

// For a command that starts the pod's ranks. torchrun reads PET_*, and a script with mp.spawn the others.
void add_per_pod_variables(const WorkerConfig& config, Environment& environment) {
  environment["PET_NNODES"] = cat(config.ranks.workers());
  environment["PET_NPROC_PER_NODE"] = cat(config.ranks.ranks_of(config.worker));
  environment["PET_NODE_RANK"] = cat(config.worker);
  environment["PET_MASTER_ADDR"] = config.master.host;
  environment["PET_MASTER_PORT"] = cat(config.master.port);
  environment["GRADKEEL_FIRST_RANK"] = cat(config.ranks.first_rank(config.worker));
  environment["GRADKEEL_WORLD_SIZE"] = cat(config.ranks.world_size());
  environment.emplace("MASTER_ADDR", config.master.host);
  environment.emplace("MASTER_PORT", cat(config.master.port));
}

}  // namespace

std::string metrics_url(int port) { return cat("http://", kLoopback, ':', port, "/metrics"); }

Environment worker_environment(const WorkerConfig& config, const WorkerRuntime& runtime,
                               Environment environment) {
  environment.erase("GRADKEEL_SECRET");
  environment[kSocketVariable] = config.socket_path;
  std::string& python_path = environment["PYTHONPATH"];
  python_path = cat(runtime.prefix, "/python", python_path.empty() ? "" : ":", python_path);
  environment.emplace("PYTHONUNBUFFERED", "1");
  return environment;
}

std::vector<Child> rank_processes(const WorkerConfig& config, const WorkerRuntime& runtime, Command command) {
  const int local_ranks = config.ranks.ranks_of(config.worker);
  Environment& environment = command.environment;
  environment = worker_environment(config, runtime, environment);
  environment["PYTHONPATH"].insert(0, runtime.prefix + "/python/gradkeel/_startup:");
  check_gradient_setting(environment);
  environment.erase("GRADKEEL_INTERCEPT");
  if (config.intercepts) environment["GRADKEEL_INTERCEPT"] = "1";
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
    add_per_pod_variables(config, environment);
    // The command can refer to the pod's variables, though it is left to set them for its ranks.
    of_pod.insert(environment.begin(), environment.end());
    return {{cat("worker ", config.worker), fill_placeholders(command, of_pod), config.worker == 0,
             config.worker, config.ranks.first_rank(config.worker), local_ranks,
             location_of(runtime, std::nullopt), !runtime.gpus.empty()}};
  }

  for (const auto& [name, value] : of_pod) environment[name] = value;
  add_torchrun_variables(config, runtime, environment);
  const bool has_own_error_file = environment.contains("TORCHELASTIC_ERROR_FILE");
  std::vector<Child> children;
  for (int local = 0; local < local_ranks; ++local) {
    const int rank = config.ranks.first_rank(config.worker) + local;
    environment["RANK"] = environment["ROLE_RANK"] = cat(rank);
    if (!has_own_error_file)
      environment["TORCHELASTIC_ERROR_FILE"] = cat(config.socket_path, ".error-", local, ".json");
    environment["LOCAL_RANK"] = cat(local);
    if (config.own_gpu_only && !runtime.gpus.empty()) {
      // Scripts take LOCAL_RANK for their device's number.
      environment["CUDA_VISIBLE_DEVICES"] = runtime.gpus.at(local).uuid;
      environment["LOCAL_RANK"] = "0";
    }
    Command own = fill_placeholders(command, environment);
    if (runtime.passes_local_rank) own.argv = with_local_rank(own.argv, environment["LOCAL_RANK"]);
    children.push_back({cat("rank ", rank), std::move(own), rank == 0, config.worker, rank, 1,
                        location_of(runtime, local), !runtime.gpus.empty()});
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
