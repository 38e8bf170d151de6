#include "operator/decide/progress.h"

#include <algorithm>

namespace gradkeel::control {
namespace {

constexpr int kPausesPerSpan = 10;

std::optional<Progress> latest_progress(const Observed& observed) {
  for (const Pod& pod : observed.pods) {
    if (pod.final_progress && (observed.status.in_place || pod.attempt == observed.status.attempt))
      return pod.final_progress;
  }
  return observed.status.finished() ? std::nullopt : observed.progress;
}

// A tenth of the time that the job had run, or had left if that is less. People watch a job's start and end.
Seconds pause_after(const ProgressStatus& stored, const Status& status) {
  Seconds span = stored.updated - status.start_time.value_or(stored.updated);
  if (const std::optional<int64_t> left = stored.reported.seconds_left())
    span = std::min(span, Seconds(*left));
  return std::clamp(span / kPausesPerSpan, kShortestProgressPause, kLongestProgressPause);
}

}  // namespace

void follow_progress(const Observed& observed, Decision& decision) {
  Status& status = decision.status;
  std::optional<Progress> latest = latest_progress(observed);
  if (!latest || observed.status.phase == Phase::kFailed) return;
  std::optional<ProgressStatus>& stored = status.progress;
  // A new pod's sidecar knows no pace until it has seen two steps.
  if (stored && latest->seconds_per_step <= 0) latest->seconds_per_step = stored->reported.seconds_per_step;

  const bool is_written_anyway = status.phase != observed.status.phase;
  // A job that restarts in place succeeds with the first pod that ends, and that of rank 0 may follow.
  const bool is_due =
      !stored || observed.status.finished() || observed.now >= stored->updated + pause_after(*stored, status);
  if ((is_due || is_written_anyway) && (!stored || stored->reported != *latest))
    stored = {*latest, observed.now};
  if (status.phase != Phase::kRunning) return;
  // The poller does not queue a job for each new step.
  const Time due = stored->updated + pause_after(*stored, status);
  decision.reconcile_by(due > observed.now ? due : observed.now + kShortestProgressPause);
}

}  // namespace gradkeel::control
