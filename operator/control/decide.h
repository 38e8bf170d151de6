#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "operator/control/child.h"
#include "operator/control/status.h"
#include "operator/render/render.h"

namespace gradkeel::control {

// Why a job's children cannot be made.
struct Refusal {
  bool final = false;  // trying again cannot help
  std::string message;
};

// What the allocator has found out for a job.
struct GpuNews {
  std::optional<Assignment> assignment;   // to be stored
  std::string wait;                       // why it cannot have its GPUs, or a pod its node
  std::map<int, std::vector<Gpu>> found;  // by worker: what the pods turned out to get
};

struct Observed {
  Status status;
  bool has_service = false;  // it is made after the Secret, which the operator may not read
  std::vector<Pod> pods;     // the job's own
  std::optional<Refusal> refusal;
  GpuNews gpus;
};

struct Decision {
  Status status;
  bool create_service = false;   // and the Secret
  std::vector<int> create_pods;  // by worker
  std::vector<Pod> stop_pods;    // these keep their logs
  std::vector<Pod> delete_pods;  // these have none
};

// Null where there is none.
using PodsByWorker = std::vector<const Pod*>;
PodsByWorker by_worker(const render::Blueprint& blueprint, const std::vector<Pod>& pods);

// What should be done for a job, from its present state alone. The blueprint is null for a job that is
// not valid, and the refusal then says why.
Decision decide(const render::Blueprint* blueprint, const Observed& observed);

}  // namespace gradkeel::control
