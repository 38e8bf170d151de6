// Runs a job's workers on this machine, and restarts them as the operator would. `gradkeel run` calls it
// last. The process must have no other thread, since each attempt is supervised in a forked child.
#pragma once

#include <string>

#include "cli/local/local_gpus.h"
#include "cli/local/local_job.h"
#include "cli/local/run_recorder.h"

namespace gradkeel::cli {

// Which of the job's workers run here: all of them, or one that meets the others at `master`.
struct WorkerSelection {
  int worker = -1;     // negative: all
  std::string master;  // HOST[:PORT] of worker 0
};

// Returns the exit code. Every attempt runs on the same GPUs.
int run_job(const LocalJob& job, const ClaimedGpus& claimed, const WorkerSelection& selection,
            RunRecorder& recorder);

}  // namespace gradkeel::cli
