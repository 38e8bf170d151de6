#include "common/os/limits.h"

#include <sched.h>

#include <algorithm>
#include <string_view>
#include <vector>

#include "common/os/fd.h"
#include "common/text/text.h"

namespace gradkeel {
namespace {

// The folders that may hold this process's limits for `controller`, under cgroups v1 and v2.
std::vector<std::string> cgroup_folders(std::string_view controller, const std::string& root) {
  std::vector<std::string> folders;
  for (const std::string& line : split(try_read_file(root + "/proc/self/cgroup").value_or(""), '\n')) {
    const std::vector<std::string> fields = split(line, ':');
    const bool version2 = line.starts_with("0::");
    if (!version2 && (fields.size() < 3 || std::ranges::count(split(fields[1], ','), controller) == 0))
      continue;
    // Any ancestor may hold the limit, and a container may see its own cgroup as the top one.
    for (std::string group = line.substr(std::min(line.find('/'), line.size()));;
         group.resize(group.rfind('/'))) {
      folders.push_back(cat(root, "/sys/fs/cgroup", version2 ? "" : cat('/', controller), group));
      if (group.empty()) break;
    }
  }
  return folders;
}

}  // namespace

int allowed_cpus() {
  cpu_set_t allowed;
  return ::sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : CPU_SETSIZE;
}

int usable_cpus(const std::string& root) {
  int64_t cpus = allowed_cpus();
  for (const std::string& folder : cgroup_folders("cpu", root)) {
    const auto read = [&](const char* file) {
      return std::string(trim(try_read_file(folder + file).value_or("")));
    };
    std::vector<std::string> words = split(read("/cpu.max"), ' ');
    if (words.size() != 2) words = {read("/cpu.cfs_quota_us"), read("/cpu.cfs_period_us")};
    const int64_t quota = parse_integer(words[0]).value_or(0);
    const int64_t period = parse_integer(words[1]).value_or(0);
    if (quota > 0 && period > 0) cpus = std::min(cpus, (quota - 1) / period + 1);
  }
  return static_cast<int>(cpus);
}

uint64_t memory_limit(const std::string& root) {
  uint64_t limit =
      kibibyte_field(try_read_file(root + "/proc/meminfo").value_or(""), "MemTotal:").value_or(UINT64_MAX);
  for (const std::string& folder : cgroup_folders("memory", root)) {
    for (const char* file : {"/memory.max", "/memory.limit_in_bytes"}) {
      if (const auto bytes = parse_integer(trim(try_read_file(folder + file).value_or(""))))
        limit = std::min<uint64_t>(limit, *bytes);
    }
  }
  return limit;
}

uint64_t memory_available() {
  return kibibyte_field(try_read_file("/proc/meminfo").value_or(""), "MemAvailable:").value_or(UINT64_MAX);
}

std::vector<MemoryRoom> memory_rooms(const std::string& root) {
  const std::string machine = try_read_file(root + "/proc/meminfo").value_or("");
  const uint64_t total = kibibyte_field(machine, "MemTotal:").value_or(UINT64_MAX);
  std::vector<MemoryRoom> rooms{{total, kibibyte_field(machine, "MemAvailable:").value_or(total)}};
  for (const std::string& folder : cgroup_folders("memory", root)) {
    const auto read = [&](const char* file) { return try_read_file(folder + file).value_or(""); };
    const bool version1 = try_read_file(folder + "/memory.limit_in_bytes").has_value();
    const auto limit = parse_integer(trim(read(version1 ? "/memory.limit_in_bytes" : "/memory.max")));
    if (!limit || static_cast<uint64_t>(*limit) >= total) continue;
    int64_t used =
        parse_integer(trim(read(version1 ? "/memory.usage_in_bytes" : "/memory.current"))).value_or(0);
    const std::string prefix = version1 ? "total_" : "";
    for (const std::string& line : split(read("/memory.stat"), '\n')) {
      const std::vector<std::string> words = split(line, ' ');
      if (words.size() == 2 && (words[0] == prefix + "active_file" || words[0] == prefix + "inactive_file"))
        used -= parse_integer(words[1]).value_or(0);
    }
    rooms.push_back(
        {static_cast<uint64_t>(*limit), static_cast<uint64_t>(std::max<int64_t>(*limit - used, 0))});
  }
  return rooms;
}

}  // namespace gradkeel
