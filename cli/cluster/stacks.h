// The stacks of a TrainingJob's ranks, for `gradkeel stacks`, on its main thread. It runs the launcher of one
// of the job's pods through `kubectl exec`, so the cluster decides who may see them, and no port gives them
// out.
#pragma once

#include <string>

#include "cli/cluster/connection.h"

namespace gradkeel::cluster {

// As read_job_stacks() gives them. Throws InvalidInput if there is no such job, no running pod or no kubectl,
// and Error if no pod answers.
std::string read_stacks(const Options& options, const std::string& name);

}  // namespace gradkeel::cluster
