#include "trainer/launcher/supervisor.h"

#include "common/error/limit_behind.h"
#include "common/ipc/refusal.h"
#include "common/job/nested_launcher.h"
#include "common/os/descriptor_limit.h"
#include "common/text/text.h"
#include "trainer/launcher/old_nccl.h"
#include "trainer/launcher/process_tree.h"
#include "trainer/launcher/signalled_stacks.h"

namespace gradkeel {
namespace {

constexpr auto kSidecarStartTimeout = 30s;
constexpr auto kCauseDeliveryTimeout = 3s;
constexpr auto kExitCheckTimeout = 5s;
constexpr auto kLookUpPeriod = 200ms;
constexpr auto kFilterSilence = 2s;
constexpr auto kFilterCheckPeriod = 10ms;
constexpr auto kPauseBeforeWaitingMessage = 5s;
constexpr auto kDuplicateWarningWindow = 2s;  // each local sidecar forwards the same warning

// Names the resource limit that a failed rank seems to have reached, or is empty.
std::string limit_at_fault(int code, std::string_view last_lines) {
  const auto shows = [&](std::string_view text) { return last_lines.find(text) != std::string_view::npos; };
  if (code == 128 + SIGXFSZ || shows("File too large")) return shows("ulimit -f") ? "" : limit_behind(EFBIG);
  return shows("Too many open files") && !shows("ulimit -n") ? "; see the limit on open files (ulimit -n)"
                                                             : "";
}

}  // namespace

std::optional<std::string> PingCounter::ping(const Channel& channel) {
  if (allowed == 0) return std::nullopt;
  channel.send(MessageType::kPing, "", -1, false);
  if (unanswered++ < allowed) return std::nullopt;
  return cat("the gradkeel sidecar has not answered for ", describe(allowed * kPingPeriod));
}

std::optional<SidecarConnection> await_sidecar(const std::string& socket_path,
                                               const std::function<bool(Deadline)>& wait_until) {
  const Deadline deadline = Clock::now() + kSidecarStartTimeout;
  while (true) {
    try {
      return join_sidecar(socket_path, {});
    } catch (const RefusedBySidecar&) {
      throw;
    } catch (const Error&) {
      if (Clock::now() >= deadline) throw;
    }
    if (!wait_until(Clock::now() + 2ms)) return std::nullopt;
  }
}

Supervisor::Supervisor(Children& children, WorkerConfig config, std::string place, Deadline deadline)
    : children_(children),
      output_(children.output()),
      config_(std::move(config)),
      place_(std::move(place)),
      job_deadline_(deadline) {
  raise_descriptor_limit(config_.ranks.world_size());
}

void Supervisor::start_rank(const Child& rank) {
  if (!std::exchange(launched_, true)) send_to_sidecars(MessageType::kLaunched, "");
  if (kill_at_ != kNever) return;
  looks_for_nccl_ |= config_.watches && rank.has_gpu;
  try {
    ranks_.push_back({rank, children_.start_rank(rank)});
    ranks_.back().child.command = {};
  } catch (const InvalidInput& error) {
    fail(Cause::Kind::kInvalid, 2, with_place(cat(rank.name, ": ", error.what())));
  }
}

Welcome Supervisor::join(const std::string& socket_path) try {
  if (kill_at_ != kNever) return {};
  std::optional<SidecarConnection> connection = await_sidecar(socket_path, [this](Deadline until) {
    poll_once(until);
    return kill_at_ == kNever;
  });
  if (!connection) return {};
  debuggers_.listen(socket_path);
  links_.push_back({std::move(connection->channel), {connection->welcome.pings_allowed}});
  return connection->welcome;
} catch (const Error& error) {
  lose_sidecar(error.what());
  act_on_cause();
  return {};
}

void Supervisor::await_dns(const std::string& host) {
  Deadline report_at = Clock::now() + kPauseBeforeWaitingMessage;
  for (; kill_at_ == kNever; poll_once(Clock::now() + kLookUpPeriod)) {
    try {
      resolve(host);
      return;
    } catch (const Error& error) {
      // A job that never contacts its master can run without the name.
      if (Clock::now() - started_at_ >= config_.start_timeout)
        return output_.report(cat("warning: ", error.what(), "; starting the ranks all the same"));
      if (Clock::now() < report_at) continue;
      output_.report(cat("waiting for the master: ", error.what()));
      report_at = kNever;
    }
  }
}

// If this worker exited before the others had connected to it, they would wait for its name or its ranks,
// and never learn why it failed.
void Supervisor::await_other_workers() {
  if (config_.ranks.workers() == 1 || place_.empty() || config_.restarts_in_place) return;
  for (Deadline deadline = started_at_ + config_.start_timeout; !all_launched_ && !links_.empty();
       poll_once(deadline)) {
    if (root_cause_.cause()) deadline = std::min(deadline, Clock::now() + kCauseDeliveryTimeout);
    if (Clock::now() >= deadline) return;
  }
}

Outcome Supervisor::run() {
  Deadline next_inspection = Clock::now();
  Deadline next_ping = Clock::now();
  while (ranks_remain() && Clock::now() < kill_at_) {
    if (Clock::now() >= next_inspection) {
      inspect_descendants();
      next_inspection =
          Clock::now() + std::clamp<Clock::duration>((Clock::now() - started_at_) / 20, 100ms, 5s);
    }
    if (Clock::now() >= next_ping) {
      ping_sidecars();
      if (every_second_) every_second_();
      next_ping = Clock::now() + kPingPeriod;
    }
    poll_once(std::min({next_inspection, next_ping, kill_at_, root_cause_.wait_until(), exit_check_ends_,
                        kill_at_ == kNever ? job_deadline_ : kNever}));
    if (Clock::now() >= job_deadline_) fail(Cause::Kind::kInvalid, 1, kDeadlineMessage);
  }
  await_output_filters();
  if (!root_cause_.cause() && exit_check_ends_ == kNever) check_exit({});
  while (exit_check_ends_ != kNever) poll_once(exit_check_ends_);
  // The rank that failed first may belong to another worker, whose report is still on its way.
  while (Clock::now() < root_cause_.wait_until() && root_cause_.wait_until() != kNever && !place_.empty())
    poll_once(root_cause_.wait_until());
  root_cause_.stop_waiting();
  act_on_cause();
  for (const Process& rank : ranks_) {
    if (rank.running) {
      output_.report(cat(rank.child.name, " did not stop when asked, and was killed"));
      root_cause_.on_process_failed({128 + SIGKILL}, Clock::now());
    }
  }
  if (!root_cause_.cause()) warn(bypass_.after_success());
  if (!root_cause_.cause() && root_cause_.collective_failure())
    output_.report("warning: every rank has exited with 0, though their collectives had failed: " +
                   root_cause_.collective_failure()->text);
  Outcome outcome{root_cause_.code(), root_cause_.cause(), root_cause_.summary(),
                  root_cause_.cause() ? first_error() : "", has_lost_sidecar_};
  const int interruption = children_.interruption();
  // Ranks that exit with 0 after a stop count as a success only if this launcher got the signal.
  if (outcome.cause && outcome.code == 0 && (interruption == 0 || ranks_.empty()))
    outcome.code = interruption == 0 ? 1 : 128 + interruption;
  signal_ranks(SIGKILL);
  ranks_.clear();
  await_other_workers();
  links_.clear();
  return outcome;
}

// That of the rank which is blamed comes first.
std::string Supervisor::first_error() {
  std::string found;
  for (const Process& rank : ranks_) {
    std::string error = error_signature(rank.code, output_.last_lines(rank.child.name));
    if (rank.child.first_rank == root_cause_.cause().value().rank) return error;
    if (found.empty()) found = error;
  }
  return found;
}

// A shell that wraps a rank dies of a signal at once, while its child may be writing a checkpoint.
bool Supervisor::ranks_remain() const {
  return std::ranges::any_of(ranks_, &Process::running) ||
         (kill_at_ != kNever && filters_.has_other_member(live_groups()));
}

void Supervisor::poll_once(Deadline deadline) {
  std::vector<int> fds;
  for (const SidecarLink& link : links_) fds.push_back(link.channel.fd());
  debuggers_.add_descriptors(fds);
  const Children::Events events = children_.poll(std::min(deadline, debuggers_.next_turn()), fds);
  if (output_.reader_gone())
    fail(Cause::Kind::kInvalid, 128 + SIGPIPE, with_place("the reader of the output has gone"));
  for (const int signal : events.signals) on_signal(signal);
  if (events.sidecar_exit) lose_sidecar(*events.sidecar_exit);
  for (const auto& [pid, status] : events.rank_exits) {
    const auto rank = std::ranges::find(ranks_, pid, &Process::pid);
    if (rank != ranks_.end()) on_rank_exit(*rank, status);
  }
  // Once a group is empty, its number may become another program's.
  for (Process& rank : ranks_)
    rank.group_alive = rank.group_alive && (rank.running || ::kill(-rank.pid, 0) == 0);
  receive_from_sidecars();
  finish_exit_check();
  if (Clock::now() >= root_cause_.wait_until()) root_cause_.stop_waiting();
  act_on_cause();
  serve_debuggers();
}

void Supervisor::serve_debuggers() {
  debuggers_.serve();
  if (is_debugging_ == debuggers_.any()) return;
  is_debugging_ = !is_debugging_;
  send_to_sidecars(MessageType::kDebugging, bytes_of(uint8_t{is_debugging_}));
}

// A filter such as `tee` may still hold the last lines of a rank that has exited.
void Supervisor::await_output_filters() {
  const Deadline give_up_at = deadline_after(std::max<Milliseconds>(config_.grace, kFilterSilence));
  Deadline silent_at = Clock::now() + kFilterSilence;
  while (Clock::now() < kill_at_) {
    const std::optional<pid_t> filter = filters_.kill_all_else();
    if (!filter) return;
    if (Clock::now() >= std::min(silent_at, give_up_at)) {
      return warn(
          cat("process ", *filter, " (", process_name(*filter),
              ") has outlived its rank and is killed; if it passes output on, the last lines may be lost"));
    }
    const uint64_t bytes_read = output_.bytes_read();
    poll_once(Clock::now() + kFilterCheckPeriod);
    if (output_.bytes_read() != bytes_read || (output_.is_full() && children_.interruption() == 0))
      silent_at = Clock::now() + kFilterSilence;
  }
}

void Supervisor::on_signal(int signal) {
  if (signal == SIGTSTP) return signal_ranks(SIGSTOP);
  if (!asks_to_stop(signal)) return signal_ranks(signal);
  const bool kills_at_once = signal == kParentDied || (signal == SIGINT && kill_at_ != kNever);
  if (kills_at_once) kill_at_ = Clock::now();
  stop_ranks(signal);
  root_cause_.stop_waiting();
  root_cause_.set_cause(
      Cause::now(Cause::Kind::kInterrupted, with_place(cat("the ranks were stopped by signal ", signal)), -1,
                 -1, 128 + signal),
      0);
}

void Supervisor::lose_sidecar(const std::string& text) {
  has_lost_sidecar_ = true;
  root_cause_.set_cause(Cause::now(Cause::Kind::kSidecarDied, with_place(text)), 1);
}

void Supervisor::on_rank_exit(Process& process, int status) {
  const Child& child = process.child;
  process.running = false;
  process.code = exit_code(status);
  // If a failed collective made the rank exit, the sidecar reported that first.
  receive_from_sidecars();
  bool is_held = false;
  if (exit_code(status) != 0) {
    if (!root_cause_.cause()) filters_.await_last_lines(process.pid);
    const std::string lines = output_.last_lines(child.name);
    const FailedProcess failed{exit_code(status),
                               with_place(cat(child.name, ' ', describe_exit(status))) + child.location +
                                   limit_at_fault(exit_code(status), lines),
                               lines,
                               child.worker,
                               child.first_rank,
                               child.ranks};
    // No framework ends a rank with SIGKILL, so that is always a fault of its own.
    is_held = failed.code != 128 + SIGKILL && std::ranges::any_of(links_, &SidecarLink::watches) &&
              root_cause_.hold(failed);
    if (!is_held) root_cause_.on_process_failed(failed, Clock::now());
    act_on_cause();
  }
  for (int32_t rank = child.first_rank; rank < child.first_rank + child.ranks; ++rank)
    send_to_sidecars(MessageType::kExited, bytes_of(rank));
  if (is_held) check_exit({child.first_rank, child.ranks});
}

// Watched calls are compared only after they have been made, and a framework's own timeout ends the rank that
// waited, not the one at fault. So the sidecars have their say before an exit is taken at face value.
void Supervisor::check_exit(ExitedRanks ranks) {
  receive_from_sidecars();
  for (SidecarLink& link : links_) {
    link.checks_exit = link.watches && link.channel.send(MessageType::kCheckExit, bytes_of(ranks), -1, false);
  }
  exit_check_ends_ = Clock::now() + kExitCheckTimeout;
  finish_exit_check();
}

void Supervisor::finish_exit_check() {
  const bool awaits_answer = !root_cause_.cause() && std::ranges::any_of(links_, &SidecarLink::checks_exit);
  if (exit_check_ends_ == kNever || (awaits_answer && Clock::now() < exit_check_ends_)) return;
  exit_check_ends_ = kNever;
  root_cause_.release(std::exchange(culprit_, std::nullopt), Clock::now());
}

void Supervisor::receive_from_sidecars() {
  links_.remove_if([this](SidecarLink& link) {
    const Channel& channel = link.channel;
    while (wait_ready(channel.fd(), POLLIN, Clock::now())) {
      const std::optional<Message> message = channel.receive();
      if (!message) {
        lose_sidecar("the gradkeel sidecar has died");
        return true;
      }
      link.pings.unanswered = 0;
      on_message(link, *message);
    }
    return false;
  });
}

void Supervisor::on_message(SidecarLink& link, const Message& message) {
  if (message.type == MessageType::kStop) {
    const Cause cause = Cause::parse(message.body);
    root_cause_.set_cause(cause, cause.kind == Cause::Kind::kInterrupted ? 0 : 1);
  } else if (message.type == MessageType::kFail) {
    root_cause_.on_collective_failure(Cause::parse(message.body));
  } else if (message.type == MessageType::kGroupError) {
    std::string_view body = message.body;
    const auto rank = decode_next<int32_t>(body);
    root_cause_.on_group_error(rank, body.empty() ? std::nullopt : std::optional(Cause::parse(body)),
                               Clock::now());
  } else if (message.type == MessageType::kNoBypass) {
    bypass_ = {};
  } else if (message.type == MessageType::kWatching) {
    link.watches = true;
    looks_for_nccl_ = false;
    if (!config_.intercepts) bypass_ = {};  // a job that is watched does use its sidecar
  } else if (message.type == MessageType::kExitChecked) {
    link.checks_exit = false;
    if (!message.body.empty()) culprit_ = Cause::parse(message.body);
  } else if (message.type == MessageType::kDebugging) {
    debuggers_.set_job_debugging(decode<uint8_t>(message.body) != 0);
  } else if (message.type == MessageType::kAllLaunched) {
    all_launched_ = true;
  } else if (message.type == MessageType::kWarning && Clock::now() >= next_warning_) {
    next_warning_ = Clock::now() + kDuplicateWarningWindow;
    output_.report("warning: " + message.body);
  } else if (message.type == MessageType::kStacks) {
    std::vector<int> ranks;
    for (std::string_view rest = message.body; !rest.empty();) ranks.push_back(decode_next<int32_t>(rest));
    for (const auto& [rank, stack] : signal_for_stacks(ranks, children_.rank_descendants()))
      link.channel.send(MessageType::kStacks, cat(bytes_of(rank), stack), -1, false);
  } else if (message.type == MessageType::kStackRequest) {
    const auto rank = decode<int32_t>(message.body);
    const auto process = std::ranges::find_if(ranks_, [&](const Process& each) {
      return rank >= each.child.first_rank && rank < each.child.first_rank + each.child.ranks;
    });
    const std::string lines = process == ranks_.end() ? "" : output_.last_lines(process->child.name);
    link.channel.send(MessageType::kStackReply, message.body + lines, -1, false);
  }
}

void Supervisor::ping_sidecars() {
  for (SidecarLink& link : links_) {
    if (const std::optional<std::string> silence = link.pings.ping(link.channel)) lose_sidecar(*silence);
  }
}

// A sidecar that is frozen must not hold this thread up.
void Supervisor::send_to_sidecars(MessageType type, std::string_view body) const {
  for (const SidecarLink& link : links_) link.channel.send(type, body, -1, false);
}

// A torchrun inside a script file does not show in the command, only among the running processes.
void Supervisor::inspect_descendants() {
  const std::vector<pid_t> processes = children_.rank_descendants();
  if (bypass_.enabled()) warn(bypass_.observe(activity_of(processes), Clock::now()));
  if (looks_for_nccl_) check_nccl_version(processes);
  for (const pid_t process : processes) {
    if (const auto problem =
            launcher_problem(command_line(process), config_.per_pod, config_.ranks.workers()))
      return fail(Cause::Kind::kInvalid, 2, *problem);
  }
}

void Supervisor::check_nccl_version(const std::vector<pid_t>& processes) {
  const std::optional<std::string> library = find_loaded_nccl(processes);
  if (!library) return;
  looks_for_nccl_ = false;
  warn(old_nccl_warning(*library));
}

void Supervisor::warn(const std::optional<std::string>& warning) {
  if (warning) output_.report("warning: " + *warning);
}

std::string Supervisor::with_place(const std::string& text) const {
  return place_.empty() ? text : cat(text, ' ', place_);
}

void Supervisor::fail(Cause::Kind kind, int code, const std::string& text) {
  root_cause_.set_cause(Cause::now(kind, text, -1, -1, code), code);
  act_on_cause();
}

void Supervisor::act_on_cause() {
  const std::optional<Cause>& cause = root_cause_.cause();
  if (!cause || std::exchange(cause_announced_, true)) return;
  send_to_sidecars(MessageType::kStop, cause->to_string());
  stop_ranks(SIGTERM);
}

void Supervisor::stop_ranks(int signal) {
  if (kill_at_ != kNever) return;
  kill_at_ = deadline_after(config_.grace);
  debuggers_.stop();
  signal_ranks(signal);
  signal_ranks(SIGCONT);
}

void Supervisor::signal_ranks(int signal) { filters_.signal_all_but_filters(live_groups(), signal); }

std::vector<OutputFilters::Group> Supervisor::live_groups() const {
  std::vector<OutputFilters::Group> groups;
  for (const Process& rank : ranks_) {
    if (rank.group_alive) groups.push_back({rank.pid, rank.running});
  }
  return groups;
}

}  // namespace gradkeel
