// LocalJob: the part of a TrainingJob that can run without a cluster. `gradkeel run` makes one, on its main
// thread, from a file or from flags. Whatever else the job asks for is named in a warning.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "common/gpu/choice.h"
#include "common/os/clock.h"
#include "common/os/process.h"
#include "common/worker/config.h"
#include "operator/api/training_job.h"

namespace gradkeel::cli {

struct LocalJob {
  WorkerConfig config;                       // the settings that all its workers share
  std::map<int, gpu::Request> gpu_requests;  // by worker, for those that have GPU ranks
  std::vector<std::string> gpu_nodes;        // the nodes on which the job names GPUs
  int master_port = 0;
  int backoff_limit = 0;
  std::vector<int> fatal_exit_codes;
  Milliseconds active_deadline{-1};  // negative: none
  std::string spec_text;             // a job file's spec, which must be the same on every machine
  Command command;
  bool passes_local_rank = false;  // as an argument of the command
  Environment sidecar_environment;
  std::vector<std::string> warnings;
};

// The job's variables go on top of `inherited`, and $(NAME) is expanded as a kubelet would. The rank
// variables become placeholders. The sidecar also gets the trainer's variables for NCCL and MPS.
LocalJob make_local_job(const api::TrainingJob& job, const Environment& inherited);

}  // namespace gradkeel::cli
