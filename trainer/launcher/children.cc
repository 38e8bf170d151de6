#include "trainer/launcher/children.h"

#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include "common/job/cause.h"
#include "common/text/text.h"
#include "trainer/launcher/process_tree.h"

namespace gradkeel {
namespace {

constexpr auto kSidecarStopTimeout = 15s;
constexpr auto kUnusedSidecarStopTimeout = 1s;
constexpr auto kLastOutputTimeout = 1s;
constexpr auto kPauseBeforePrompt = 100ms;

Fd watch_signals() {
  const sigset_t signals = become_supervisor();
  return Fd::checked(::signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK), "cannot watch for signals");
}

}  // namespace

Children::Children(bool keeps_standbys)
    : signals_(watch_signals()),
      standbys_(keeps_standbys, [this](const std::string& line) { output_.report(line); }) {}

Children::~Children() {
  is_finishing_ = true;
  kill_descendants();
  finish_output();
}

void Children::start_sidecar(Child sidecar, int inherited_fd) {
  // The sidecar recognizes the ranks' GPU memory by their descent from this process.
  sidecar.command.environment["GRADKEEL_LAUNCHER_PID"] = cat(::getpid());
  const Fd output = output_.open(sidecar.name, STDOUT_FILENO);
  const Fd errors = output_.open(sidecar.name, STDERR_FILENO);
  sidecars_.emplace_back(sidecar.name,
                         spawn(sidecar.command, {-1, output.get(), errors.get(), inherited_fd}));
}

pid_t Children::start_rank(const Child& rank) {
  has_started_rank_ = true;
  const Fd output = output_.open(rank.name, STDOUT_FILENO);
  const Fd errors = output_.open(rank.name, STDERR_FILENO);
  const pid_t pid = standbys_.start(rank, {rank.reads_input ? STDIN_FILENO : -1, output.get(), errors.get()});
  if (observer_ != nullptr) observer_->on_rank_start(rank, pid);
  return ranks_.emplace_back(pid);
}

pid_t Children::start_exit_program(const Child& program) {
  const Fd output = output_.open(program.name, STDOUT_FILENO);
  const Fd errors = output_.open(program.name, STDERR_FILENO);
  return ranks_.emplace_back(spawn(program.command, {-1, output.get(), errors.get()}));
}

Children::Events Children::poll(Deadline deadline, const std::vector<int>& fds) {
  Events events{.sidecar_exit = std::exchange(unreported_sidecar_exit_, std::nullopt)};
  if (events.sidecar_exit) deadline = Clock::now();
  std::vector<pollfd> entries{{signals_.get(), POLLIN, 0}};
  for (const int fd : fds) entries.push_back({fd, POLLIN, 0});
  output_.add_to_poll(entries);
  if (::poll(entries.data(), entries.size(),
             poll_timeout(std::min(deadline, Clock::now() + kPauseBeforePrompt))) == 0) {
    output_.show_prompt();
    ::poll(entries.data(), entries.size(), poll_timeout(deadline));
  }
  output_.forward_ready();
  for (signalfd_siginfo info{}; ::read(signals_.get(), &info, sizeof info) > 0;) {
    const auto signal = static_cast<int>(info.ssi_signo);
    signal == SIGCHLD ? reap(events) : events.signals.push_back(signal);
    if (interruption_ == 0 && asks_to_stop(signal)) {
      interruption_ = signal;
      if (on_interruption_) on_interruption_();
    }
    if (signal == kParentDied) has_parent_died_ = true;
    if (signal == SIGTSTP || signal == SIGCONT) is_suspended_ = signal == SIGTSTP;
  }
  if (!is_finishing_) standbys_.tick();
  if (observer_ != nullptr) observer_->on_poll();
  return events;
}

void Children::reap(Events& events) {
  int status = 0;
  rusage usage{};
  for (pid_t pid = 0; (pid = ::wait4(-1, &status, WNOHANG, &usage)) > 0;) {
    if (observer_ != nullptr) observer_->on_exit(pid, static_cast<uint64_t>(usage.ru_maxrss) << 10);
    if (std::erase(ranks_, pid) > 0) {
      events.rank_exits.push_back({pid, status});
      standbys_.on_rank_exit();
    } else if (const auto sidecar = std::ranges::find(sidecars_, pid, &Sidecar::pid);
               sidecar != sidecars_.end()) {
      if (!events.sidecar_exit) events.sidecar_exit = cat(sidecar->name, ' ', describe_exit(status));
      sidecars_.erase(sidecar);
    } else {
      standbys_.on_exit(pid);
    }
  }
}

std::vector<pid_t> Children::rank_descendants() const {
  std::vector<pid_t> spared = standbys_.processes();
  for (const Sidecar& sidecar : sidecars_) spared.push_back(sidecar.pid);
  return descendants(spared);
}

// A listing of processes is no snapshot, and can miss a child whose parent exits during it. That child is
// this process's by the next listing, so it takes two empty ones in a row.
std::optional<std::string> Children::kill_ranks(Milliseconds timeout) {
  const Deadline deadline = Clock::now() + timeout;
  for (int empty_listings = 0; empty_listings < 2;) {
    Events events{.sidecar_exit = unreported_sidecar_exit_};
    reap(events);
    unreported_sidecar_exit_ = events.sidecar_exit;
    const std::vector<pid_t> left = rank_descendants();
    empty_listings = left.empty() ? empty_listings + 1 : 0;
    if (left.empty()) continue;
    for (const pid_t process : left) ::kill(process, SIGKILL);
    if (Clock::now() >= deadline) {
      has_stuck_process_ = true;
      return cat("process ", left.front(), " (", printable(process_name(left.front())), ") has not ended ",
                 describe(timeout), " after SIGKILL");
    }
    std::this_thread::sleep_for(2ms);
  }
  output_.finish();
  return std::nullopt;
}

void Children::end_ranks_and_standbys(Milliseconds timeout) {
  standbys_.clear();
  kill_ranks(has_stuck_process_ ? 0ms : timeout);
}

// A sidecar may still hold data that other workers need, so it gets time to stop. One that has served no rank
// holds none, and may be slow only because it is still setting up its GPUs.
void Children::finish(const std::string& last_line) {
  is_finishing_ = true;
  for (const Sidecar& sidecar : sidecars_) {
    ::kill(sidecar.pid, SIGTERM);
    ::kill(sidecar.pid, SIGCONT);
  }
  const auto is_urgent = [](int signal) { return signal == kParentDied || signal == SIGINT; };
  const bool is_unused = interruption_ != 0 && !has_started_rank_;
  for (const Deadline deadline = Clock::now() + (is_unused ? kUnusedSidecarStopTimeout : kSidecarStopTimeout);
       !sidecars_.empty() && Clock::now() < deadline;) {
    if (std::ranges::any_of(poll(deadline).signals, is_urgent)) break;
  }
  kill_descendants();
  output_.finish();
  if (!last_line.empty()) output_.report(last_line);
  finish_output();
}

// Waits for a slow reader of the output, unless a signal has asked the launcher to stop.
void Children::finish_output() {
  output_.finish();
  const Deadline give_up_at = Clock::now() + kLastOutputTimeout;
  while (!output_.written() && (interruption_ == 0 || Clock::now() < give_up_at))
    poll(interruption_ == 0 ? kNever : give_up_at);
}

}  // namespace gradkeel
