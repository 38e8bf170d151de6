#include "trainer/launcher/signalled_stacks.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <thread>

#include "common/os/fd.h"
#include "common/text/text.h"

namespace gradkeel {
namespace {

// These two are in sitecustomize.py too. The mode tells the pipe from one of the program's own.
constexpr int kStackDescriptor = 50;
constexpr mode_t kStackPipeMode = S_IFIFO | S_ISVTX | 0600;

constexpr auto kSignalAnswerTimeout = 800ms;
constexpr size_t kMostFrames = 8;  // as in the stacks that ranks give themselves
constexpr size_t kMostStackBytes = 1200;

struct AskedProcess {
  pid_t pid = 0;
  Fd pipe;
  std::string dump;
};

Fd open_stack_pipe(pid_t process) {
  const std::string path = cat("/proc/", process, "/fd/", kStackDescriptor);
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0 || status.st_mode != kStackPipeMode) return {};
  return Fd(::open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
}

int64_t rank_in_environment(pid_t process) {
  for (const std::string& entry :
       split(try_read_file(cat("/proc/", process, "/environ")).value_or(""), '\0')) {
    if (entry.starts_with("RANK=")) return parse_integer(entry.substr(5)).value_or(-1);
  }
  return -1;
}

std::string read_available(const Fd& pipe) {
  std::array<char, 65536> buffer;  // NOLINT(*-member-init): written before it is read
  const ssize_t size = ::read(pipe.get(), buffer.data(), buffer.size());
  return {buffer.data(), static_cast<size_t>(std::max<ssize_t>(size, 0))};
}

// A signal is blocked while its handler runs.
bool is_in_handler(pid_t process) {
  constexpr std::string_view kField = "\nSigBlk:";
  const std::string status = try_read_file(cat("/proc/", process, "/status")).value_or("");
  const size_t field = status.find(kField);
  return field != std::string::npos &&
         (std::strtoull(status.c_str() + field + kField.size(), nullptr, 16) & (1ULL << (SIGURG - 1))) != 0;
}

}  // namespace

std::map<int, std::string> signal_for_stacks(const std::vector<int>& ranks,
                                             const std::vector<pid_t>& processes) {
  std::map<int, std::string> stacks;
  for (const int rank : ranks) stacks[rank];
  std::map<int, AskedProcess> asked;
  for (const pid_t process : processes) {
    Fd pipe = open_stack_pipe(process);
    const int rank = pipe ? static_cast<int>(rank_in_environment(process)) : -1;
    if (!stacks.contains(rank) || asked.contains(rank)) continue;
    read_available(pipe);  // an answer that came too late for an earlier request
    ::syscall(SYS_tgkill, process, process, SIGURG);
    asked[rank] = {process, std::move(pipe)};
  }
  for (const Deadline deadline = Clock::now() + kSignalAnswerTimeout;
       !asked.empty() && Clock::now() < deadline;) {
    std::this_thread::sleep_for(5ms);
    for (auto each = asked.begin(); each != asked.end();) {
      auto& [rank, process] = *each;
      const bool is_complete = !process.dump.empty() && !is_in_handler(process.pid);
      process.dump += read_available(process.pipe);
      if (is_complete) stacks[rank] = as_traceback(process.dump);
      each = is_complete ? asked.erase(each) : std::next(each);
    }
  }
  return stacks;
}

// A frame is `  File "a.py", line 3 in f`, and the innermost comes first.
std::string as_traceback(std::string_view dump) {
  std::vector<std::string> frames;
  size_t bytes = 0;
  for (std::string& line : split(dump, '\n')) {
    const size_t function = line.rfind(" in ");
    if (!line.starts_with("  File ") || function == std::string::npos) continue;
    bytes += line.size() + 2;
    if (frames.size() == kMostFrames || bytes > kMostStackBytes) break;
    frames.insert(frames.begin(), line.insert(function, ","));
  }
  return join(frames, "\n");
}

}  // namespace gradkeel
