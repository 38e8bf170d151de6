#include "sidecar/protocol/memory_limit.h"

#include <algorithm>

#include "common/fd.h"
#include "common/text.h"

namespace gradkeel {

uint64_t memory_limit(const std::string& root) {
  const auto read = [&](const std::string& path) { return try_read_file(root + path).value_or(""); };
  uint64_t limit = kibibyte_field(read("/proc/meminfo"), "MemTotal:").value_or(UINT64_MAX);
  for (const std::string& line : split(read("/proc/self/cgroup"), '\n')) {
    const bool version2 = line.starts_with("0::");
    if (!version2 && line.find(":memory:") == std::string::npos) continue;
    // Any ancestor may hold the limit, and a container may see its own cgroup as the top one.
    for (std::string group = line.substr(std::min(line.find('/'), line.size()));;
         group.resize(group.rfind('/'))) {
      const std::string file = version2 ? cat("/sys/fs/cgroup", group, "/memory.max")
                                        : cat("/sys/fs/cgroup/memory", group, "/memory.limit_in_bytes");
      if (const auto bytes = parse_integer(trim(read(file)))) limit = std::min<uint64_t>(limit, *bytes);
      if (group.empty()) break;
    }
  }
  return limit;
}

}  // namespace gradkeel
