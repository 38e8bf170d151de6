#pragma once

#include <string>
#include <vector>

#include "common/clock.h"
#include "common/process.h"
#include "common/rank_map.h"

namespace gradkeel::cli {

// What of a job can run without a cluster.
struct LocalJob {
  std::string name;
  RankMap ranks{{1}};
  bool per_pod = false;
  int master_port = 0;
  Milliseconds grace = 30s;
  Command command;
  Environment sidecar_environment;
  std::vector<std::string> warnings;  // of what only a cluster can supply
};

// The one TrainingJob in a file's text, with its variables on top of `inherited`. Throws InvalidInput.
LocalJob read_local_job(const std::string& text, const std::string& source, const Environment& inherited);

}  // namespace gradkeel::cli
