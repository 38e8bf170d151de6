// How `gradkeel top` finds local runs. Each attempt's supervisor keeps a memfd open, which only its user can
// reach through /proc. So no folder has to be agreed on, and nothing is left behind however the run ends.
// The functions keep no state, and any thread may call them.
#pragma once

#include <sys/types.h>

#include <map>
#include <string>
#include <vector>

#include "common/os/fd.h"

namespace gradkeel::top {

struct RunInfo {
  pid_t pid = 0;  // the process that the user started
  std::string job;
  std::map<int, int> metrics_ports;  // by worker
  std::string name;                  // of its record, if it has one
  std::string socket_path;           // of one of its sidecars

  bool operator==(const RunInfo&) const = default;
};

// The run can be found for as long as the result is open.
Fd publish_run(const RunInfo& run);

// This user's runs, in the order of their process ids.
std::vector<RunInfo> find_runs();

}  // namespace gradkeel::top
