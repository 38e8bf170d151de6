#include "cli/cluster/job_list.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "cli/cluster/stored_job.h"
#include "operator/api/training_job.h"
#include "operator/kube/timestamp.h"

namespace gradkeel::cluster {
namespace {

JobSummary summarize_job(const Json& job) {
  const Json& status = at(job, {"status"});
  JobSummary summary{.name = text_at(job, {"metadata", "name"}),
                     .name_space = text_at(job, {"metadata", "namespace"}),
                     .phase = phase_of(job),
                     .message = text_at(status, {"message"}),
                     .created = kube::parse_timestamp(text_at(job, {"metadata", "creationTimestamp"})),
                     .finished = kube::parse_timestamp(text_at(status, {"completionTime"})),
                     .ranks = static_cast<int>(integer_at(status, {"worldSize"}, most_ranks(job))),
                     .restarts = static_cast<int>(integer_at(status, {"restarts"}))};
  for (const Json& worker : at(job, {"spec", "workers"})) {
    if (!worker.contains("cpuRanks"))
      summary.gpus += static_cast<int>(ranks_per_pod(worker) * integer_at(worker, {"replicas"}, 1));
  }
  summary.gpus = std::min(summary.gpus, summary.ranks);  // an elastic job may run with fewer pods
  if (const Json& containers = at(job, {"spec", "template", "spec", "containers"}); !containers.empty())
    summary.command = api::command_of(containers.front());
  return summary;
}

}  // namespace

std::vector<JobSummary> list_jobs(const Options& options) {
  const Json jobs = Connection(options).list_jobs();
  std::vector<JobSummary> summaries;
  summaries.reserve(jobs.size());
  for (const Json& job : jobs) summaries.push_back(summarize_job(job));
  std::ranges::stable_sort(summaries, {}, &JobSummary::created);
  return summaries;
}

}  // namespace gradkeel::cluster
