// The steps of decide() for pods that cannot start, as with a bad image or a missing Secret
// or volume. A pod that is only slow, since it pulls an image or runs an init container, is not one of them.
// Pure functions, on decide()'s thread.
#pragma once

#include "operator/decide/step.h"

namespace gradkeel::control {

// Kubernetes reports an error that keeps its trainer from starting, and no lost node is the cause.
bool cannot_start(const Step& step, const Pod* pod);

// Whether that pod has made no progress for startTimeoutSeconds. If not, the job is reconciled by then.
bool is_past_start_timeout(const Step& step, const Pod& pod);

// Requeues the job because of that pod.
void requeue_for_start_error(const Step& step, const Pod& pod);

// Under Recreate. As when ranks give up on a worker, it counts as a failure if other trainers have started.
bool requeue_if_cannot_start(const Step& step);

// After the other steps: a job that waits in line after it was requeued still says why it was.
void mention_requeue_cause(Status& status);

// Gives a job whose Secret has been deleted another, under a new name. No pod is made until the status has
// that name.
bool replace_secret(const Step& step);

// Pods that read the job's deleted Secret could not talk to pods that read a new one. So a new one is made
// only for a whole set of pods, and a job that needs it gives up the pods it has. That counts as no failure.
bool replace_pods_for_secret(const Step& step);

// Gives up the pods, none of which has a node, if `auto` has changed its choice of allocation for the job.
bool follow_new_allocation(const Step& step);

}  // namespace gradkeel::control
