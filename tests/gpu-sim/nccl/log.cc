#include "nccl/log.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <mutex>

#include "core/machine.h"

namespace gpusim {
namespace {

std::string upper_case(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char letter) { return std::toupper(letter); });
  return text;
}

std::string host_name() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return gradkeel::split(name.data(), '.').at(0);
}

std::string expand(std::string path) {
  for (const auto& [mark, value] : {std::pair{"%h", host_name()}, std::pair{"%p", cat(::getpid())}}) {
    for (size_t place = path.find(mark); place != std::string::npos; place = path.find(mark)) {
      path.replace(place, 2, value);
    }
  }
  return path;
}

bool shows_init() {
  const std::string list = upper_case(environment("NCCL_DEBUG_SUBSYS", "INIT"));
  return (list.find("INIT") != std::string::npos || list.find("ALL") != std::string::npos) !=
         list.starts_with('^');
}

// Like the real one, it reads the environment once.
struct Log {
  Log() {
    const std::string level = upper_case(environment("NCCL_DEBUG"));
    informs = (level == "INFO" || level == "TRACE") && shows_init();
    warns = level == "INFO" || level == "TRACE" || level == "WARN";
    const std::string path = expand(environment("NCCL_DEBUG_FILE"));
    if (warns && !path.empty())
      file = Fd(::open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  }

  void write(std::string_view lead, int device, std::string_view text) const {
    gradkeel::write_all(
        file ? file.get() : STDOUT_FILENO,
        cat(lead, host_name(), ':', ::getpid(), ':', ::syscall(SYS_gettid), " [", device, "] ", text, '\n'));
  }

  bool informs = false;
  bool warns = false;
  Fd file;
  std::mutex mutex;
  std::string last_warning;
};

Log& the_log() {
  static auto* const log = new Log;
  return *log;
}

}  // namespace

void log_info(int device, std::string_view text) {
  if (the_log().informs) the_log().write("", device, cat("NCCL INFO ", text));
}

void log_warning(int device, std::string_view function, std::string_view text) {
  Log& log = the_log();
  if (log.warns) log.write("\n", device, cat("gpu-sim.cc:1 (", function, ") NCCL WARN ", text));
  const std::lock_guard lock(log.mutex);
  log.last_warning = text;
}

const char* last_warning() {
  thread_local std::array<char, 512> copy;
  const std::lock_guard lock(the_log().mutex);
  copy[the_log().last_warning.copy(copy.data(), copy.size() - 1)] = '\0';
  return copy.data();
}

std::string hex(unsigned long long number) {
  std::array<char, 17> digits{};
  std::snprintf(digits.data(), digits.size(), "%llx", number);
  return digits.data();
}

}  // namespace gpusim
