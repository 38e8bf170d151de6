// gradkeel-launcher: the first process of the trainer's container. It runs one pod's ranks.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/flags/flags.h"
#include "common/gpu/assigned.h"
#include "common/text/text.h"
#include "common/worker/run_variables.h"
#include "trainer/launcher/exit_program.h"
#include "trainer/launcher/final_progress.h"
#include "trainer/launcher/job_stacks.h"
#include "trainer/launcher/restart_loop.h"

namespace gradkeel {
namespace {

void write_termination_log(const std::string& path, const std::string& message) {
  const Fd log(::open(path.c_str(), O_WRONLY | O_TRUNC | O_CLOEXEC));
  if (log) write_all(log.get(), message);
}

bool is_empty_file(const std::string& path) {
  struct stat file{};
  return ::stat(path.c_str(), &file) == 0 && file.st_size == 0;
}

std::vector<gpu::Device> gpus_of(const WorkerConfig& config) {
  if (config.own_gpu_only && config.per_pod)
    throw InvalidInput(
        "--gpu-visibility own needs --launch perRank: one command must see all its ranks' GPUs");
  std::vector<gpu::Device> gpus = gpu::assigned_devices(
      {config.gpus, config.launcher_sees_only_its_gpus ? "exact" : "wider", config.gpu_indices},
      config.ranks.ranks_of(config.worker));
  // CUDA lists a GPU once, so LOCAL_RANK would not be a device's number.
  if (!config.own_gpu_only && split(gpu::visible_devices(gpus), ',').size() != gpus.size())
    throw InvalidInput("ranks that share a GPU need --gpu-visibility own");
  return gpus;
}

int run_once(Children& children, const WorkerConfig& config, WorkerRuntime runtime, const Command& command,
             const std::string& place) {
  Supervisor supervisor(children, config, place);
  if (config.worker == 0) supervisor.detect_bypass();
  const Welcome welcome = supervisor.join(config.socket_path);
  runtime.metrics_port = welcome.metrics_port;
  runtime.node = welcome.node.data();
  if (config.worker != 0) supervisor.await_dns(config.master.host);
  for (const Child& child : rank_processes(config, runtime, command)) supervisor.start_rank(child);
  const Outcome outcome = supervisor.run();
  if (outcome.cause) {
    write_termination_log(config.termination_log, outcome.cause->to_string());
  } else if (is_empty_file(config.termination_log)) {  // a message that the script has left there stays
    write_termination_log(config.termination_log, ask_for_final_progress(config));
  }
  if (const std::optional<ExitProgram> program = find_exit_program(config, runtime, command, false))
    run_exit_programs(children, {*program}, config.grace);
  children.finish(outcome.code == 0 ? "" : outcome.summary);
  if (!outcome.cause) return outcome.code;
  // Ranks that save their work and exit cleanly when a pod is evicted have not finished the job.
  return outcome.code != 0 ? outcome.code : outcome.cause->code;
}

// It exits with 0 only if the whole job has succeeded.
int run_in_place(Children& children, const WorkerConfig& config, const WorkerRuntime& runtime,
                 const Command& command, const std::string& place) {
  children.on_interruption([path = config.socket_path] { refuse_hand_overs(path); });
  RestartLoop loop(children, command, place);
  loop.add_worker(config, runtime);
  auto [outcome, exit] = loop.run();
  refuse_hand_overs(config.socket_path);
  const Cause cause = outcome.cause.value_or(Cause());
  const std::optional<ExitProgram> program = find_exit_program(config, runtime, command, !exit.end);
  exit.has_exit_program = program.has_value();
  // The message comes first, since the kubelet kills the container at the end of its grace period.
  const std::string progress = exit.end == JobEnd::kSucceeded ? ask_for_final_progress(config) : "";
  write_termination_log(config.termination_log, termination_message(cause, exit, progress));
  if (program) run_exit_programs(children, {*program}, config.grace);
  children.finish(outcome.code == 0 ? "" : outcome.summary);
  if (exit.end == JobEnd::kSucceeded) return 0;
  // A thread may be stuck in NVML, whose exit handlers would wait for it.
  if (cause.kind == Cause::Kind::kGpuUnhealthy) ::_exit(1);
  return outcome.code != 0 ? outcome.code : std::max(cause.code, 1);
}

int launch(const std::vector<std::string>& arguments) {
  // What `gradkeel stacks` runs in a pod.
  if (arguments.size() == 2 && arguments[0] == "--stacks")
    return write_all(STDOUT_FILENO, read_job_stacks(arguments[1])) ? 0 : 1;
  Command command{.environment = current_environment()};
  bool with_sidecar = false;
  std::vector<std::string> sidecar_arguments;
  Flags flags("gradkeel-launcher", "Runs one pod's ranks. The operator wraps the trainer's command in it.");
  WorkerConfigFlags config_flags(flags, WorkerProgram::kLauncher);
  flags.toggle("--with-sidecar", with_sidecar, "Start the sidecar too, with the same settings");
  flags.repeated("--sidecar-arg", sidecar_arguments, "Or start it with this as its next argument");
  flags.command(command.argv);
  if (!flags.parse(arguments)) return 0;
  const WorkerConfig config = config_flags.read();
  if (command.argv.empty()) throw InvalidInput("give the command after --");
  if (with_sidecar && !sidecar_arguments.empty())
    throw InvalidInput("--with-sidecar and --sidecar-arg: give just one of them");

  const std::string place = "in pod " + config.pod;
  WorkerRuntime runtime{
      .prefix = install_prefix(),
      .run_id = get_env(kRunIdVariable).value_or(config.job_id),
      .max_restarts =
          parse_integer(get_env(kMaxRestartsVariable).value_or("")).value_or(config.backoff_limit)};
  for (const char* name : {kRunIdVariable, kMaxRestartsVariable}) command.environment.erase(name);
  try {
    runtime.gpus = gpus_of(config);
  } catch (const Error& error) {
    write_termination_log(
        config.termination_log,
        Cause::now(Cause::Kind::kError, cat(error.what(), " (", place, ')'), -1, config.worker).to_string());
    throw;
  }

  Children children(config.restarts_in_place && config.warm_standby);
  if (with_sidecar) children.start_sidecar({"sidecar", sidecar_command(config, command.environment)}, -1);
  if (!sidecar_arguments.empty())
    children.start_sidecar({"sidecar", sidecar_command(sidecar_arguments, command.environment)}, -1);
  return config.restarts_in_place ? run_in_place(children, config, runtime, command, place)
                                  : run_once(children, config, runtime, command, place);
}

}  // namespace
}  // namespace gradkeel

int main(int argc, char** argv) {
  return gradkeel::run_main("gradkeel-launcher", [&] { return gradkeel::launch({argv + 1, argv + argc}); });
}
