// Which GPU jobs may run, which wait, and which must make way: one pure function of the nodes, the GPUs in
// use and the jobs. JobQueue calls it on the admission thread. docs/scheduling.md has the rules.
//
// It only counts. It notes nodes on which a job's pods would fit, but the scheduler places them, and the next
// plan starts from where they went.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "operator/admission/admission.h"
#include "operator/admission/cluster.h"
#include "operator/admission/gpu_holders.h"
#include "operator/admission/gpu_request.h"

namespace gradkeel::control {

// The GPUs of one pod or claim.
struct GpuUse : Holding {
  int count() const { return static_cast<int>(gpus.size()) + unnamed; }

  std::string pod;
  bool is_foreign = false;      // it is nothing that admission orders, and may last for ever
  std::optional<int> priority;  // of a foreign pod that the scheduler may preempt
};

// One of a job's present pods that has a node.
struct PlacedPod {
  std::string name;
  int entry = 0;
  std::string node;
  bool has_ended = false;

  bool operator==(const PlacedPod&) const = default;
};

struct JobPlan {
  Admission admission;
  // The entry and the node of each admitted pod: where it is, or else where it was counted.
  std::vector<std::pair<int, std::string>> nodes;
  std::map<std::string, int> freed;  // by node: the GPUs that it has preempted for, and waits to take
  // The entries whose pods without a node may exclude nodes. A pod keeps what an earlier plan gave it.
  std::set<int> excluding_entries;
};

struct QueuedJob {
  Holder holder;
  std::shared_ptr<const GpuRequest> request;
  Time created;
  int64_t sequence = 0;
  int priority = 0;
  bool may_preempt = true;
  bool lacks_class = false;
  std::optional<Time> refused_time;  // see QueueStatus
  bool gives_way = false;            // since that was lately

  std::vector<PlacedPod> placed;
  bool may_make_pods = false;     // it has been admitted, and its status does not yet say otherwise
  bool keeps_pods = false;        // it has run in place, so it keeps the rest while it lacks a pod
  bool is_being_placed = false;   // the scheduler is about to decide on its other pods
  bool surplus_is_stuck = false;  // pods beyond its minimum have been without a node for long
  JobPlan last;
};

// One for each job, in the same order. A use that is not foreign, and is none of a job's placed pods, is
// taken to end soon.
std::vector<JobPlan> plan(const Cluster& cluster, std::vector<GpuUse> uses,
                          const std::vector<const QueuedJob*>& jobs);

}  // namespace gradkeel::control
