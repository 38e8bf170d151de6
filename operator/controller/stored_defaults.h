// Keeps the chart's jobDefaults in each new job's status, and says when they are why a job is refused. Any
// reconcile thread may call these, for the job that it works on.
#pragma once

#include <memory>

#include "operator/controller/children.h"

namespace gradkeel::control {

// Writes status.defaults if it is not what it should be, and returns the job as the API server then has it.
// Null if nothing had to be written. That happens before anything is made from the defaults, so that every
// pod of the job has the same, whichever operator makes it.
Json store_defaults(kube::Client& client, const Children& children, const Json& job,
                    const Json& charts_defaults);

// `job` itself if it has no defaults.
std::shared_ptr<const Json> with_stored_defaults(const std::shared_ptr<const Json>& job);

// Adds to the refusal of a job that has defaults whether it would be accepted without them. `own` is the job
// as it is stored. `resolved` is null if the refusal is the operator's own, and not the API server's.
void name_defaults(const std::shared_ptr<const Json>& own, const render::ResolvedJob* resolved,
                   Children& children, Refusal& refusal);

// Says so if the PriorityClass that a GPU job waits for is one that only its defaults name.
void name_default_class(const Json& own, GpuObservation& gpus);

}  // namespace gradkeel::control
