// The output of a TrainingJob's ranks, for `gradkeel logs`. The main thread calls it. While it follows a job,
// `write` is called from other threads, one at a time.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "cli/cluster/connection.h"

namespace gradkeel::cluster {

struct LogRequest {
  std::string name;
  int rank = -1;     // -1: all, each line with its prefix
  int attempt = -1;  // -1: the latest, and with `follow` those after it
  bool follow = false;
};

// `write` takes whole lines, and returns false once nobody reads them. Throws InvalidInput if there is no
// such cluster, job, rank or attempt, and Error if a log cannot be read.
void print_logs(const Options& options, const LogRequest& request,
                const std::function<bool(std::string_view)>& write);

}  // namespace gradkeel::cluster
