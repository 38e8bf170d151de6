// What to do for a job: decide() turns its spec, status, children and the time into a new status and a list
// of actions. It is pure, and reads no clock. The controller gathers the input and applies the result, on its
// reconcile threads. Deciding again from the same input gives the same result, so a crash at any point is
// safe.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "operator/admission/admission.h"
#include "operator/admission/retry_order.h"
#include "operator/render/render.h"
#include "operator/state/child.h"
#include "operator/state/status.h"

namespace gradkeel::control {

// Why a job's children cannot be made.
struct Refusal {
  bool final = false;  // trying again cannot help
  std::string message;
  bool by_quota = false;
  bool counts_ended_pods = false;  // that quota does: it is on count/pods
};

// What the GPU allocator has found for a job.
struct GpuObservation {
  std::optional<Assignment> assignment;     // to be stored
  std::optional<std::string> wait_message;  // why it cannot have its GPUs, or a pod its node
  std::map<int, std::vector<Gpu>> found;    // by worker: what the pods turned out to get
  std::optional<Admission> admission;       // of a job that is, or has been, in the operator's line
  int64_t sequence = 0;                     // to be stored in status.queue, if that has none
  bool may_ungate = false;                  // under direct, Kueue has admitted the job and its GPUs are free
  bool is_undecided = false;                // admission has yet to consider the job, and will queue it then
};

// What has come of asking the first member of a job that restarts in place. All is unset until it is known.
struct CoordinatorObservation {
  bool has_answered() const { return report || has_no_list; }

  std::optional<RestartStatus> report;
  bool has_no_list = false;
  bool is_silent = false;   // it does not answer
  bool is_cut_off = false;  // and another member says that it has no coordinator

  bool operator==(const CoordinatorObservation&) const = default;
};

// What is known of the job's Secret. The operator may not read it, and asks only when a pod needs it.
enum class SecretState : uint8_t { kUnknown, kPresent, kDeleted };

struct Observed {
  Status status;
  Time now;
  bool suspend = false;                 // read apart from the spec, like the next
  std::optional<Seconds> time_to_live;  // read apart from the spec, since an invalid job has one too
  bool has_service = false;             // it is made after the Secret, which the operator may not read
  SecretState secret = SecretState::kUnknown;
  std::optional<std::string> deactivation;  // Kueue's message, from the events of a pod that has gone
  std::vector<Pod> pods;                    // the job's own, of every attempt
  std::vector<Claim> claims;
  std::set<std::string> lost_nodes;  // among those of its pods that have not ended
  std::optional<Refusal> refusal;
  GpuObservation gpus;
  std::optional<render::PortRange> host_ports;  // to be stored
  RetryPriority retry_priority;
  std::optional<std::string> late_ranks;  // a sidecar's message about ranks that keep others waiting
  std::optional<Progress> progress;       // the latest answer of rank 0's sidecar
  CoordinatorObservation coordinator;
  std::optional<std::string> list_refusal;  // why the API server does not let it have its list
};

struct JobEvent {
  bool is_warning = false;
  std::string reason;
  std::string message;
};

struct Decision {
  void reconcile_by(Time time) { next_reconcile = std::min(next_reconcile.value_or(time), time); }

  Status status;
  bool create_service = false;                             // and the Secret, if the job has no pods
  bool create_next_secret = false;                         // which the new status names
  std::vector<int> create_pods;                            // by worker
  std::optional<std::pair<Pod, MemberList>> give_members;  // only ever a list that has been stored
  // These wait until the status has been stored.
  std::vector<JobEvent> events;     // beyond what its reason tells
  std::vector<Pod> stop_pods;       // they keep their logs
  std::vector<Pod> announce_exits;  // of their trainers, to their other containers
  std::vector<Pod> ungate_pods;
  std::vector<Pod> delete_pods;
  std::vector<Claim> delete_claims;
  bool delete_job = false;
  std::optional<Time> next_reconcile;  // even if nothing changes
};

// The resolved job's present pods. Null where a worker has none.
using PodsByWorker = std::vector<const Pod*>;
PodsByWorker by_worker(const render::ResolvedJob& resolved, const std::vector<Pod>& pods);

// Copies the attempt, and its pods' names, Secret, GPUs, ports and bad nodes, from a job's status.
void apply_status(render::ResolvedJob& resolved, const Status& status);

// The member to ask whether a silent coordinator is cut off: if possible, one on another node. Null if there
// is none.
const Pod* witness_among(const std::vector<Pod>& pods, const InPlaceStatus& state, const Pod& coordinator);

// `resolved` is null for a job that has finished, or that is not valid; `observed.refusal` then says why.
Decision decide(const render::ResolvedJob* resolved, const Observed& observed);

}  // namespace gradkeel::control
