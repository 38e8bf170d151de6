#include "cli/local/job_runner.h"

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <iostream>
#include <thread>

#include "cli/local/rendezvous.h"
#include "cli/top/run_info.h"
#include "common/job/restart_delay.h"
#include "common/os/descriptor_limit.h"
#include "common/text/text.h"
#include "trainer/launcher/exit_program.h"
#include "trainer/launcher/process_tree.h"
#include "trainer/launcher/restart_loop.h"

namespace gradkeel::cli {
namespace {

constexpr size_t kLongestTemporaryFolder = 64;  // a socket's whole path has at most 107 bytes

// Only its user can enter it. TMPDIR is passed over if it is too long, or not text that JSON can carry.
std::string make_socket_folder() {
  const std::string preferred = get_env("TMPDIR").value_or("");
  const bool usable = preferred.starts_with('/') && preferred.size() <= kLongestTemporaryFolder &&
                      printable(preferred) == preferred;
  std::string path = (usable ? preferred : "/tmp") + "/gradkeel-XXXXXX";
  if (::mkdtemp(path.data()) == nullptr) throw_errno(cat("cannot create ", path));
  return path;
}

// One start of the job's sidecars, with an id, ports and sockets of its own. It is one attempt, unless the
// job restarts in place: then only the loss of a sidecar ends it early.
struct LocalRound {
  int first_attempt = 0;
  int earlier_failures = 0;
  int failures_before_save = 0;  // of those, as in RestartCounts
  bool spans_machines = false;
  Endpoints endpoints;
  std::string socket_folder;
  std::string run_id;  // the first round's job id
};

struct LocalWorker {
  WorkerConfig config;
  WorkerRuntime runtime;
};

std::string member_name(int worker) { return cat("worker ", worker); }

// The workers on this machine: the job's settings, and where each runs.
std::vector<LocalWorker> local_workers(const LocalJob& job, const ClaimedGpus& claimed,
                                       const LocalRound& round) {
  const Endpoints& endpoints = round.endpoints;
  std::vector<std::string> peers;
  peers.reserve(endpoints.sidecars.size());
  for (const Address& address : endpoints.sidecars) peers.push_back(address.to_string());
  WorkerConfig config = job.config;
  config.job_id = endpoints.job_id;
  config.attempt = round.first_attempt;
  config.master = endpoints.master;
  config.peers = join(peers, ",");
  config.node = host_name();
  config.metrics_host = round.spans_machines ? any_host() : kLoopback;

  std::vector<LocalWorker> workers;
  for (const auto& [worker, listener] : endpoints.listeners) {
    const WorkerRuntime runtime{.prefix = install_prefix(),
                                .shares_machine = endpoints.listeners.size() > 1,
                                .gpus = claimed.of(worker),
                                .run_id = round.run_id,
                                .max_restarts = job.backoff_limit,
                                .passes_local_rank = job.passes_local_rank};
    config.worker = worker;
    config.peer_fd = listener.get();
    config.socket_path = cat(round.socket_folder, '/', worker, ".sock");
    config.gpus = gpu::visible_devices(runtime.gpus);
    config.needs_mps = job.config.needs_mps && !runtime.gpus.empty();
    if (config.restarts_in_place) {
      config.member = member_name(worker);
      config.members_file = worker == 0 ? round.socket_folder + "/members" : "";
    }
    workers.push_back({config, runtime});
  }
  return workers;
}

// For `gradkeel top` and `stacks`. The user knows the run by the id of the process that they started, this
// one's parent.
Fd announce(const LocalJob& job, const std::string& name, const std::vector<LocalWorker>& workers) {
  top::RunInfo run{::getppid(), job.config.job_name, {}, name, workers.front().config.socket_path};
  for (const auto& [config, runtime] : workers) run.metrics_ports[config.worker] = runtime.metrics_port;
  return top::publish_run(run);
}

// What the operator does on a cluster. Here the list never changes.
void write_member_list(const WorkerConfig& first, const LocalRound& round) {
  MemberList list{.version = 1,
                  .master_port = first.master.port,
                  .next_attempt = round.first_attempt,
                  .by_sidecars = {.failures_before_save = round.failures_before_save},
                  .by_operator = {round.earlier_failures}};
  for (int worker = 0; const Address& sidecar : round.endpoints.sidecars) {
    list.members.push_back({member_name(worker), sidecar.host, sidecar.port, first.ranks.ranks_of(worker)});
    ++worker;
  }
  if (!(std::ofstream(first.members_file) << to_document(list) << std::flush))
    throw_errno(cat("cannot write ", first.members_file));
}

// Only a sidecar may hold its listening socket. If another process did, the socket would outlive the sidecar,
// and a peer that dialled it would wait for a handshake in place of being refused.
void close_listeners(LocalRound& round) {
  for (auto& [worker, listener] : round.endpoints.listeners) listener = Fd();
}

void start_sidecars(Children& children, const LocalJob& job, const LocalRound& round,
                    const std::vector<LocalWorker>& workers) {
  Environment environment = job.sidecar_environment;
  environment["GRADKEEL_SECRET"] = round.endpoints.secret;
  environment.emplace("GRADKEEL_LOG_LEVEL", "warning");
  for (const auto& [config, runtime] : workers) {
    if (!config.members_file.empty()) write_member_list(config, round);
    if (!runtime.gpus.empty())
      children.output().report(
          cat(config.ranks.describe(config.worker), " has ", gpu::describe(runtime.gpus)));
    children.start_sidecar({cat("sidecar ", config.worker), sidecar_command(config, environment)},
                           config.peer_fd);
  }
}

RestartOutcome supervise_round(const LocalJob& job, const ClaimedGpus& claimed, LocalRound& round,
                               Deadline deadline, RunRecorder& recorder) {
  std::vector<LocalWorker> workers = local_workers(job, claimed, round);
  const std::string place = round.spans_machines ? "on " + host_name() : "";
  Children children(job.config.restarts_in_place && job.config.warm_standby);
  recorder.begin_round(children, round.first_attempt);
  start_sidecars(children, job, round, workers);
  close_listeners(round);
  // `join` connects to a worker's sidecar, and gives its metrics port.
  const auto join_all = [&](const auto& join) {
    for (LocalWorker& worker : workers) {
      worker.runtime.metrics_port = join(worker);
      if (worker.runtime.metrics_port == 0) continue;
      children.output().report(cat(worker.config.ranks.describe(worker.config.worker), " has metrics at ",
                                   metrics_url(worker.runtime.metrics_port)));
    }
    return announce(job, recorder.name(), workers);
  };

  RestartOutcome ended{.exit = {.attempt = round.first_attempt}};
  if (job.config.restarts_in_place) {
    RestartLoop loop(children, job.command, place, deadline);
    const Fd announcement =
        join_all([&](const LocalWorker& worker) { return loop.add_worker(worker.config, worker.runtime); });
    ended = loop.run();
  } else {
    Supervisor supervisor(children, job.config, place, deadline);
    if (round.endpoints.listeners.contains(0)) supervisor.detect_bypass();
    const Fd announcement = join_all(
        [&](const LocalWorker& worker) { return supervisor.join(worker.config.socket_path).metrics_port; });
    for (const auto& [config, runtime] : workers) {
      for (const Child& child : rank_processes(config, runtime, job.command)) supervisor.start_rank(child);
    }
    ended.outcome = supervisor.run();
  }
  std::vector<int> metrics_ports;
  metrics_ports.reserve(workers.size());
  for (const LocalWorker& worker : workers) metrics_ports.push_back(worker.runtime.metrics_port);
  recorder.end_ranks(ended.outcome, metrics_ports);
  // The sidecars' memory ends with the round, even if the job then restarts.
  std::vector<ExitProgram> programs;
  for (const auto& [config, runtime] : workers) {
    if (std::optional<ExitProgram> program = find_exit_program(config, runtime, job.command, false))
      programs.push_back(*std::move(program));
  }
  ended.exit.has_exit_program = !programs.empty();
  run_exit_programs(children, programs, job.config.grace);
  children.finish(ended.outcome.code == 0 ? "" : ended.outcome.summary);
  recorder.end_round();
  return ended;
}

// Every machine of a job decides alike, since each has the same cause. A process that will not die, or a bad
// GPU, would still be there for the next attempt.
bool should_restart(const LocalJob& job, int earlier_failures, const RestartOutcome& ended) {
  const Outcome& outcome = ended.outcome;
  if (outcome.code == 0 || !outcome.cause || ended.exit.end || earlier_failures >= job.backoff_limit)
    return false;
  const Cause& cause = *outcome.cause;
  if (cause.kind == Cause::Kind::kRankFailed)
    return std::ranges::count(job.fatal_exit_codes, cause.code) == 0;
  return cause.kind != Cause::Kind::kInterrupted && cause.kind != Cause::Kind::kInvalid &&
         cause.kind != Cause::Kind::kCleanupFailed && cause.kind != Cause::Kind::kGpuUnhealthy;
}

// Runs `supervise` in a child process, and brings back how it ended.
RestartOutcome run_round(const std::function<RestartOutcome()>& supervise,
                         const std::function<void()>& after_fork, const std::function<void()>& clean_up) {
  Pipe pipe;
  const ChildResult ended = run_in_child(
      [&] {
        const auto [outcome, exit] = supervise();
        if (outcome.cause) write_all(pipe.write_end.get(), termination_message(*outcome.cause, exit));
        return outcome.code;
      },
      after_fork, clean_up);
  pipe.write_end = Fd();
  const std::string written = read_all(pipe.read_end.get(), "the attempt's outcome");
  // A signal that came while a failed attempt was stopping still asks for the end.
  if (written.empty() || ended.was_told_to_stop) return {{ended.code}};
  return {{ended.code, Cause::parse(written)}, read_pod_exit(written).value_or(PodExit())};
}

}  // namespace

int run_job(const LocalJob& job, const ClaimedGpus& claimed, const WorkerSelection& selection,
            RunRecorder& recorder) {
  raise_descriptor_limit(job.config.ranks.world_size());
  const bool spans_machines = selection.worker >= 0;
  const Deadline deadline = deadline_after(job.active_deadline);
  const std::chrono::seconds first_delay = first_restart_delay();
  bool had_exit_program = false;
  std::string run_id;
  for (int number = 0, attempt = 0, failures = 0, failures_before_save = 0;; ++number) {
    LocalRound round{attempt,
                     failures,
                     failures_before_save,
                     spans_machines,
                     spans_machines ? exchange_endpoints(job, selection.worker,
                                                         Address::parse(selection.master, job.master_port),
                                                         number, had_exit_program)
                                    : local_endpoints(job),
                     make_socket_folder()};
    if (number == 0) run_id = round.endpoints.job_id;
    round.run_id = run_id;
    const Clock::time_point began = Clock::now();
    const RestartOutcome ended =
        run_round([&] { return supervise_round(job, claimed, round, deadline, recorder); },
                  [&] { close_listeners(round); },
                  [&] {
                    std::error_code ignored;
                    std::filesystem::remove_all(round.socket_folder, ignored);
                  });
    failures += ended.exit.counts.failures;
    failures_before_save = std::max(failures_before_save, ended.exit.counts.failures_before_save);
    had_exit_program = ended.exit.has_exit_program;
    if (!should_restart(job, failures, ended)) return ended.outcome.code;
    const Deadline restart_at =
        std::min(began + restart_delay(failures++ - failures_before_save, first_delay), deadline);
    attempt = std::max(attempt, ended.exit.attempt) + 1;
    std::cerr << cat("gradkeel: ",
                     restart_line(failures, job.backoff_limit, "backoffLimit",
                                  std::chrono::ceil<Milliseconds>(restart_at - Clock::now())),
                     '\n');
    std::this_thread::sleep_until(restart_at);
  }
}

}  // namespace gradkeel::cli
