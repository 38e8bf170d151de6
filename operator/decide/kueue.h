// The steps of decide() that follow Kueue. Kueue stops a workload by deleting its pods, and new pods would be
// a new workload, with nothing of the old one's state. So the job's status carries that state over. Pure
// functions, on decide()'s thread.
#pragma once

#include "operator/decide/step.h"

namespace gradkeel::control {

// Suspends a job whose workload has been deactivated, until its spec changes.
bool follow_deactivation(const Step& step);

// After the other steps: counts the time for which pods were admitted, and lets those that have their GPUs
// go.
void follow_kueue_admission(const Step& step);

// How much of its maximum execution time a pod that is made now has already lost.
int64_t executed_seconds(const api::TrainingJob& job, const Status& status, Time now);

}  // namespace gradkeel::control
