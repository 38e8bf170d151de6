#include "common/os/process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>

#include "common/error/error.h"
#include "common/os/descriptor_limit.h"
#include "common/os/fd.h"
#include "common/text/text.h"

namespace gradkeel {
namespace {

// Returns only on failure. Runs between fork and exec, so it allocates nothing.
void become(const Command& command, const ChildFiles& files, pid_t parent, char** argv, char** envp) {
  ::setsid();
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (::getppid() != parent) return;
  sigset_t none;
  sigemptyset(&none);
  ::pthread_sigmask(SIG_SETMASK, &none, nullptr);
  // A shell starts background jobs with the last two ignored, which would defeat forwarding them.
  for (const int signal : {SIGPIPE, SIGXFSZ, SIGINT, SIGQUIT}) std::signal(signal, SIG_DFL);

  const int input = files.input >= 0 ? files.input : ::open("/dev/null", O_RDONLY | O_CLOEXEC);
  if (input < 0 || ::dup2(input, 0) < 0 || ::dup2(files.output, 1) < 0 || ::dup2(files.errors, 2) < 0) return;
  if (files.inherited >= 0 && ::fcntl(files.inherited, F_SETFD, 0) != 0) return;
  if (!command.directory.empty() && ::chdir(command.directory.c_str()) != 0) return;
  set_childs_descriptor_limit();
  environ = envp;
  ::execvp(argv[0], argv);
}

}  // namespace

std::vector<char*> c_strings(const std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (const std::string& text : strings) pointers.push_back(const_cast<char*>(text.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

Environment current_environment() {
  Environment environment;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const size_t equals = text.find('=');
    if (equals != std::string_view::npos)
      environment.emplace(text.substr(0, equals), text.substr(equals + 1));
  }
  return environment;
}

std::optional<std::string> get_env(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

std::string install_prefix() {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path();
}

sigset_t block_signals(std::initializer_list<int> signals) {
  sigset_t set;
  sigemptyset(&set);
  for (const int signal : signals) sigaddset(&set, signal);
  ::pthread_sigmask(SIG_BLOCK, &set, nullptr);
  return set;
}

pid_t spawn(const Command& command, const ChildFiles& files) {
  if (std::error_code error;
      !command.directory.empty() && !std::filesystem::is_directory(command.directory, error)) {
    throw InvalidInput(cat("the working directory ", command.directory, " does not exist"));
  }
  std::vector<std::string> variables;
  variables.reserve(command.environment.size());
  for (const auto& [name, value] : command.environment) variables.push_back(cat(name, '=', value));
  std::vector<char*> argv = c_strings(command.argv);
  std::vector<char*> envp = c_strings(variables);

  Pipe report;
  const pid_t parent = ::getpid();
  const pid_t child = ::fork();
  if (child < 0) throw_errno("cannot start a process");
  if (child == 0) {
    become(command, files, parent, argv.data(), envp.data());
    const int cause = errno;
    write_all(report.write_end.get(), bytes_of(cause));
    ::_exit(127);
  }
  report.write_end = Fd();
  int cause = 0;
  if (::read(report.read_end.get(), &cause, sizeof cause) <= 0) return child;
  ::waitpid(child, nullptr, 0);
  errno = cause;
  throw InvalidInput(cat("cannot run \"", command.argv.front(), "\": ", errno_text()));
}

int exit_code(int wait_status) {
  return WIFSIGNALED(wait_status) ? 128 + WTERMSIG(wait_status) : WEXITSTATUS(wait_status);
}

std::string describe_exit(int wait_status) {
  if (!WIFSIGNALED(wait_status)) return cat("exited with code ", WEXITSTATUS(wait_status));
  return cat("was killed by signal ", WTERMSIG(wait_status), " (", ::strsignal(WTERMSIG(wait_status)), ")");
}

}  // namespace gradkeel
