#include "trainer/launcher/process_tree.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <map>
#include <thread>

#include "common/error/error.h"
#include "common/os/fd.h"
#include "common/os/process.h"
#include "common/text/text.h"

namespace gradkeel {

namespace {

sigset_t current_signal_mask() {
  sigset_t mask{};
  ::pthread_sigmask(SIG_BLOCK, nullptr, &mask);
  return mask;
}

}  // namespace

bool asks_to_stop(int signal) {
  return signal == SIGTERM || signal == SIGINT || signal == SIGQUIT || signal == SIGHUP ||
         signal == kParentDied;
}

sigset_t become_supervisor() {
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
  std::signal(SIGCHLD, SIG_DFL);  // if it were ignored, exit codes would be thrown away
  sigset_t signals =
      block_signals({SIGCHLD, SIGTERM, SIGINT, SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT, kParentDied});
  // Under nohup a hang-up must stay ignored.
  if (struct sigaction hangup{}; ::sigaction(SIGHUP, nullptr, &hangup) == 0 && hangup.sa_handler != SIG_IGN) {
    block_signals({SIGHUP});
    sigaddset(&signals, SIGHUP);
  }
  return signals;
}

std::vector<pid_t> descendants(const std::vector<pid_t>& spared) {
  std::multimap<int64_t, pid_t> children;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
    const auto process = parse_integer(entry.path().filename().native());
    if (!process || std::ranges::count(spared, *process) > 0) continue;
    // "PID (NAME) STATE PARENT ...", where the name may hold anything.
    const std::string stat = try_read_file(entry.path() / "stat").value_or("");
    const std::vector<std::string> fields = split(trim(stat.substr(stat.rfind(')') + 1)), ' ');
    if (fields.size() > 1) children.emplace(parse_integer(fields[1]).value_or(0), *process);
  }
  std::vector<pid_t> found{::getpid()};
  for (size_t next = 0; next < found.size(); ++next) {
    while (const auto child = children.extract(found[next])) found.push_back(child.mapped());
  }
  found.erase(found.begin());
  return found;
}

std::string process_name(pid_t process) {
  return std::string(trim(try_read_file(cat("/proc/", process, "/comm")).value_or("")));
}

std::vector<std::string> command_line(pid_t process) {
  return split(try_read_file(cat("/proc/", process, "/cmdline")).value_or(""), '\0');
}

void kill_descendants() {
  // Orphans become this process's children, so having no child means having no descendant.
  for (const Deadline deadline = Clock::now() + 10s; Clock::now() < deadline;) {
    pid_t reaped = 0;
    do {
      reaped = ::waitpid(-1, nullptr, WNOHANG);
    } while (reaped > 0);
    if (reaped < 0) return;
    for (const pid_t process : descendants()) ::kill(process, SIGKILL);
    std::this_thread::sleep_for(2ms);
  }
}

ChildResult run_in_child(const std::function<int()>& supervise, const std::function<void()>& after_fork,
                         const std::function<void()>& clean_up) {
  const sigset_t before = current_signal_mask();
  const sigset_t signals = become_supervisor();
  const pid_t parent = ::getpid();
  const pid_t child = ::fork();
  if (child < 0) throw_errno("cannot start a process");
  if (child == 0) {
    ::setsid();  // out of reach of a kill that is aimed at the parent's process group
    ::prctl(PR_SET_PDEATHSIG, kParentDied);
    const int code = ::getppid() == parent ? run_main("gradkeel", supervise) : 1;
    kill_descendants();
    clean_up();
    ::_exit(code);
  }
  after_fork();
  int status = 0;
  bool was_told_to_stop = false;
  while (::waitpid(child, &status, WNOHANG) == 0) {
    const int signal = ::sigwaitinfo(&signals, nullptr);
    if (signal > 0 && signal != SIGCHLD) ::kill(child, signal);
    was_told_to_stop = was_told_to_stop || asks_to_stop(signal);
    if (signal == SIGTSTP) ::raise(SIGSTOP);
  }
  kill_descendants();
  clean_up();
  // Signals that came after the child's exit are consumed, so that they do not change the exit code.
  const timespec at_once{};
  for (int signal = 0; (signal = ::sigtimedwait(&signals, nullptr, &at_once)) > 0;)
    was_told_to_stop = was_told_to_stop || asks_to_stop(signal);
  if (!was_told_to_stop) ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return {exit_code(status), was_told_to_stop};
}

}  // namespace gradkeel
