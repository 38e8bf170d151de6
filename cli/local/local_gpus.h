// Lists this machine's GPUs, and chooses and claims a run's. `gradkeel run` and `gradkeel gpus` call these
// before the process has a second thread, because they may fork.
#pragma once

#include <functional>
#include <map>
#include <vector>

#include "cli/local/local_job.h"
#include "common/gpu/inventory.h"
#include "common/os/fd.h"

namespace gradkeel::cli {

// Every GPU, with the runs that have claimed it, and whether CUDA_VISIBLE_DEVICES and Slurm allow it.
gpu::Inventory list_gpus();

struct ClaimedGpus {
  // In rank order, and none for CPU ranks.
  std::vector<gpu::Device> of(int worker) const;

  std::map<int, std::vector<gpu::Device>> by_worker;
  std::vector<Fd> claims;
  std::vector<std::string> warnings;
};

// Chooses and claims the GPUs of one worker, or of all if `only_worker` is negative. It needs no driver
// if they have CPU ranks. Throws InvalidInput.
ClaimedGpus claim_gpus(const LocalJob& job, int only_worker);

// Likewise, but it takes its turn in the queue until the GPUs are idle, named ones too. It refuses only what
// no wait could bring. Between tries it calls `pause` with what it waits for. That may throw.
ClaimedGpus wait_for_gpus(const LocalJob& job, int only_worker,
                          const std::function<void(const std::string&)>& pause);

}  // namespace gradkeel::cli
