// OutputFilters: keeps alive the processes through which a rank's output passes, such as the `tee` of
// `exec > >(tee log)`, until they have passed on its last lines. A filter ends by itself once its input does.
//
// Any process of a rank that reads a pipe may be one, as /proc shows. The Supervisor calls it, on its thread.
#pragma once

#include <optional>
#include <set>
#include <vector>

#include "trainer/launcher/children.h"

namespace gradkeel {

class OutputFilters {
 public:
  // A rank's process group.
  struct Group {
    pid_t id = 0;
    bool has_rank = false;  // the process that the launcher started still runs
  };

  explicit OutputFilters(Children& children) : children_(children) {}

  // While a rank runs, only `tee` is spared, since its trainer may read a pipe too. No process is spared
  // SIGKILL, SIGSTOP or SIGCONT.
  void signal_all_but_filters(const std::vector<Group>& groups, int signal);

  // Whether any of the groups has a process that was not spared.
  bool has_other_member(const std::vector<Group>& groups) const;

  // For the report of a rank's failure: forwards output until the group's filters have ended, for a moment at
  // most.
  void await_last_lines(pid_t group);

  // Once all ranks have exited, kills whatever else they have left, which may keep a filter's input open.
  // Returns a filter, if any is left.
  std::optional<pid_t> kill_all_else();

 private:
  Children& children_;
  std::set<pid_t> spared_;
};

}  // namespace gradkeel
