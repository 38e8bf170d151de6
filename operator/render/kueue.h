// What a pod needs in order to be queued by Kueue's pod integration. A job is queued if it, or its template,
// has Kueue's queue label. These are pure functions, for any thread.
#pragma once

#include "operator/render/render.h"

namespace gradkeel::render {

// Under direct allocation, it keeps a queued pod from its node until the operator has found its GPUs free.
inline constexpr const char* kGpuGate = "gradkeel.io/gpus";

bool is_queued_by_kueue(const api::TrainingJob& job);

// The job's maximum execution time. Empty if it has none, or one that Kueue will refuse.
std::optional<int64_t> max_execution_seconds(const api::TrainingJob& job);

// Copies Kueue's labels from the job, and makes each attempt's pods one of Kueue's pod groups.
void label_for_kueue(const ResolvedJob& resolved, int worker, Json& pod_metadata);

}  // namespace gradkeel::render
