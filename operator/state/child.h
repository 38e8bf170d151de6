// What the operator keeps of a job's Service, pods and ResourceClaims. The caches call these pure functions,
// on any thread, and store only the summary. Kubernetes' phases and reasons become types here and in
// failure.h, so that decisions never read a pod's JSON. A job is reconciled only when a summary changes.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "common/worker/progress.h"
#include "common/worker/restarts.h"
#include "operator/layout/assignment.h"
#include "operator/render/names.h"
#include "operator/state/failure.h"
#include "operator/state/time.h"

namespace gradkeel::control {

// Any child. Of a Service, nothing more is kept.
struct Child {
  std::string name;
  std::string uid;
  std::string owner_key;  // "namespace/name" of its TrainingJob; empty if it has none
  std::string owner_uid;

  bool operator==(const Child&) const = default;
};

// What belongs to one worker in one attempt.
struct WorkersChild : Child {
  // What the two numbers in its name mean in a job that restarts in place.
  render::PodId id() const { return {attempt, worker}; }

  int attempt = -1;
  int worker = -1;
  std::optional<Time> deletion_deadline;  // set once it is being deleted: when its grace period ends

  bool operator==(const WorkersChild&) const = default;
};

// Why a pod has not started, where Kubernetes says.
struct Obstacle {
  enum class Kind : uint8_t {
    kUnscheduled,
    kAwaitingNode,   // which an autoscaler is adding
    kPullingImage,   // which may take any time, and is no fault of the job's
    kInitContainer,  // one of the user's is still running
    kError,          // such as a failed pull, a missing Secret or a volume that cannot be mounted
  };

  Kind kind{};
  std::string message;

  bool operator==(const Obstacle&) const = default;
};

struct Pod : WorkersChild {
  bool has_list(int version) const { return members && members->version >= version; }

  std::string node;
  Time created;
  Time last_progress;        // when it was made or scheduled, or one of its containers last started or ended
  bool gated = false;        // a queue has yet to admit it
  bool awaits_gpus = false;  // the operator's own gate is the only one left
  std::optional<std::string> deactivation;  // Kueue's message, if it has stopped the pod for that reason
  std::string generated_claim;  // the name of the claim for its GPUs, if that comes from a template
  bool has_logs = false;
  bool trainer_started = false;
  bool trainer_ended = false;
  bool succeeded = false;   // its trainer has; other containers do not count
  bool others_run = false;  // containers beside it, which a kubelet does not stop when the trainer ends
  bool stopped = false;     // told to stop, and to keep its logs
  bool ended = false;       // nothing runs in it any more
  // When the trainer started, or else the plain init container that is running.
  std::optional<Time> running_since;
  std::optional<Obstacle> obstacle;
  std::optional<std::string> other_container_error;  // for the job's message; it fails nothing
  std::optional<std::string> late_container_error;   // likewise, once the trainer has ended
  std::vector<std::string> running_others;           // the names of the containers that run beside it
  std::optional<int> exit_code_to_announce;          // the trainer's, until the pod's annotation has it
  std::optional<Failure> failure;
  WorkerGpus held;  // under direct allocation
  int plugin_gpus = 0;
  std::string excluded_nodes;            // their hash, if it may go only to a new node
  std::set<std::string> reserved_nodes;  // those that it excludes, if it is admitted and has no node
  std::string sidecar_address;           // while it may be listening
  int metrics_port = 0;
  std::optional<Progress> final_progress;  // as its launcher left it, if it has succeeded

  // Only in a job that restarts in place.
  std::optional<MemberList> members;  // from its annotation
  std::optional<PodExit> exit;        // as its launcher left it
  Cause exit_cause;

  bool operator==(const Pod&) const = default;
};

// Any ResourceClaim, also one that no job owns.
struct Claim : WorkersChild {
  std::string key;
  std::string pod;  // the name of the first pod that uses it
  std::string pool;
  std::set<std::string> devices;  // the GPUs allocated to it

  bool operator==(const Claim&) const = default;
};

// Setting a pod's activeDeadlineSeconds to this stops it, and keeps its logs.
inline constexpr int kStopDeadline = 1;

Child summarize_child(const Json& object);
Pod summarize_pod(const Json& object);
Claim summarize_claim(const Json& object);

// The obstacle that an event about a scheduled pod tells of. Most events tell of none.
std::optional<Obstacle> obstacle_in_event(const Json& event);

}  // namespace gradkeel::control
