// Reads facts from a TrainingJob as the API server stores it. Unlike parse_job(), these take a job that is
// invalid, or that needs the chart's defaults. Pure functions, for any thread.
#pragma once

#include <cstdint>
#include <string>

#include "common/yaml/json.h"

namespace gradkeel::cluster {

// "Pending" until the operator has seen the job.
std::string phase_of(const Json& job);
bool has_finished(const Json& job);
int attempt_of(const Json& job);
bool restarts_in_place(const Json& job);

// Of an entry of spec.workers.
int64_t ranks_per_pod(const Json& entry);

// With all its replicas.
int most_ranks(const Json& job);

// What `gradkeel run` would have exited with: 0, the code of the rank that failed first, 2 for a job that is
// invalid, or else 1. The job has finished, and `pods` is the array of its pods.
int exit_code_of(const Json& job, const Json& pods);

}  // namespace gradkeel::cluster
