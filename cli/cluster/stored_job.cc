#include "cli/cluster/stored_job.h"

#include <nlohmann/json.hpp>

#include "operator/state/child.h"
#include "operator/state/status.h"

namespace gradkeel::cluster {

std::string phase_of(const Json& job) {
  const std::string phase = text_at(job, {"status", "phase"});
  return phase.empty() ? "Pending" : phase;
}

bool has_finished(const Json& job) { return phase_of(job) == "Succeeded" || phase_of(job) == "Failed"; }

int attempt_of(const Json& job) { return static_cast<int>(integer_at(job, {"status", "attempt"})); }

// The strategy may be one of the chart's defaults, and then only the status shows it.
bool restarts_in_place(const Json& job) {
  return text_at(job, {"spec", "restartStrategy"}) == "InPlace" ||
         !at(job, {"status", "inPlace"}).is_null() ||
         (at(job, {"spec", "restartStrategy"}).is_null() &&
          text_at(job, {"status", "defaults", "spec", "restartStrategy"}) == "InPlace");
}

int64_t ranks_per_pod(const Json& entry) {
  return std::ssize(at(entry, {"gpus"})) + integer_at(entry, {"gpuCount"}) + integer_at(entry, {"cpuRanks"});
}

int most_ranks(const Json& job) {
  int64_t ranks = 0;
  for (const Json& entry : at(job, {"spec", "workers"}))
    ranks += ranks_per_pod(entry) * integer_at(entry, {"replicas"}, 1);
  return static_cast<int>(ranks);
}

int exit_code_of(const Json& job, const Json& pods) {
  const control::Status status = control::read_status(at(job, {"status"}));
  if (status.phase == control::Phase::kSucceeded) return 0;
  if (status.reason == control::Reason::kInvalid) return 2;
  if (status.reason == control::Reason::kDeadlineExceeded) return 1;
  std::optional<control::Failure> first;
  for (const Json& object : pods) {
    const control::Pod pod = control::summarize_pod(object);
    const bool is_of_last_attempt =
        status.in_place ? pod.exit && pod.exit->end : pod.attempt == status.attempt;
    if (is_of_last_attempt && pod.failure && (!first || *pod.failure < *first)) first = pod.failure;
  }
  return first && first->exit_code > 0 ? first->exit_code : 1;
}

}  // namespace gradkeel::cluster
