// `gradkeel-sidecar serve`: sets up the GPUs, the metrics and the Server from a WorkerConfig, and waits for
// a signal. Also `probe`, the container's startup probe.
#include <malloc.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common/arithmetic/kernels.h"
#include "common/flags/flags.h"
#include "common/gpu/nvml.h"
#include "common/http/http.h"
#include "common/log/log.h"
#include "common/os/descriptor_limit.h"
#include "common/os/process.h"
#include "common/worker/config.h"
#include "sidecar/backend/cpu/cpu_backend.h"
#include "sidecar/commands.h"
#include "sidecar/gpu_reduction.h"
#include "sidecar/gpus.h"
#include "sidecar/nccl_setup.h"
#include "sidecar/server/restart_thread.h"
#include "sidecar/snapshot/service.h"
#include "sidecar/telemetry/progress_socket.h"

namespace gradkeel {
namespace {

// One HOST:PORT per worker, or a single one in which {} stands for the worker's number.
std::function<Address(int)> parse_peers(const std::string& text, int workers) {
  if (const size_t placeholder = text.find("{}"); placeholder != std::string::npos) {
    return [=](int worker) { return Address::parse(std::string(text).replace(placeholder, 2, cat(worker))); };
  }
  std::vector<Address> addresses;
  for (const std::string& part : split(text, ',')) addresses.push_back(Address::parse(part));
  if (std::cmp_not_equal(addresses.size(), workers)) {
    throw InvalidInput(cat("--peers has ", addresses.size(), " addresses for ", workers, " workers"));
  }
  return [=](int worker) { return addresses[worker]; };
}

std::chrono::seconds parse_late_seconds(const std::string& text) {
  const int64_t seconds = parse_integer(text).value_or(0);
  if (seconds < 1 || seconds > INT32_MAX)
    throw InvalidInput(cat("GRADKEEL_LATE_SECONDS must be a whole number of at least 1, not \"", text, '"'));
  return std::chrono::seconds(seconds);
}

// What the Server needs of the worker's settings and of the environment.
Server::Config server_config(const WorkerConfig& worker) {
  Server::Config config;
  config.socket_path = worker.socket_path;
  config.aggregates = worker.aggregates;
  config.placement = worker.placement;
  config.node = worker.node.empty() ? get_env("GRADKEEL_NODE").value_or("") : worker.node;
  if (config.node.empty()) throw InvalidInput("--node is required, unless GRADKEEL_NODE is set");
  config.timeouts.start = worker.start_timeout;
  if (worker.hang_timeout > 0s) config.timeouts.hang = worker.hang_timeout;
  if (worker.stall_timeout > 0s) config.timeouts.stall = worker.stall_timeout;
  if (const auto late = get_env("GRADKEEL_LATE_SECONDS")) config.timeouts.late = parse_late_seconds(*late);

  Membership& membership = config.membership;
  membership.job_id = worker.job_id;
  membership.attempt = worker.attempt;
  membership.ranks = worker.ranks;
  membership.worker = worker.worker;
  membership.links = worker.links;
  config.restarts_in_place = worker.restarts_in_place;
  if (worker.ranks.workers() > 1 || worker.restarts_in_place) {
    membership.address_of = parse_peers(worker.peers, worker.ranks.workers());
    membership.secret = get_env("GRADKEEL_SECRET").value_or("");
    if (membership.secret.empty()) throw InvalidInput("GRADKEEL_SECRET is not set");
  }
  return config;
}

RestartThread::Config restart_config(const WorkerConfig& worker) {
  if (worker.member.empty()) throw InvalidInput("--member is required to restart in place");
  return {.member = worker.member,
          .members_file = worker.members_file,
          .policy = {worker.backoff_limit, worker.fatal_exit_codes, first_restart_delay(),
                     worker.is_replaceable, worker.start_timeout},
          .longest_silence = worker.hang_timeout > 0s
                                 ? std::min(worker.hang_timeout + 5s, kLongestMemberSilence)
                                 : kLongestMemberSilence,
          .on_fatal_error = [](const std::string& what) {
            log::error(what);
            ::_exit(1);
          }};
}

snapshot::Config snapshot_config(const WorkerConfig& worker, const Server::Config& server, pid_t launcher) {
  return {.socket_path = worker.socket_path + snapshot::kSocketSuffix,
          .job_id = worker.job_id,
          .secret = server.membership.secret,
          .links = worker.links,
          .node = server.node,
          .worker = worker.worker,
          .workers = worker.ranks.workers(),
          .in_place = worker.restarts_in_place,
          .on_cluster = worker.is_on_cluster(),
          .own_container = worker.is_on_cluster() && launcher == 0};
}

// For the mode none, in which a job runs even on a GPU whose memory the driver does not tell.
void describe_gpus(const std::vector<gpu::Device>& gpus, Server::Config& config) {
  const gpu::Nvml nvml;
  for (int place = 0; const gpu::Device& device : gpus) {
    config.gpus.push_back(device.uuid);
    try {
      config.gpu_capacities[place] = nvml.memory(device).total;
    } catch (const Error& error) {
      log::warning(error.what());
    }
    ++place;
  }
}

void tune_process() {
  // Messages of a slot's size come and go all the time. Keep their pages rather than fault in new ones.
  ::mallopt(M_MMAP_THRESHOLD, 4 << 20);
  ::mallopt(M_TRIM_THRESHOLD, 8 << 20);
  raise_descriptor_limit();  // all-to-all connects every pair of workers
  // The limit on a file's size is meant for disks, but holds for shared memory too.
  if (rlimit size{}; ::getrlimit(RLIMIT_FSIZE, &size) == 0) {
    size.rlim_cur = size.rlim_max;
    ::setrlimit(RLIMIT_FSIZE, &size);
  }
}

// The launcher that started this process, or 0 if something else did.
pid_t parent_launcher() { return get_env("GRADKEEL_LAUNCHER_PID") == cat(::getppid()) ? ::getppid() : 0; }

// Slurm and systemd signal every process of a job, and the ranks still need the sidecar for their checkpoint.
// So a sidecar that a launcher started stops only on that launcher's signal, or once the launcher is gone.
void await_stop(const sigset_t& signals, pid_t launcher) {
  for (siginfo_t info{};;) {
    if (::sigwaitinfo(&signals, &info) < 0 || info.si_signo == SIGUSR1 || info.si_signo == SIGUSR2) continue;
    if (launcher == 0 || info.si_pid == launcher || ::getppid() != launcher) return;
  }
}

}  // namespace

int serve(const std::vector<std::string>& arguments) {
  Flags flags("gradkeel-sidecar serve", "Serves one worker's ranks. The job's secret is in GRADKEEL_SECRET.");
  WorkerConfigFlags config_flags(flags, WorkerProgram::kSidecar);
  if (!flags.parse(arguments)) return 0;
  const WorkerConfig worker = config_flags.read();
  log::configure_from_environment();

  prepare_for_nccl();
  Server::Config config = server_config(worker);
  const Membership& membership = config.membership;
  const int first_rank = worker.ranks.first_rank(worker.worker);
  const std::vector<gpu::Device> gpus = select_gpus(worker);
  Fd listener(worker.peer_fd);
  if (membership.address_of && !listener)
    listener = listen_tcp({any_host(), membership.address_of(worker.worker).port});

  std::optional<nccl::Log> nccl_log;
  if (config.aggregates && !gpus.empty()) {
    set_nccl_environment();
    nccl_log.emplace();
  }

  tune_process();
  const sigset_t signals = block_signals({SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2});
  if (worker.needs_mps) require_mps();
  const pid_t launcher = parent_launcher();
  Metrics metrics(worker.job_name, config.node, {gpus, first_rank, launcher});
  log_gpus(gpus, first_rank);
  const auto scrape = [&] { return http::Response{200, metrics.scrape(), "text/plain; version=0.0.4"}; };
  const auto list = [&] { return http::Response{200, gpus_as_json(gpus, first_rank), "application/json"}; };
  const auto late = [&] {
    const std::string text = metrics.warning();
    return http::Response{text.empty() ? 200 : 503, text};
  };
  const ProgressSocket progress_socket(progress_socket_path(worker.socket_path), metrics.progress());
  const auto progress = [&] {
    const std::optional<Progress> latest = metrics.progress().latest();
    return latest ? http::Response{200, to_document(*latest), "application/json"}
                  : http::Response{404, "no rank of this pod has reported the job's progress\n"};
  };
  RestartStatusSlot restart_status;
  const auto restarts = [&] {
    const auto [status, has_coordinator] = restart_status.get();
    if (status) return http::Response{200, to_document(*status), "application/json"};
    return has_coordinator ? http::Response{kFollowingStatus, "this sidecar follows the job's coordinator\n"}
                           : http::Response{404, "this sidecar has no coordinator\n"};
  };
  const http::Server http_server(worker.metrics_host, worker.metrics_port,
                                 {{"/metrics", scrape},
                                  {"/gpus", list},
                                  {"/late", late},
                                  {kProgressPath, progress},
                                  {kRestartStatusPath, restarts}});
  config.metrics_port = http_server.port();
  const std::jthread nccl_reporter =
      nccl_log ? reduce_on_gpus(gpus, *nccl_log, metrics, config) : std::jthread();
  if (!config.aggregates && !gpus.empty()) describe_gpus(gpus, config);
  cpu::CpuBackend backend;
  // Before the server, so that its socket is there once the sidecar answers on the other.
  snapshot::Service snapshots(snapshot_config(worker, config, launcher), metrics.snapshots());
  Server server(config, worker.restarts_in_place ? Fd() : std::exchange(listener, {}), backend, metrics);
  std::optional<RestartThread> restart_thread;
  if (worker.restarts_in_place)
    restart_thread.emplace(restart_config(worker), config, std::move(listener), server, snapshots, metrics,
                           restart_status);
  log::info("serving ", membership.ranks.describe(membership.worker), " of job ", worker.job_name,
            ", world size ", membership.ranks.world_size(), ", with the cpu backend (",
            cpu::instruction_sets().front().name, "), aggregation ", worker.aggregates ? "sidecar" : "none",
            "; metrics on port ", http_server.port());
  await_stop(signals, launcher);
  log::info("stopping");
  return 0;
}

int probe(const std::string& socket_path) {
  // A sidecar that restarts in place serves its usual socket only during an attempt.
  const std::string lasting = restart_socket_path(socket_path);
  join_sidecar(::access(lasting.c_str(), F_OK) == 0 ? lasting : socket_path, {});
  return 0;
}

}  // namespace gradkeel
