// The first step of plan(): enters in the pool the GPUs that pods have, and those that admitted jobs keep.
#pragma once

#include "operator/admission/gpu_pool.h"

namespace gradkeel::control {

void count_uses(GpuPool& pool, std::vector<PlannedJob>& jobs, std::vector<GpuUse> uses);

// An admitted job keeps its GPUs while its pods are being made or replaced.
void keep_own_nodes(GpuPool& pool, PlannedJob& job);

// Frees what was counted for the job's pods that have no node.
void give_back_unplaced(GpuPool& pool, PlannedJob& job);

}  // namespace gradkeel::control
