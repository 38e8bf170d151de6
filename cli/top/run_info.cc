#include "cli/top/run_info.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <nlohmann/json.hpp>

#include "common/error/error.h"
#include "common/text/text.h"
#include "common/yaml/json.h"

namespace gradkeel::top {
namespace {

namespace fs = std::filesystem;

constexpr const char* kFileName = "gradkeel-run";

// Processes come and go meanwhile.
std::vector<fs::path> entries_in(const fs::path& folder) {
  std::vector<fs::path> paths;
  std::error_code gone;
  for (fs::directory_iterator entry(folder, gone); !gone && entry != fs::directory_iterator();
       entry.increment(gone))
    paths.push_back(entry->path());
  return paths;
}

bool is_own_process(const fs::path& folder) {
  struct stat status{};
  return parse_integer(folder.filename().string()) && ::stat(folder.c_str(), &status) == 0 &&
         status.st_uid == ::geteuid();
}

// The ports of a run in another network namespace, as in a container, are not this one's.
bool shares_network(const fs::path& process) {
  std::error_code gone;
  return fs::read_symlink(process / "ns/net", gone) == fs::read_symlink("/proc/self/ns/net", gone);
}

}  // namespace

Fd publish_run(const RunInfo& run) {
  Fd file = Fd::checked(::memfd_create(kFileName, MFD_CLOEXEC), "cannot announce the run");
  const Json text = {{"pid", run.pid},
                     {"job", run.job},
                     {"ports", run.metrics_ports},
                     {"name", run.name},
                     {"socket", run.socket_path}};
  if (!write_all(file.get(), to_text(text))) throw_errno("cannot announce the run");
  return file;
}

std::vector<RunInfo> find_runs() {
  std::map<pid_t, RunInfo> by_pid;
  for (const fs::path& process : entries_in("/proc")) {
    if (!is_own_process(process) || try_read_file(process / "comm") != "gradkeel\n" ||
        !shares_network(process))
      continue;
    for (const fs::path& file : entries_in(process / "fd")) {
      std::error_code gone;
      if (!fs::read_symlink(file, gone).string().starts_with(cat("/memfd:", kFileName))) continue;
      const Json text = Json::parse(try_read_file(file).value_or(""), nullptr, false);
      if (!text.is_object()) continue;  // still being written
      const pid_t pid = text.at("pid");
      by_pid[pid] = {pid, text.at("job"), text.at("ports").get<std::map<int, int>>(), text_at(text, {"name"}),
                     text_at(text, {"socket"})};
    }
  }
  std::vector<RunInfo> runs;
  runs.reserve(by_pid.size());
  for (auto& [pid, run] : by_pid) runs.push_back(std::move(run));
  return runs;
}

}  // namespace gradkeel::top
