// Who holds which GPU, and which of those a job wants. A waiting job's message comes from it.
// Pure functions, for any thread.
#pragma once

#include <string>
#include <vector>

#include "operator/admission/cluster.h"
#include "operator/layout/layout.h"
#include "operator/state/child.h"

namespace gradkeel::control {

struct Holder {
  std::string key;      // "namespace/name" of a job, or of a claim or pod that no job owns
  std::string job_uid;  // empty for those
  bool is_pod = false;

  bool operator==(const Holder&) const = default;
};

std::string namespace_of(const Holder& holder);

// "job first", or "a job in another namespace" for one outside `name_space`.
std::string name_for(const Holder& holder, const std::string& name_space);

struct Holding : WorkerGpus {
  Holder holder;
  int unnamed = 0;  // further GPUs, of which only the number is known
};

// The GPUs of a claim's allocation, in the order of the node's listing.
Holding holding_of(const Claim& claim, const Cluster& cluster);

// The GPUs that a job wants and that others hold, in its own namespace or in any other.
using GpuConflicts = std::vector<Holding>;

// An entry of `wanted` with no GPUs stands for all of its node's, and one with no node for every node.
GpuConflicts find_conflicts(const std::vector<WorkerGpus>& wanted, const std::vector<Holding>& holdings,
                            const std::string& job_uid);

// "GPUs 2, 3 of node-0 are held by job first", and so on. Holders outside `name_space` are not named.
std::string describe_conflicts(const GpuConflicts& conflicts, const std::string& name_space);

}  // namespace gradkeel::control
