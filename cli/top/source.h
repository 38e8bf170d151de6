// Where `gradkeel top` gets a job's metrics: local runs and URLs (local.cc), or a cluster (cluster.cc).
// The main thread calls a Source. scrape() runs the fetches on threads of its own, and joins them.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "cli/cluster/connection.h"
#include "cli/top/job_metrics.h"

namespace gradkeel::top {

// Reads one job's metrics anew at each call. Throws Error if it cannot even tell the job's state.
using Source = std::function<JobMetrics()>;

inline constexpr std::chrono::seconds kScrapeTimeout{5};

struct ScrapeTarget {
  std::string name;
  std::function<std::string()> fetch;  // its metrics' text; throws Error
};

// Fetches several at a time. One that fails is listed as unreachable.
void scrape(const std::vector<ScrapeTarget>& targets, JobMetrics& metrics);

// This user's runs on this machine: those with that name or process id, or all if it is empty.
std::vector<Source> local_sources(const std::string& wanted);

// One sidecar's, as in GRADKEEL_METRICS_URL.
Source url_source(const std::string& url);

// The job of that name, or the namespace's unfinished ones if it is empty. Throws if there is none.
std::vector<Source> cluster_sources(const cluster::Options& choice, const std::string& wanted);

}  // namespace gradkeel::top
