// The processes that a worker runs: their commands, and the environment that tells each rank its place in the
// job. The launcher and `gradkeel run` hand them to the Supervisor, on the main thread. Nothing here starts a
// process.
#pragma once

#include <string>
#include <vector>

#include "common/gpu/device.h"
#include "common/os/process.h"
#include "common/worker/config.h"

namespace gradkeel {

struct Child {
  std::string name;  // "rank 3": it prefixes the output, and names the child in errors
  Command command;
  bool reads_input = false;
  int worker = -1;
  int first_rank = -1;  // the rank that it is, or under perPod the first that it starts
  int ranks = 0;
  std::string location;  // " (node a, GPU-1f)"
  bool has_gpu = false;
  int place = 0;  // among the launcher's ranks: unlike the rest, the same in every attempt
};

// What a launcher finds out about its worker at run time, and so is not in the WorkerConfig.
struct WorkerRuntime {
  std::string node;  // empty: messages do not name it
  int metrics_port = 0;
  std::string prefix;             // the folder that holds gradkeel's lib/ and python/
  bool shares_machine = false;    // with other workers, whose ranks compete for the cores too
  std::vector<gpu::Device> gpus;  // in rank order; none for CPU ranks

  std::string run_id;  // the same in every worker and attempt of the job
  int64_t max_restarts = 0;
  bool passes_local_rank = false;  // as an argument
};

std::string metrics_url(int port);

// Adds what all of a worker's processes need to find gradkeel and their sidecar, and removes the job's
// secret.
Environment worker_environment(const WorkerConfig& config, const WorkerRuntime& runtime,
                               Environment environment);

// The processes that a worker runs, each with its place in the job added to the command's environment,
// and filled into its placeholders.
std::vector<Child> rank_processes(const WorkerConfig& config, const WorkerRuntime& runtime, Command command);

// The worker's sidecar, for a launcher that starts it. `arguments` follow the program's name.
Command sidecar_command(std::vector<std::string> arguments, Environment environment);
Command sidecar_command(const WorkerConfig& config, Environment environment);

}  // namespace gradkeel
