#include "trainer/launcher/restart_loop.h"

#include "common/job/restart_delay.h"
#include "common/text/text.h"

namespace gradkeel {
namespace {

constexpr auto kPauseBeforeWaitReport = 5s;
// A killed process may take a while to give back much pinned memory.
constexpr auto kShortestKillTimeout = 10s;
constexpr auto kLongestChecks = 60s;  // of an exit and of the GPUs
constexpr auto kHealthCheckLifetime = 1s;

}  // namespace

RestartLoop::RestartLoop(Children& children, Command command, std::string place, Deadline deadline)
    : children_(children), command_(std::move(command)), place_(std::move(place)), job_deadline_(deadline) {}

int RestartLoop::add_worker(WorkerConfig config, WorkerRuntime runtime) try {
  const std::string path = restart_socket_path(config.socket_path);
  Worker& worker = workers_.emplace_back(std::move(config), std::move(runtime));
  if (is_leaving_) return 0;
  std::optional<SidecarConnection> connection = await_sidecar(path, [this](Deadline until) {
    poll_once(until);
    return !is_leaving_;
  });
  if (!connection) return 0;
  worker.channel = std::move(connection->channel);
  worker.pings = {connection->welcome.pings_allowed};
  if (worker.config.is_on_cluster()) worker.runtime.node = connection->welcome.node.data();
  return worker.runtime.metrics_port = connection->welcome.metrics_port;
} catch (const Error& error) {
  leave(Cause::Kind::kSidecarDied, error.what());
  return 0;
}

RestartOutcome RestartLoop::run() {
  check_fitness();
  while (await_start()) run_attempt();
  if (is_leaving_ && !exit_order_) {
    send_result();
    return {outcome_, exit_};
  }
  const ExitOrder& order = exit_order_.value();
  exit_.end = order.end;
  exit_.counts = order.counts;
  if (order.end == JobEnd::kSucceeded || !order.cause) return {{.cause = order.cause}, exit_};
  return {{outcome_.code != 0 ? outcome_.code : 1, order.cause, summary_of(*order.cause)}, exit_};
}

// The job's first cause may not be the one that was seen here, where the ranks may even have succeeded.
std::string RestartLoop::summary_of(const Cause& first) const {
  const bool is_own =
      outcome_.cause && outcome_.cause->time_ms == first.time_ms && outcome_.cause->worker == first.worker;
  return is_own ? outcome_.summary : first.text;
}

// False if there is to be no further attempt.
bool RestartLoop::await_start() {
  if (is_leaving_) return false;
  send_result();
  const bool has_succeeded = exit_.attempt >= 0 && !outcome_.cause;
  report_wait_at_ = has_succeeded ? kNever : Clock::now() + kPauseBeforeWaitReport;
  const auto has_start = [&](const Worker& worker) { return worker.start && !children_.is_suspended(); };
  for (Deadline next_ping = Clock::now();
       !is_leaving_ && !exit_order_ && !std::ranges::all_of(workers_, has_start);) {
    poll_once(std::min({next_ping, report_wait_at_, job_deadline_}));
    if (Clock::now() >= job_deadline_) leave(Cause::Kind::kInvalid, kDeadlineMessage);
    if (Clock::now() >= report_wait_at_) {
      report_wait_at_ = kNever;
      const bool knows_why = !outcome_.summary.empty();
      children_.output().report(
          cat("waiting for the job's other workers", knows_why ? ", after: " : "", outcome_.summary));
    }
    if (Clock::now() < next_ping) continue;
    next_ping = Clock::now() + kPingPeriod;
    send_standby_memory();
    for (Worker& worker : workers_) {
      if (const auto silence = worker.pings.ping(worker.channel.value()))
        leave(Cause::Kind::kSidecarDied, *silence);
    }
  }
  if (!is_leaving_ && !exit_order_ && Clock::now() >= fit_until_) check_fitness();
  return !is_leaving_ && !exit_order_;
}

void RestartLoop::poll_once(Deadline deadline) {
  std::vector<int> fds;
  for (const Worker& worker : workers_) {
    if (worker.channel) fds.push_back(worker.channel->fd());
  }
  const Children::Events events = children_.poll(deadline, fds);
  if (const int signal = children_.interruption(); signal != 0)
    leave(Cause::Kind::kInterrupted, cat("the ranks were stopped by signal ", signal), 128 + signal);
  if (events.sidecar_exit) leave(Cause::Kind::kSidecarDied, *events.sidecar_exit);
  for (Worker& worker : workers_) receive(worker);
}

void RestartLoop::receive(Worker& worker) {
  while (worker.channel && wait_ready(worker.channel->fd(), POLLIN, Clock::now())) {
    const std::optional<Message> message = worker.channel->receive();
    if (!message) return leave(Cause::Kind::kSidecarDied, "the gradkeel sidecar has died");
    worker.pings.unanswered = 0;
    if (message->type == MessageType::kRestart) take(worker, read_launcher_message(*message));
  }
}

void RestartLoop::take(Worker& worker, const LauncherMessage& message) {
  if (const auto* start = std::get_if<AttemptStart>(&message)) {
    worker.start = *start;
    exit_.attempt = start->attempt;
    exit_.counts.merge(start->counts);
  } else if (const auto* order = std::get_if<ExitOrder>(&message)) {
    if (!exit_order_) exit_order_ = *order;
  } else if (const auto* notice = std::get_if<RestartNotice>(&message);
             notice != nullptr && !std::exchange(has_told_of_restart_, true)) {
    exit_.counts.merge(notice->counts);
    report_wait_at_ = Clock::now() + notice->delay + kPauseBeforeWaitReport;
    children_.output().report(summary_of(notice->cause));
    outcome_.summary.clear();
    children_.output().report(
        restart_line(notice->failures, worker.config.backoff_limit, "in place", notice->delay));
  }
}

void RestartLoop::run_attempt() {
  Output& output = children_.output();
  if (!outcome_.summary.empty()) output.report(outcome_.summary);
  const bool was_announced = std::exchange(has_told_of_restart_, false);
  for (Worker& worker : workers_) {
    const AttemptStart start = std::exchange(worker.start, std::nullopt).value();
    WorkerConfig& config = worker.config;
    config.attempt = start.attempt;
    config.ranks = start.ranks;
    config.worker = start.worker;
    config.master = start.master;
    // `gradkeel logs` tells the attempts in a pod's log apart by this line.
    if (config.is_on_cluster()) {
      output.report(cat("attempt ", config.attempt, ": this is ", config.ranks.describe(config.worker),
                        ", in a world of ", config.ranks.world_size()));
    }
  }

  Supervisor supervisor(children_, workers_.front().config, place_, job_deadline_);
  supervisor.every_second([this] { send_standby_memory(); });
  if (workers_.front().config.worker == 0 && !was_announced) supervisor.detect_bypass();
  for (const Worker& worker : workers_) supervisor.join(worker.config.socket_path);
  for (int place = 0; const Worker& worker : workers_) {
    for (Child& child : rank_processes(worker.config, worker.runtime, command_)) {
      child.place = place++;
      supervisor.start_rank(child);
    }
  }
  outcome_ = supervisor.run();
  is_leaving_ = outcome_.has_lost_sidecar || (outcome_.cause && children_.interruption() != 0);
  if (is_leaving_) return;

  fit_until_ = {};
  stuck_process_ = children_.kill_ranks(std::max(workers_.front().config.grace, kShortestKillTimeout));
  if (outcome_.cause) check_fitness();  // after a success, only if another attempt is to start
  poll_once(Clock::now());
}

void RestartLoop::check_fitness() {
  if (stuck_process_) return leave(Cause::Kind::kCleanupFailed, *stuck_process_);
  for (Worker& worker : workers_) {
    if (const std::optional<gpu::Unhealthy> found = worker.health.check()) {
      leave(Cause::Kind::kGpuUnhealthy, found->text, 1,
            worker.config.ranks.first_rank(worker.config.worker) + static_cast<int>(found->device));
    }
  }
  fit_until_ = Clock::now() + kHealthCheckLifetime;
}

void RestartLoop::send_result() {
  const std::chrono::seconds grace = workers_.front().config.grace;
  AttemptResult result{outcome_.cause, outcome_.error, is_leaving_,
                       grace + std::max(grace, kShortestKillTimeout) + kLongestChecks};
  // Whatever had failed before, the others must not expect this launcher back.
  if (result.cause && is_leaving_ && children_.interruption() != 0)
    result.cause->kind = Cause::Kind::kInterrupted;
  for (const Worker& worker : workers_) {
    if (worker.channel) send_launcher_message(*worker.channel, result);
  }
}

// The first sidecar exports it for all, so that a sum over the workers is right.
void RestartLoop::send_standby_memory() {
  const uint64_t bytes = children_.standbys().memory();
  if (std::exchange(standby_memory_, bytes) != bytes)
    send_launcher_message(workers_.front().channel.value(), StandbyMemory{bytes});
}

void RestartLoop::leave(Cause::Kind kind, const std::string& text, int code, int rank) {
  if (std::exchange(is_leaving_, true)) return;
  const std::string own = place_.empty() ? text : cat(text, ' ', place_);
  const bool follows_failure =
      outcome_.cause && !outcome_.summary.empty() && kind != Cause::Kind::kInterrupted;
  const std::string whole = follows_failure ? cat(own, "\nBefore that, ", outcome_.summary) : own;
  const int worker = rank < 0 ? -1 : workers_.front().config.ranks.worker_of(rank);
  outcome_ = {code, Cause::now(kind, whole, rank, worker, code), whole};
}

}  // namespace gradkeel
