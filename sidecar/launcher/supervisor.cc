#include "sidecar/launcher/supervisor.h"

#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/nested_launcher.h"
#include "common/text.h"
#include "sidecar/launcher/process_tree.h"

namespace gradkeel {
namespace {

constexpr auto kSidecarStartTimeout = 30s;
constexpr auto kSidecarStopTimeout = 15s;
constexpr auto kLastOutputTimeout = 1s;
constexpr auto kPauseBeforePrompt = 100ms;

Fd watch_signals() {
  const sigset_t signals = become_supervisor();
  return Fd::checked(::signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK), "cannot watch for signals");
}

}  // namespace

Supervisor::Supervisor(Options options) : options_(std::move(options)), signals_(watch_signals()) {}

Supervisor::~Supervisor() {
  kill_descendants();
  finish_output();
}

Supervisor::Process Supervisor::start(const Child& child, int inherited_fd) {
  const Fd output = output_.open(child.name, STDOUT_FILENO);
  const Fd errors = output_.open(child.name, STDERR_FILENO);
  return {child.name, spawn(child.command, {child.reads_input ? STDIN_FILENO : -1, output.get(), errors.get(),
                                            inherited_fd})};
}

void Supervisor::start_sidecar(Child sidecar, int inherited_fd) {
  // It tells the ranks' GPU memory from others' by their descent from this process.
  sidecar.command.environment["GRADKEEL_LAUNCHER_PID"] = cat(::getpid());
  sidecars_.push_back(start(sidecar, inherited_fd));
}

void Supervisor::start_rank(const Child& rank) {
  if (kill_at_ != kNever) return;
  try {
    ranks_.push_back(start(rank, -1));
  } catch (const InvalidInput& error) {
    fail_here(2, cat(rank.name, ": ", error.what()));
  }
}

Welcome Supervisor::join(const std::string& socket_path) {
  for (const Deadline deadline = Clock::now() + kSidecarStartTimeout; kill_at_ == kNever;
       turn(Clock::now() + 2ms)) {
    try {
      Admission admission = join_sidecar(socket_path, {});
      channels_.push_back(std::move(admission.channel));
      return admission.welcome;
    } catch (const Error& error) {
      if (Clock::now() >= deadline) fail(1, error.what());
    }
  }
  return {};
}

Outcome Supervisor::run() {
  Deadline next_look = Clock::now();
  while (ranks_remain() && Clock::now() < kill_at_) {
    if (Clock::now() >= next_look) {
      look_at_descendants();
      next_look = Clock::now() + std::clamp<Clock::duration>((Clock::now() - began_) / 20, 100ms, 5s);
    }
    turn(std::min(next_look, kill_at_));
  }
  for (const Process& rank : ranks_) {
    if (rank.running) fail_here(128 + SIGKILL, cat(rank.name, " did not stop when asked, and was killed"));
  }
  if (ranks_.empty() && interruption_ != 0) fail(128 + interruption_, "stopped before any rank had started");
  if (!failure_ && interruption_ == 0) warn_of_bypass(bypass_.after_success());
  signal_ranks(SIGKILL);
  ranks_.clear();
  channels_.clear();
  Outcome outcome = failure_.value_or(Outcome{});

  // A sidecar may still hold data that other workers need, so it gets time to stop.
  for (const Process& sidecar : sidecars_) {
    if (sidecar.running) ::kill(sidecar.pid, SIGTERM);
  }
  kill_at_ = Clock::now() + kSidecarStopTimeout;
  while (std::ranges::any_of(sidecars_, &Process::running) && Clock::now() < kill_at_) turn(kill_at_);
  kill_descendants();
  output_.finish();
  if (outcome.code != 0) output_.say(outcome.cause);
  finish_output();
  return outcome;
}

// A slow reader is waited for, unless a signal has asked for the end.
void Supervisor::finish_output() {
  output_.finish();
  const Deadline patience = Clock::now() + kLastOutputTimeout;
  while (!output_.written() && (interruption_ == 0 || Clock::now() < patience))
    turn(interruption_ == 0 ? kNever : patience);
}

// A shell that wraps a rank dies of a signal at once, while its child may be writing a checkpoint.
bool Supervisor::ranks_remain() const {
  return std::ranges::any_of(
      ranks_, [&](const Process& rank) { return rank.running || (kill_at_ != kNever && rank.group_lives); });
}

void Supervisor::turn(Deadline deadline) {
  std::vector<pollfd> entries{{signals_.get(), POLLIN, 0}};
  for (const Channel& channel : channels_) entries.push_back({failure_ ? -1 : channel.fd(), POLLIN, 0});
  output_.watch(entries);
  if (::poll(entries.data(), entries.size(),
             poll_timeout(std::min(deadline, Clock::now() + kPauseBeforePrompt))) == 0) {
    output_.show_prompt();
    ::poll(entries.data(), entries.size(), poll_timeout(deadline));
  }
  output_.pump();
  if (output_.unwanted()) fail_here(128 + SIGPIPE, "the reader of the output has gone");
  // Exits first: a failure that is seen here outranks the report of what it caused elsewhere.
  for (signalfd_siginfo info{}; ::read(signals_.get(), &info, sizeof info) > 0;)
    on_signal(static_cast<int>(info.ssi_signo));
  hear_sidecars();
}

void Supervisor::on_signal(int signal) {
  if (signal == SIGCHLD) return reap();
  if (signal == SIGTSTP) return signal_ranks(SIGSTOP);
  if (signal == SIGUSR1 || signal == SIGUSR2 || signal == SIGCONT) return signal_ranks(signal);
  const bool insists = signal == kGuardianDied || (signal == SIGINT && kill_at_ != kNever);
  if (insists) kill_at_ = Clock::now();
  if (interruption_ == 0) interruption_ = signal;
  stop_ranks(signal);
}

void Supervisor::reap() {
  int status = 0;
  for (pid_t pid = 0; (pid = ::waitpid(-1, &status, WNOHANG)) > 0;) {
    const auto is_it = [&](const Process& process) { return process.running && process.pid == pid; };
    if (const auto rank = std::ranges::find_if(ranks_, is_it); rank != ranks_.end()) {
      rank->running = false;
      if (exit_code(status) != 0) fail_here(exit_code(status), cat(rank->name, ' ', describe_exit(status)));
    } else if (const auto sidecar = std::ranges::find_if(sidecars_, is_it); sidecar != sidecars_.end()) {
      sidecar->running = false;
      fail_here(1, cat(sidecar->name, ' ', describe_exit(status)));
    }
  }
  // Once a group is empty, its number may become another program's.
  for (Process& rank : ranks_) rank.group_lives = rank.group_lives && ::kill(-rank.pid, 0) == 0;
}

void Supervisor::hear_sidecars() {
  for (const Channel& channel : channels_) {
    while (!failure_ && wait_ready(channel.fd(), POLLIN, Clock::now())) {
      const std::optional<Message> message = channel.receive();
      if (!message) {
        fail_here(1, "the gradkeel sidecar has died");
      } else if (message->type == MessageType::kStop) {
        fail(1, message->body);
      } else if (message->type == MessageType::kNoBypass) {
        bypass_ = {};
      }
    }
  }
}

// A launcher that a script file runs cannot be seen in the command, only among the live processes.
void Supervisor::look_at_descendants() {
  const std::vector<pid_t> processes = descendants();
  if (bypass_.watching()) warn_of_bypass(bypass_.see(sighting_of(processes), Clock::now()));
  for (const pid_t process : processes) {
    if (const auto problem = launcher_problem(command_line(process), options_.per_pod, options_.workers))
      return fail(2, *problem);
  }
}

void Supervisor::warn_of_bypass(const std::optional<std::string>& warning) {
  if (warning) output_.say("warning: " + *warning);
}

void Supervisor::fail(int code, const std::string& cause) {
  if (failure_) return;
  failure_ = {code, cause};
  for (const Channel& channel : channels_) channel.send(MessageType::kStop, cause, -1, false);
  stop_ranks(SIGTERM);
}

void Supervisor::fail_here(int code, const std::string& cause) {
  fail(code, options_.place.empty() ? cause : cat(cause, ' ', options_.place));
}

void Supervisor::stop_ranks(int signal) {
  if (kill_at_ != kNever) return;
  kill_at_ = deadline_after(options_.grace);
  signal_ranks(signal);
  signal_ranks(SIGCONT);
}

void Supervisor::signal_ranks(int signal) const {
  for (const Process& rank : ranks_) {
    if (rank.group_lives) ::kill(-rank.pid, signal);
  }
}

}  // namespace gradkeel
