// How `gradkeel logs` and `stacks` find what a name stands for: a run of this user's, or else a TrainingJob.
// They call these on the main thread.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "cli/cluster/connection.h"
#include "cli/records/store.h"

namespace gradkeel::cli {

// The run of that name, or else the latest of those called NAME-1, NAME-2 and so on, unless that has ended
// and there is a TrainingJob of the name. Empty if there is none, or if the flags name a cluster. Throws
// InvalidInput for a name that nothing can have, and for a damaged record.
std::optional<records::StoredRun> find_recorded_run(const std::string& name, const cluster::Options& options);

// Calls `use_job` if the flags name a cluster, or the usual one has a job of that name. Otherwise the
// InvalidInput says that no run has that name either.
void try_on_cluster(const std::string& name, const cluster::Options& options,
                    const std::function<void()>& use_job);

}  // namespace gradkeel::cli
