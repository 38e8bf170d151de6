#include "operator/decide/kueue.h"

#include <algorithm>

#include "common/text/text.h"
#include "operator/render/kueue.h"

namespace gradkeel::control {
namespace {

std::optional<std::string> find_deactivation(const Step& step) {
  for (const Pod* pod : step.pods) {
    if (pod != nullptr && pod->deactivation) return pod->deactivation;
  }
  return step.observed.deactivation;
}

int64_t seconds_admitted(const KueueStatus& kueue, Time now) {
  return std::max<int64_t>((now - kueue.admitted_time.value_or(now)).count(), 0);
}

}  // namespace

bool follow_deactivation(const Step& step) {
  Status& status = step.status;
  if (status.kueue.deactivated_generation) {
    if (status.kueue.deactivated_generation == status.observed_generation && !step.job.suspend) return true;
    status.kueue.deactivated_generation.reset();
    return false;
  }
  const std::optional<std::string> why = find_deactivation(step);
  if (!why || step.job.suspend) return false;
  api::TrainingJob suspended = step.job;
  suspended.suspend = true;
  follow_suspend({step.resolved, suspended, step.observed, step.pods, step.decision, status});
  // Kueue too starts counting anew after a deactivation.
  status.kueue = {.deactivated_generation = status.observed_generation};
  status.enter(Phase::kSuspended, Reason::kDeactivated,
               cat("Kueue has stopped the job: ", *why,
                   "; to queue it again, set spec.suspend to true and then to false"));
  return true;
}

void follow_kueue_admission(const Step& step) {
  Status& status = step.status;
  const bool has_given_up_pods =
      status.finished() ||
      (status.in_place ? status.in_place->pods.empty() : status.attempt != step.observed.status.attempt);
  if (has_given_up_pods) {
    status.kueue.executed_seconds += seconds_admitted(status.kueue, step.observed.now);
    status.kueue.admitted_time.reset();
    return;
  }
  bool is_admitted = false;
  for (const Pod* pod : step.pods) {
    if (pod == nullptr) continue;
    is_admitted = is_admitted || !pod->gated || pod->awaits_gpus;
    if (pod->awaits_gpus && !pod->deletion_deadline && step.observed.gpus.may_ungate)
      step.decision.ungate_pods.push_back(*pod);
  }
  if (is_admitted && !status.kueue.admitted_time && render::max_execution_seconds(step.job))
    status.kueue.admitted_time = step.observed.now;
}

int64_t executed_seconds(const api::TrainingJob& job, const Status& status, Time now) {
  // A replacement joins its group's workload, whose time is running, and must have the label of the others.
  return status.kueue.executed_seconds +
         (render::is_kueue_group(job) ? 0 : seconds_admitted(status.kueue, now));
}

}  // namespace gradkeel::control
