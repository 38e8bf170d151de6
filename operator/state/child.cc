#include "operator/state/child.h"

#include <nlohmann/json.hpp>

#include "common/error/error.h"
#include "common/text/text.h"
#include "operator/api/training_job.h"
#include "operator/layout/inventory.h"
#include "operator/render/excluded_nodes.h"
#include "operator/render/kueue.h"
#include "operator/render/names.h"
#include "operator/state/gpu_requests.h"
#include "operator/state/pod_json.h"

namespace gradkeel::control {
namespace {

// Takes the attempt and the worker from the name, which unlike a label cannot be changed.
WorkersChild summarize_workers_child(const Json& object) {
  WorkersChild child{summarize_child(object)};
  if (const std::vector<std::string> parts = split(child.name, '-'); parts.size() > 2) {
    child.attempt = static_cast<int>(parse_integer(parts[parts.size() - 2]).value_or(-1));
    child.worker = static_cast<int>(parse_integer(parts.back()).value_or(-1));
  }
  child.deletion_deadline = time_at(object, {"metadata", "deletionTimestamp"});
  return child;
}

// Kubernetes reports a container that is still waiting when its pod ends as terminated, with no start time.
std::optional<Time> started_at(const Json& container) {
  const auto running = time_at(container, {"state", "running", "startedAt"});
  return running ? running : time_at(container, {"state", "terminated", "startedAt"});
}

bool has_started(const Json& container) {
  const Json& state = at(container, {"state"});
  return state.contains("running") || started_at(container) ||
         (state.contains("terminated") &&
          text_at(state, {"terminated", "reason"}) != "ContainerStatusUnknown");
}

bool runs_beside_trainer(const Json& object, const Json& init_container) {
  const Json& specs = at(object, {"spec", "initContainers"});
  return std::any_of(specs.begin(), specs.end(), [&](const Json& spec) {
    return at(spec, {"name"}) == at(init_container, {"name"}) && at(spec, {"restartPolicy"}) == "Always";
  });
}

bool awaits_exit_code(const Json& object) {
  const Json& volumes = at(object, {"spec", "volumes"});
  return at(object, {"metadata", "annotations", render::kExitCodeAnnotation}).is_null() &&
         std::any_of(volumes.begin(), volumes.end(),
                     [](const Json& volume) { return at(volume, {"name"}) == api::kTrainerVolume; });
}

void read_containers(const Json& object, Pod& pod) {
  const Json& trainer = trainer_status(object);
  pod.has_logs = pod.trainer_started = has_started(trainer);
  pod.trainer_ended = at(trainer, {"state"}).contains("terminated");
  pod.succeeded = integer_at(trainer, {"state", "terminated", "exitCode"}, -1) == 0;
  pod.running_since = started_at(trainer);
  for (const Json& container : at(object, {"status", "initContainerStatuses"})) {
    pod.has_logs = pod.has_logs || has_started(container) || !at(container, {"lastState"}).empty();
    if (!at(container, {"state"}).contains("running") || runs_beside_trainer(object, container)) continue;
    pod.running_since = started_at(container);
    if (const std::string name = text_at(container, {"name"}); name != api::kInstallContainer)
      pod.obstacle = {Obstacle::Kind::kInitContainer, cat("init container ", name, " is running")};
  }
  for (const Json& container : at(object, {"status", "containerStatuses"})) {
    if (&container == &trainer) continue;
    pod.others_run = pod.others_run || !at(container, {"state"}).contains("terminated");
    const std::string name = text_at(container, {"name"});
    // A kubelet gives a waiting container a message only if it could not start it. Nothing waits for those.
    if (const Json& waiting = at(container, {"state", "waiting"}); !text_at(waiting, {"message"}).empty()) {
      (pod.trainer_ended ? pod.late_container_error : pod.other_container_error) =
          cat("container ", name,
              pod.trainer_ended ? " did not start: " : " cannot start: ", reason_and_message(waiting));
      continue;
    }
    if (!at(container, {"state"}).contains("terminated")) pod.running_others.push_back(name);
    if (const int64_t code = integer_at(container, {"state", "terminated", "exitCode"}); code != 0) {
      (pod.trainer_ended ? pod.late_container_error : pod.other_container_error) =
          cat("container ", name, " exited with code ", code);
    }
  }
  if (pod.trainer_ended && pod.others_run && !pod.ended && awaits_exit_code(object))
    pod.exit_code_to_announce = static_cast<int>(integer_at(trainer, {"state", "terminated", "exitCode"}));
}

void read_obstacle(const Json& object, Pod& pod) {
  if (const Json& scheduled = condition_of(object, "PodScheduled");
      text_at(scheduled, {"status"}) == "False") {
    const std::string why = reason_and_message(scheduled);
    // Only the scheduler's words tell a missing or unbound volume from a lack of room.
    const bool lacks_volume = why.find("persistentvolumeclaim \"") != std::string::npos ||
                              why.find("unbound immediate PersistentVolumeClaims") != std::string::npos;
    pod.obstacle = {lacks_volume ? Obstacle::Kind::kError : Obstacle::Kind::kUnscheduled, why};
    return;
  }
  for (const char* list : {"initContainerStatuses", "containerStatuses"}) {
    for (const Json& container : at(object, {"status", list})) {
      const Json& waiting = at(container, {"state", "waiting"});
      if (text_at(waiting, {"message"}).empty()) continue;
      pod.obstacle = {Obstacle::Kind::kError, reason_and_message(waiting)};
      return;
    }
  }
}

WorkerGpus held_gpus(const Json& object) {
  const std::vector<std::string> parts =
      split(text_at(object, {"metadata", "annotations", render::kHeldGpusAnnotation}), '/');
  if (parts.size() != 2) return {};
  WorkerGpus held{parts[0]};
  for (const std::string& index : split(parts[1], ','))
    held.gpus.push_back({static_cast<int>(parse_integer(index).value_or(-1))});
  return held;
}

Time last_progress_of(const Json& object, Time created) {
  Time last = created;
  const auto note = [&](const std::optional<Time>& time) { last = std::max(last, time.value_or(last)); };
  note(time_at(condition_of(object, "PodScheduled"), {"lastTransitionTime"}));
  for (const Json& container : at(object, {"status", "initContainerStatuses"})) {
    if (!at(container, {"lastState"}).empty()) continue;  // starting again after a crash is no progress
    note(started_at(container));
    note(time_at(container, {"state", "terminated", "finishedAt"}));
  }
  return last;
}

void read_queueing(const Json& object, Pod& pod) {
  const Json& gates = at(object, {"spec", "schedulingGates"});
  const auto has_gate = [&](const char* name) {
    return std::any_of(gates.begin(), gates.end(),
                       [&](const Json& gate) { return at(gate, {"name"}) == name; });
  };
  if (has_gate(render::kGpuGate)) {
    pod.held = {};
    pod.awaits_gpus = gates.size() == 1;
  }
  if (pod.awaits_gpus) pod.obstacle = {Obstacle::Kind::kUnscheduled, "waiting for its GPUs"};
  if (has_gate("kueue.x-k8s.io/admission"))
    pod.obstacle = {Obstacle::Kind::kUnscheduled, "waiting for Kueue to admit it"};
  // The reason goes on with the cause, such as DueToMaximumExecutionTimeExceeded, unless a person did it.
  if (const Json& stop = condition_of(object, "TerminationTarget");
      at(stop, {"status"}) == "True" &&
      text_at(stop, {"reason"}).starts_with("WorkloadEvictedDueToDeactivated"))
    pod.deactivation = text_at(stop, {"message"});
  for (const Json& claim : at(object, {"status", "resourceClaimStatuses"})) {
    if (at(claim, {"name"}) == api::kGpuClaim) pod.generated_claim = text_at(claim, {"resourceClaimName"});
  }
}

void read_restarts(const Json& object, Pod& pod) {
  const std::string message = text_at(trainer_status(object), {"state", "terminated", "message"});
  pod.exit = read_pod_exit(trim(message));
  if (pod.exit) pod.exit_cause = Cause::parse(message);
  const std::string members = text_at(object, {"metadata", "annotations", render::kMembersAnnotation});
  if (members.empty()) return;
  try {
    pod.members = read_member_list(members);
  } catch (const InvalidInput&) {
    pod.members.reset();  // somebody has changed it, and it will be written again
  }
}

}  // namespace

Child summarize_child(const Json& object) {
  const Json& metadata = at(object, {"metadata"});
  Child child{text_at(metadata, {"name"}), text_at(metadata, {"uid"})};
  for (const Json& owner : at(metadata, {"ownerReferences"})) {
    if (text_at(owner, {"kind"}) != api::kKind || at(owner, {"controller"}) != true) continue;
    child.owner_key = cat(text_at(metadata, {"namespace"}), '/', text_at(owner, {"name"}));
    child.owner_uid = text_at(owner, {"uid"});
  }
  return child;
}

Pod summarize_pod(const Json& object) {
  const std::string phase = text_at(object, {"status", "phase"});
  Pod pod{summarize_workers_child(object)};
  pod.node = text_at(object, {"spec", "nodeName"});
  pod.created = time_at(object, {"metadata", "creationTimestamp"}).value_or(Time());
  pod.gated = !at(object, {"spec", "schedulingGates"}).empty();
  pod.stopped = integer_at(object, {"spec", "activeDeadlineSeconds"}) == kStopDeadline;
  pod.ended = phase == "Succeeded" || phase == "Failed";
  read_containers(object, pod);
  read_obstacle(object, pod);
  pod.succeeded = pod.succeeded || phase == "Succeeded";
  if (!pod.succeeded) pod.failure = find_failure(object, pod);
  if (pod.succeeded)
    pod.final_progress =
        read_final_progress(text_at(trainer_status(object), {"state", "terminated", "message"}));
  read_restarts(object, pod);
  pod.held = held_gpus(object);
  pod.last_progress = last_progress_of(object, pod.created);
  read_queueing(object, pod);
  pod.plugin_gpus = plugin_gpus_of(object);
  pod.excluded_nodes = text_at(object, {"metadata", "annotations", render::kExcludedNodesAnnotation});
  if (pod.node.empty() && pod.excluded_nodes == render::kReservedNodes)
    pod.reserved_nodes = render::nodes_excluded_by(object);
  if (!pod.ended && !pod.trainer_ended &&
      (pod.trainer_started || at(sidecar_status(object), {"state"}).contains("running")))
    pod.sidecar_address = text_at(object, {"status", "podIP"});
  const auto port =
      parse_integer(text_at(object, {"metadata", "annotations", render::kMetricsPortAnnotation}));
  pod.metrics_port = static_cast<uint16_t>(port.value_or(api::kMetricsPort));
  return pod;
}

Claim summarize_claim(const Json& object) {
  Claim claim{summarize_workers_child(object)};
  claim.key = cat(text_at(object, {"metadata", "namespace"}), '/', claim.name);
  if (const Json& users = at(object, {"status", "reservedFor"}); !users.empty())
    claim.pod = text_at(users.front(), {"name"});
  for (const Json& result : at(object, {"status", "allocation", "devices", "results"})) {
    // Administrative access, as a monitor has, keeps no one else out.
    if (text_at(result, {"driver"}) != kGpuDriver || at(result, {"adminAccess"}) == true) continue;
    claim.pool = text_at(result, {"pool"});
    claim.devices.insert(text_at(result, {"device"}));
  }
  return claim;
}

std::optional<Obstacle> obstacle_in_event(const Json& event) {
  if (at(event, {"reason"}) == "Pulling")
    return Obstacle{Obstacle::Kind::kPullingImage, reason_and_message(event)};
  // Warnings about what may rightly take long: the startup probe of a container that runs beside the trainer,
  // and giving a large volume's files to the pod's fsGroup.
  if (at(event, {"reason"}) == "Unhealthy" || at(event, {"reason"}) == "VolumePermissionChangeInProgress")
    return Obstacle{Obstacle::Kind::kInitContainer, reason_and_message(event)};
  if (at(event, {"type"}) == "Warning") return Obstacle{Obstacle::Kind::kError, reason_and_message(event)};
  return std::nullopt;
}

}  // namespace gradkeel::control
