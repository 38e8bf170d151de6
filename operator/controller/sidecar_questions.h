// What the operator keeps asking a job's sidecars, and how often. A SidecarPoller asks each question on its
// own threads.
#pragma once

#include "operator/controller/sidecar_poller.h"
#include "operator/decide/decide.h"

namespace gradkeel::control {

struct TrainingObservation {
  // During a delay, the sidecar's first message about it, so that the status does not change at every poll.
  std::optional<std::string> late_ranks;
  std::optional<Progress> progress;

  bool operator==(const TrainingObservation&) const = default;
};

// Which ranks keep the others waiting, and how far the job has come. It is news when a delay begins or ends,
// and when there is progress for the first time.
Question<TrainingObservation> training_question(Milliseconds period);

// The restarts that the coordinator of a job that restarts in place has decided. Every change is news. A job
// that is training is asked once in each `period`, and any other six times as often. The other member is
// asked only when the coordinator is silent, to tell one that is cut off from one that only the operator
// cannot reach.
Question<CoordinatorObservation> coordinator_question(Milliseconds period);

}  // namespace gradkeel::control
