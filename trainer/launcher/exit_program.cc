#include "trainer/launcher/exit_program.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <list>

#include "common/error/error.h"
#include "common/text/text.h"
#include "common/worker/placeholders.h"
#include "common/worker/restarts.h"
#include "trainer/launcher/process_tree.h"

namespace gradkeel {
namespace {

constexpr auto kHelloTimeout = 10s;
constexpr auto kPauseBeforeExitReport = 3s;
constexpr auto kLastKillTimeout = 10s;

// A Checkpointer writes the path of its interpreter there.
std::string interpreter_file(const std::string& socket_path) { return socket_path + ".python"; }

std::string read_interpreter(const std::string& socket_path) {
  const std::string path = interpreter_file(socket_path);
  const Fd file = Fd::checked(::open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC), "cannot open " + path);
  std::string interpreter = read_all(file.get(), path);
  if (!interpreter.starts_with('/') || interpreter.size() >= PATH_MAX)
    throw Error(path + " does not hold the path of an interpreter");
  return interpreter;
}

// Never blocks. The socket becomes readable when the sidecar answers, or dies.
Fd send_snapshot_request(const std::string& socket_path, std::string_view op) {
  sockaddr_un address{.sun_family = AF_UNIX};
  (socket_path + ".snapshots").copy(address.sun_path, sizeof address.sun_path - 1);
  Fd socket =
      Fd::checked(::socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "cannot make a socket");
  const std::string line = cat(R"({"op":")", op, "\"}\n");
  if (::connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      ::send(socket.get(), line.data(), line.size(), MSG_NOSIGNAL) < 0)
    throw_errno("its sidecar cannot be reached");
  return socket;
}

class ExitProgramRunner {
 public:
  ExitProgramRunner(Children& children, std::chrono::seconds grace) : children_(children), grace_(grace) {}

  void run(const std::vector<ExitProgram>& programs) {
    if (is_stopping_) shorten_to_grace();
    for (const ExitProgram& program : programs) {
      try {
        // A sidecar that is frozen accepts connections all the same, and the program would wait in vain.
        unfinished_.push_back({program, send_snapshot_request(program.socket_path, "hello")});
      } catch (const Error& error) {
        warn(program, cat("was not started: ", error.what()));
      }
    }
    while (!unfinished_.empty() && Clock::now() < kill_at_) poll_once();
    for (const Unfinished& each : unfinished_) {
      if (each.pid != 0) ::kill(-each.pid, SIGKILL);
      warn(each.program, "was stopped " + why_killed_);
    }
  }

 private:
  struct Unfinished {
    const ExitProgram& program;
    Fd hello;  // until the sidecar has answered, and the program starts
    pid_t pid = 0;
  };

  void poll_once() {
    std::vector<int> fds;
    for (const Unfinished& each : unfinished_) {
      if (each.hello) fds.push_back(each.hello.get());
    }
    const Children::Events events =
        children_.poll(std::min({kill_at_, report_at_, fds.empty() ? kNever : answer_by_}), fds);
    for (const int signal : events.signals) on_signal(signal);
    for (const Children::Exit& exit : events.rank_exits) on_exit(exit);
    unfinished_.remove_if([this](Unfinished& each) { return each.hello && !start_once_answered(each); });
    if (Clock::now() < report_at_ || Clock::now() >= kill_at_ || unfinished_.empty()) return;
    report_at_ = kNever;
    const auto left = std::chrono::ceil<std::chrono::seconds>(kill_at_ - Clock::now());
    children_.output().report(
        cat("waiting for the last checkpoint to be written, for at most another ", describe(left)));
  }

  // False if it will never start.
  bool start_once_answered(Unfinished& each) try {
    if (!wait_ready(each.hello.get(), POLLIN, Clock::now())) {
      if (Clock::now() < answer_by_) return true;
      throw Error(cat("its sidecar has not answered for ", describe(kHelloTimeout)));
    }
    std::array<char, 4096> answer{};
    if (::read(each.hello.get(), answer.data(), answer.size()) <= 0) throw Error("its sidecar has died");
    each.hello = Fd();
    Command command = each.program.command;
    command.argv.front() = read_interpreter(each.program.socket_path);
    each.pid = children_.start_exit_program({each.program.name, std::move(command)});
    return true;
  } catch (const Error& error) {
    warn(each.program, cat("was not started: ", error.what()));
    return false;
  }

  void on_exit(const Children::Exit& exit) {
    const auto ended = std::ranges::find(unfinished_, exit.pid, &Unfinished::pid);
    if (ended == unfinished_.end()) return;
    if (exit_code(exit.status) != 0) warn(ended->program, describe_exit(exit.status));
    unfinished_.erase(ended);
  }

  void on_signal(int signal) {
    if (!asks_to_stop(signal)) return;
    if (signal == kParentDied || (signal == SIGINT && is_stopping_)) {
      kill_at_ = Clock::now();
      why_killed_ = cat("by signal ", signal);
    } else if (!std::exchange(is_stopping_, true)) {
      shorten_to_grace();
      report_at_ = Clock::now();
    }
  }

  void shorten_to_grace() {
    if (deadline_after(grace_) >= kill_at_) return;
    kill_at_ = deadline_after(grace_);
    why_killed_ = cat("after the grace period of ", describe(grace_));
  }

  void warn(const ExitProgram& program, const std::string& what) {
    children_.output().last_lines(program.name);  // so that what it has said comes first
    children_.output().report(
        cat("warning: the last save may be lost: ", program.name, ' ', printable(what)));
  }

  Children& children_;
  const std::chrono::seconds grace_;
  const Deadline answer_by_ = Clock::now() + kHelloTimeout;
  bool is_stopping_ = children_.interruption() != 0;
  Deadline report_at_ = Clock::now() + kPauseBeforeExitReport;
  Deadline kill_at_ = Clock::now() + kLongestExitProgram;
  std::string why_killed_ = cat("after ", describe(kLongestExitProgram));
  std::list<Unfinished> unfinished_;
};

}  // namespace

void refuse_hand_overs(const std::string& socket_path) try {
  send_snapshot_request(socket_path, "leave");
} catch (const Error&) {
  return;  // a sidecar that is not there takes none
}

std::optional<ExitProgram> find_exit_program(const WorkerConfig& config, const WorkerRuntime& runtime,
                                             Command command, bool job_goes_on) {
  if (::access(interpreter_file(config.socket_path).c_str(), F_OK) != 0) return std::nullopt;
  command.argv = {"", "-m", "gradkeel._snapshots"};
  if (job_goes_on) command.argv.emplace_back("--job-goes-on");
  command.environment = worker_environment(config, runtime, std::move(command.environment));
  return ExitProgram{config.is_on_cluster() ? "exit program" : cat("exit program ", config.worker),
                     config.socket_path, fill_placeholders(std::move(command), {})};
}

void run_exit_programs(Children& children, const std::vector<ExitProgram>& programs,
                       std::chrono::seconds grace) {
  // A run that has been killed outright has given up its GPUs, and nobody waits for it.
  if (programs.empty() || children.has_parent_died()) return;
  children.end_ranks_and_standbys(kLastKillTimeout);
  ExitProgramRunner(children, grace).run(programs);
}

}  // namespace gradkeel
