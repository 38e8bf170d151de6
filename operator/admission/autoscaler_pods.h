// Decides which of the pods that are not admitted an autoscaler gets to see, as a step of plan().
#pragma once

#include "operator/admission/gpu_pool.h"

namespace gradkeel::control {

// Pods that are not admitted stay off every present node. Otherwise they would take GPUs out of turn, and
// the scheduler would preempt single pods for them. `is_any_waiting` says whether GPUs are kept for some job.
void show_to_autoscaler(const std::vector<PlannedJob*>& line, const GpuPool& pool, bool is_any_waiting);

}  // namespace gradkeel::control
