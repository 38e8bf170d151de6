// What becomes of the containers beside a trainer once it has ended. They learn its exit code, get
// spec.finishTimeoutSeconds to finish, and are named if they are stopped. These are pure functions, for the
// reconcile threads.
#pragma once

#include "operator/decide/decide.h"

namespace gradkeel::control {

// When the pod is to be stopped, if its other containers have been given time. `status` is the decision's.
std::optional<Time> finish_deadline(const api::TrainingJob& job, const Observed& observed,
                                    const Status& status, const Pod& pod);

// The last step of a decision. It takes the pods that still have time out of those to stop. If the job would
// finish before they do, its end is put off, and kept in Status::pending_end.
void let_other_containers_finish(const render::ResolvedJob* resolved, const Observed& observed,
                                 Decision& decision);

// Names the containers that the decision stops, if there are any beside the trainers.
std::optional<std::string> describe_stopped_containers(const Decision& decision);

}  // namespace gradkeel::control
