#include "trainer/launcher/output_filters.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <thread>

#include "common/text/text.h"
#include "trainer/launcher/process_tree.h"

namespace gradkeel {
namespace {

constexpr auto kTimeForLastLines = 250ms;

// Other than the launcher's own input, which rank 0 and its children inherit.
bool reads_pipe(pid_t process) {
  struct stat input{};
  struct stat own{};
  if (::stat(cat("/proc/", process, "/fd/0").c_str(), &input) != 0 || !S_ISFIFO(input.st_mode)) return false;
  return ::fstat(STDIN_FILENO, &own) != 0 || own.st_dev != input.st_dev || own.st_ino != input.st_ino;
}

// A shell does not wait for the child that it forks for `>(tee log)`, which may have yet to set up its input.
bool is_busy_shell(pid_t process) {
  std::error_code gone;
  if (!std::filesystem::read_symlink(cat("/proc/", process, "/exe"), gone).native().ends_with("sh"))
    return false;
  const std::string stat = try_read_file(cat("/proc/", process, "/stat")).value_or("");
  const std::string state = stat.substr(stat.rfind(')') + 1, 2);
  return state == " R" || state == " D";
}

// In this order, so that a shell which becomes a filter between the two checks passes one of them.
bool may_be_filter(pid_t process) { return is_busy_shell(process) || reads_pipe(process); }

}  // namespace

void OutputFilters::signal_all_but_filters(const std::vector<Group>& groups, int signal) {
  std::map<pid_t, std::vector<pid_t>> members;
  if (!groups.empty() && signal != SIGKILL && signal != SIGSTOP && signal != SIGCONT) {
    for (const pid_t process : children_.rank_descendants()) members[::getpgid(process)].push_back(process);
    spared_.clear();
  }
  for (const Group& group : groups) {
    std::vector<pid_t>& others = members[group.id];
    const size_t filters = std::erase_if(others, [&](pid_t process) {
      const bool is_filter =
          group.has_rank ? process != group.id && process_name(process) == "tee" && reads_pipe(process)
                         : may_be_filter(process);
      if (is_filter) spared_.insert(process);
      return is_filter;
    });
    if (filters == 0) others = {-group.id};  // which also reaches a child that is forked just now
    for (const pid_t process : others) ::kill(process, signal);
  }
}

bool OutputFilters::has_other_member(const std::vector<Group>& groups) const {
  if (groups.empty() || spared_.empty()) return !groups.empty();
  return std::ranges::any_of(children_.rank_descendants(), [&](pid_t process) {
    return !spared_.contains(process) && std::ranges::count(groups, ::getpgid(process), &Group::id) > 0;
  });
}

void OutputFilters::await_last_lines(pid_t group) {
  const auto is_its_filter = [&](pid_t process) {
    return ::getpgid(process) == group && may_be_filter(process);
  };
  const Deadline deadline = Clock::now() + kTimeForLastLines;
  while (Clock::now() < deadline && ::kill(-group, 0) == 0 &&
         std::ranges::any_of(children_.rank_descendants(), is_its_filter)) {
    children_.output().forward_ready();
    std::this_thread::sleep_for(2ms);
  }
}

std::optional<pid_t> OutputFilters::kill_all_else() {
  const std::vector<pid_t> left = children_.rank_descendants();
  std::vector<pid_t> filters;
  std::ranges::copy_if(left, std::back_inserter(filters), may_be_filter);
  if (filters.empty()) return std::nullopt;
  // A filter's own children are part of it.
  for (const pid_t process : descendants(filters)) {
    if (std::ranges::count(left, process) > 0) ::kill(process, SIGKILL);
  }
  return filters.front();
}

}  // namespace gradkeel
