// status.progress: the report of the job's rank 0 that was stored last. Reconcile threads call these pure
// functions.
#pragma once

#include <optional>

#include "common/worker/progress.h"
#include "operator/state/time.h"

namespace gradkeel::control {

struct ProgressStatus {
  Progress reported;
  Time updated;
};

// Empty for a job that has reported nothing.
std::optional<ProgressStatus> read_progress_status(const Json& stored);

// It adds the text for kubectl's columns. A job that has finished has no time left.
Json write_progress_status(const ProgressStatus& status, bool has_finished);

}  // namespace gradkeel::control
