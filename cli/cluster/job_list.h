// The TrainingJobs of a namespace, as `gradkeel ls` shows them. The main thread calls it.
#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "cli/cluster/connection.h"

namespace gradkeel::cluster {

// Its texts are as the cluster has them, and not yet safe for a terminal.
struct JobSummary {
  std::string name;
  std::string name_space;
  std::string phase;
  std::string message;
  std::optional<std::chrono::system_clock::time_point> created;
  std::optional<std::chrono::system_clock::time_point> finished;
  int ranks = 0;
  int gpus = 0;
  int restarts = 0;
  std::vector<std::string> command;
};

// Oldest first. Throws InvalidInput if there is no cluster, and Error if it refuses.
std::vector<JobSummary> list_jobs(const Options& options);

}  // namespace gradkeel::cluster
