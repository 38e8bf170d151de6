#include "cli/run.h"

#include <unistd.h>

#include <filesystem>
#include <iostream>

#include "cli/local_job.h"
#include "cli/rendezvous.h"
#include "common/flags/flags.h"
#include "common/log/log.h"
#include "common/nested_launcher.h"
#include "sidecar/launcher/process_tree.h"
#include "sidecar/launcher/supervisor.h"

namespace gradkeel::cli {
namespace {

constexpr const char* kExamples = R"(Examples:
  gradkeel run --cpu-ranks 4 -- python train.py       four ranks
  gradkeel run job.yaml                               every worker of a job, on this machine
  gradkeel run job.yaml --worker 1 --master host-0    one worker of a job that spans machines)";

struct Options {
  std::string file;
  std::vector<std::string> command;
  int cpu_ranks = 0;
  std::string launch;
  int worker = -1;
  std::string master;
};

LocalJob job_from_flags(const Options& options) {
  if (options.command.empty())
    throw InvalidInput("give a job file, or --cpu-ranks N -- COMMAND; see gradkeel run --help");
  if (options.cpu_ranks == 0) throw InvalidInput("--cpu-ranks: is missing; say how many ranks to run");
  if (options.worker >= 0)
    throw InvalidInput("--worker: needs a job file, which says what the other workers are");
  const bool per_pod = options.launch == "perPod";
  if (!per_pod && !options.launch.empty() && options.launch != "perRank") {
    throw InvalidInput(cat("--launch: must be perRank or perPod, not ", options.launch));
  }
  if (const auto problem = nested_launcher_problem(options.command); problem && !per_pod)
    throw InvalidInput(*problem);
  return {.name = "local",
          .ranks = RankMap({options.cpu_ranks}),
          .per_pod = per_pod,
          .command = {options.command, current_environment()},
          .sidecar_environment = current_environment()};
}

LocalJob job_from_file(const Options& options) {
  if (!options.command.empty() || options.cpu_ranks != 0 || !options.launch.empty()) {
    throw InvalidInput(cat('"', options.file,
                           "\" is taken for a job file, which has its own ranks, launch and command; "
                           "to run a command, put all of it after --"));
  }
  const bool piped = options.file == "-";
  LocalJob job = read_local_job(piped ? read_all(STDIN_FILENO, "standard input") : read_file(options.file),
                                piped ? "standard input" : options.file, current_environment());
  if (options.worker >= job.ranks.workers()) {
    throw InvalidInput(
        cat("--worker: the job has workers 0 to ", job.ranks.workers() - 1, ", not ", options.worker));
  }
  for (const std::string& warning : job.warnings) std::cerr << cat("gradkeel: warning: ", warning, '\n');
  return job;
}

// Only its user can enter it. A socket's path is short, so a long TMPDIR is passed over.
std::string make_socket_folder() {
  const std::string preferred = get_env("TMPDIR").value_or("");
  std::string path =
      (preferred.starts_with('/') && preferred.size() <= 64 ? preferred : "/tmp") + "/gradkeel-XXXXXX";
  if (::mkdtemp(path.data()) == nullptr) throw_errno(cat("cannot create ", path));
  return path;
}

std::string socket_path(const std::string& folder, int worker) { return cat(folder, '/', worker, ".sock"); }

Child sidecar_of(const LocalJob& job, const Wiring& wiring, int worker, const std::string& folder,
                 bool spans_machines) {
  std::vector<std::string> peers;
  peers.reserve(wiring.sidecars.size());
  for (const Address& address : wiring.sidecars) peers.push_back(address.to_string());
  Command command{{install_prefix() + "/bin/gradkeel-sidecar",
                   "serve",
                   "--job",
                   job.name,
                   "--job-id",
                   wiring.job_id,
                   "--node",
                   host_name(),
                   "--ranks",
                   job.ranks.to_string(),
                   "--worker",
                   cat(worker),
                   "--socket",
                   socket_path(folder, worker),
                   "--peers",
                   join(peers, ","),
                   "--peer-fd",
                   cat(wiring.listeners.at(worker).get()),
                   "--metrics-host",
                   spans_machines ? any_host() : kLoopback},
                  job.sidecar_environment};
  command.environment["GRADKEEL_SECRET"] = wiring.secret;
  command.environment.emplace("GRADKEEL_LOG_LEVEL", "warning");
  return {cat("sidecar ", worker), command};
}

int supervise(const LocalJob& job, const Wiring& wiring, const std::string& folder, bool spans_machines) {
  Supervisor supervisor({job.grace, job.per_pod, spans_machines ? "on " + host_name() : ""});
  for (const auto& [worker, listener] : wiring.listeners) {
    supervisor.start_sidecar(sidecar_of(job, wiring, worker, folder, spans_machines), listener.get());
  }
  std::vector<WorkerSetting> settings;
  for (const auto& [worker, listener] : wiring.listeners) {
    const std::string socket = socket_path(folder, worker);
    const int port = supervisor.join(socket).metrics_port;
    if (port != 0) supervisor.say(cat(job.ranks.describe(worker), " has metrics at ", metrics_url(port)));
    settings.push_back({.ranks = job.ranks,
                        .worker = worker,
                        .per_pod = job.per_pod,
                        .master = wiring.master,
                        .socket_path = socket,
                        .metrics_port = port,
                        .prefix = install_prefix(),
                        .shares_machine = wiring.listeners.size() > 1});
  }
  for (const WorkerSetting& setting : settings) {
    for (const Child& child : plan_children(setting, job.command)) supervisor.start_rank(child);
  }
  return supervisor.run().code;
}

}  // namespace

int run(const std::vector<std::string>& arguments) {
  Options options;
  Flags flags("gradkeel run", "Runs a command as several ranks, or a TrainingJob file, without Kubernetes.",
              kExamples);
  flags.text("JOB", options.file, "A TrainingJob file, or - for standard input");
  flags.number("--cpu-ranks", options.cpu_ranks, 1, kMaxRanksPerWorker,
               "Run the command after -- as so many ranks");
  flags.text("--launch", options.launch,
             "perRank (the default), or perPod to run the command once, as for torchrun");
  flags.number("--worker", options.worker, 0, kMaxWorldSize, "Run only this worker of the job");
  flags.text("--master", options.master,
             "HOST[:PORT] of worker 0; the port defaults to the job's masterPort");
  flags.command(options.command);
  if (!flags.parse(arguments)) return 0;
  log::configure_from_environment();
  const bool spans_machines = options.worker >= 0;
  if (spans_machines == options.master.empty())
    throw InvalidInput("--worker and --master go together; give both");

  const LocalJob job = options.file.empty() ? job_from_flags(options) : job_from_file(options);
  const Wiring wiring = spans_machines ? wire_across_machines(job, options.worker,
                                                              Address::parse(options.master, job.master_port))
                                       : wire_locally(job);
  const std::string folder = make_socket_folder();
  return run_guarded([&] { return supervise(job, wiring, folder, spans_machines); },
                     [&] {
                       std::error_code ignored;
                       std::filesystem::remove_all(folder, ignored);
                     });
}

}  // namespace gradkeel::cli
