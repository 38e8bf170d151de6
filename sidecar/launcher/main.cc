#include <fcntl.h>

#include "common/flags/flags.h"
#include "common/text.h"
#include "sidecar/launcher/supervisor.h"

namespace gradkeel {
namespace {

int launch(const std::vector<std::string>& arguments) {
  WorkerSetting setting{.prefix = install_prefix()};
  Command command{.environment = current_environment()};
  std::string ranks;
  std::string master;
  std::string pod;
  std::string mode = "perRank";
  std::string termination_log;
  int grace = 30;
  Flags flags("gradkeel-launcher", "Runs one pod's ranks. The operator wraps the trainer's command in it.");
  flags.required_text("--ranks", ranks, "Ranks per worker, such as 1,8x100");
  flags.number("--worker", setting.worker, 0, kMaxWorldSize, "This worker's number");
  flags.number("--attempt", setting.attempt, 0, INT32_MAX, "The attempt's number");
  flags.required_text("--master", master, "HOST:PORT of the rendezvous");
  flags.required_text("--socket", setting.socket_path, "The sidecar's socket");
  flags.required_text("--pod", pod, "This pod's name, for messages");
  flags.text("--launch", mode, "perRank or perPod");
  flags.number("--grace", grace, 0, INT32_MAX, "Seconds between asking ranks to stop and killing them");
  flags.text("--termination-log", termination_log, "A file for the cause of a failure");
  flags.command(command.argv);
  if (!flags.parse(arguments)) return 0;
  setting.ranks = RankMap::parse(ranks);
  setting.master = Address::parse(master);
  setting.per_pod = mode == "perPod";
  if (!setting.per_pod && mode != "perRank") throw InvalidInput("--launch must be perRank or perPod");
  if (setting.worker >= setting.ranks.workers()) throw InvalidInput("--worker is not one of --ranks");
  if (command.argv.empty()) throw InvalidInput("give the command after --");

  Supervisor supervisor({std::chrono::seconds(grace), setting.per_pod, cat("in pod ", pod)});
  setting.metrics_port = supervisor.join(setting.socket_path).metrics_port;
  for (const Child& child : plan_children(setting, command)) supervisor.start_rank(child);
  Outcome outcome = supervisor.run();
  // Ranks that save their work and exit cleanly when a pod is evicted have not finished the job.
  if (const int signal = supervisor.interruption(); signal != 0 && outcome.code == 0) {
    outcome = {128 + signal, cat("pod ", pod, " was stopped by signal ", signal)};
  }
  if (outcome.code != 0) {
    const Fd log(::open(termination_log.c_str(), O_WRONLY | O_TRUNC | O_CLOEXEC));
    if (log) write_all(log.get(), outcome.cause);
  }
  return outcome.code;
}

}  // namespace
}  // namespace gradkeel

int main(int argc, char** argv) {
  return gradkeel::run_main("gradkeel-launcher", [&] { return gradkeel::launch({argv + 1, argv + argc}); });
}
