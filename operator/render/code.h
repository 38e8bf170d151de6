// Brings a job's spec.code into its pods. A pure function, for any thread.
#pragma once

#include "operator/api/training_job.h"

namespace gradkeel::render {

// The install container gets the Secrets and unpacks them, into a volume that is the trainer's working folder
// unless it names another. `spec` is a pod's, with that container in it. Without code it stays as it is.
void add_code(const api::TrainingJob& job, Json& spec);

}  // namespace gradkeel::render
