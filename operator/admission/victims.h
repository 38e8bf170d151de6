// Chooses what a job preempts, as a step of plan() and on its thread.
#pragma once

#include "operator/admission/gpu_pool.h"

namespace gradkeel::control {

// If the job's missing `pods` would then fit, shrinks and preempts admitted jobs of lower priority, and marks
// their GPUs as leaving. Otherwise it changes nothing and returns false. `line` is in the order of admission.
bool preempt_for(const PlannedJob& job, const std::vector<int>& pods, const std::vector<PlannedJob*>& line,
                 GpuPool& pool);

}  // namespace gradkeel::control
