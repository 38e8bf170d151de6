#include "operator/render/worker_config.h"

namespace gradkeel::render {

WorkerConfig worker_config(const api::TrainingJob& job, RankMap ranks) {
  WorkerConfig config{.job_name = job.name,
                      .ranks = std::move(ranks),
                      .per_pod = job.per_pod,
                      .own_gpu_only = job.own_gpu_only,
                      .aggregates = job.aggregates,
                      .intercepts = job.intercepts,
                      .watches = job.watches,
                      .needs_mps = job.needs_mps,
                      .links = job.links,
                      .placement = job.placement,
                      .grace = std::chrono::seconds(job.grace_seconds()),
                      .start_timeout = std::chrono::seconds(job.start_timeout_seconds),
                      .hang_timeout = std::chrono::seconds(job.hang_timeout_seconds.value_or(0)),
                      .stall_timeout = std::chrono::seconds(job.stall_timeout_seconds.value_or(0))};
  if (job.restarts_in_place) {
    config.restarts_in_place = true;
    config.warm_standby = job.warm_standby;
    config.backoff_limit = job.backoff_limit;
    config.fatal_exit_codes = job.fatal_exit_codes;
  }
  return config;
}

}  // namespace gradkeel::render
