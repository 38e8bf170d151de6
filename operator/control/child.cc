#include "operator/control/child.h"

#include <nlohmann/json.hpp>

#include "common/text.h"
#include "operator/api/training_job.h"
#include "operator/layout/inventory.h"
#include "operator/render/names.h"

namespace gradkeel::control {
namespace {

using Kind = PodFailure::Kind;

const Json& find_by(const Json& list, std::string_view key, std::string_view value) {
  const auto found =
      std::find_if(list.begin(), list.end(), [&](const Json& item) { return text_at(item, {key}) == value; });
  static const Json kNull;
  return found == list.end() ? kNull : *found;
}

std::string reason_and_message(const Json& state) {
  const std::string message = text_at(state, {"message"});
  return cat(text_at(state, {"reason"}), message.empty() ? "" : ": ", trim(message));
}

PodFailure container_failure(Kind kind, const std::string& pod, const Json& container, const Json& ended) {
  const std::string reason = text_at(ended, {"reason"});
  const std::string said(trim(text_at(ended, {"message"})));
  return {kind, text_at(ended, {"finishedAt"}),
          cat("container ", text_at(container, {"name"}), " of pod ", pod, " exited with code ",
              integer_at(ended, {"exitCode"}),
              reason.empty() || reason == "Error" || reason == "Completed" ? "" : cat(" (", reason, ')'),
              said.empty() ? "" : ": ", said)};
}

std::optional<PodFailure> first_failed(const std::string& pod, const Json& containers,
                                       std::string_view trainer) {
  for (const Json& container : containers) {
    const Json& ended = at(container, {"state", "terminated"});
    if (integer_at(ended, {"exitCode"}) == 0) continue;
    PodFailure failure = container_failure(Kind::kContainerFailed, pod, container, ended);
    // The launcher leaves the first cause, which may lie in another pod.
    if (const std::string cause = text_at(ended, {"message"});
        text_at(container, {"name"}) == trainer && text_at(ended, {"reason"}) == "Error" && !cause.empty()) {
      failure.message = cause;
    }
    return failure;
  }
  return std::nullopt;
}

std::optional<PodFailure> find_failure(const Json& object, const Pod& pod, std::string_view trainer) {
  const Json& status = at(object, {"status"});
  if (const Json& disruption = find_by(at(status, {"conditions"}), "type", "DisruptionTarget");
      text_at(disruption, {"status"}) == "True") {
    return PodFailure{Kind::kPodLost, "",
                      cat("pod ", pod.name, " was disrupted: ", reason_and_message(disruption))};
  }
  if (!at(object, {"metadata", "deletionTimestamp"}).is_null())
    return PodFailure{Kind::kPodLost, "", cat("pod ", pod.name, " was deleted")};
  if (pod.ended && !text_at(status, {"reason"}).empty()) {
    return PodFailure{Kind::kPodLost, "", cat("pod ", pod.name, " failed: ", reason_and_message(status))};
  }

  // Kubernetes restarts a sidecar, but its ranks and peers cannot go on with a new one. After the trainer
  // has ended it is stopped as a matter of course.
  const Json& sidecar = find_by(at(status, {"initContainerStatuses"}), "name", api::kSidecarContainer);
  const bool trainer_ended =
      !at(find_by(at(status, {"containerStatuses"}), "name", trainer), {"state", "terminated"}).is_null();
  const Json* ended = &at(sidecar, {"lastState", "terminated"});
  if (ended->is_null() && !trainer_ended) ended = &at(sidecar, {"state", "terminated"});
  if (!ended->is_null()) return container_failure(Kind::kSidecarFailed, pod.name, sidecar, *ended);

  if (auto failure = first_failed(pod.name, at(status, {"containerStatuses"}), trainer)) return failure;
  if (!pod.ended) return std::nullopt;
  return first_failed(pod.name, at(status, {"initContainerStatuses"}), trainer)
      .value_or(PodFailure{Kind::kContainerFailed, "", cat("pod ", pod.name, " failed")});
}

std::string find_obstacle(const Json& status) {
  if (const Json& scheduled = find_by(at(status, {"conditions"}), "type", "PodScheduled");
      text_at(scheduled, {"status"}) == "False") {
    return reason_and_message(scheduled);
  }
  for (const char* list : {"initContainerStatuses", "containerStatuses"}) {
    for (const Json& container : at(status, {list})) {
      const Json& waiting = at(container, {"state", "waiting"});
      if (!text_at(waiting, {"message"}).empty()) return reason_and_message(waiting);
    }
  }
  return "";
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
  const Json& status = at(object, {"status"});
  // By name, since an admission webhook may put a container of its own first.
  const std::string trainer = text_at(object, {"metadata", "annotations", api::kTrainerAnnotation});
  const Json& state = at(find_by(at(status, {"containerStatuses"}), "name", trainer), {"state"});
  Pod pod{summarize_child(object)};
  pod.node = text_at(object, {"spec", "nodeName"});
  pod.succeeded = text_at(status, {"phase"}) == "Succeeded";
  pod.ended = pod.succeeded || text_at(status, {"phase"}) == "Failed";
  pod.stopping = !at(object, {"metadata", "deletionTimestamp"}).is_null() ||
                 integer_at(object, {"spec", "activeDeadlineSeconds"}) == kStopDeadline;
  pod.trainer_started = state.contains("running") || state.contains("terminated");
  pod.obstacle = find_obstacle(status);
  if (!pod.succeeded) pod.failure = find_failure(object, pod, trainer);
  pod.held = held_gpus(object);
  const Json& sidecar = find_by(at(status, {"initContainerStatuses"}), "name", api::kSidecarContainer);
  if (!pod.ended && (pod.trainer_started || at(sidecar, {"state"}).contains("running")))
    pod.sidecar_address = text_at(status, {"podIP"});
  return pod;
}

Claim summarize_claim(const Json& object) {
  Claim claim{summarize_child(object)};
  claim.key = cat(text_at(object, {"metadata", "namespace"}), '/', claim.name);
  for (const Json& result : at(object, {"status", "allocation", "devices", "results"})) {
    // Administrative access, as a monitor has, keeps no one else out.
    if (text_at(result, {"driver"}) != kGpuDriver || at(result, {"adminAccess"}) == true) continue;
    claim.pool = text_at(result, {"pool"});
    claim.devices.insert(text_at(result, {"device"}));
  }
  return claim;
}

}  // namespace gradkeel::control
