#include "operator/state/failure.h"

#include <array>
#include <nlohmann/json.hpp>

#include "common/job/cause.h"
#include "common/os/clock.h"
#include "common/text/text.h"
#include "operator/state/child.h"
#include "operator/state/pod_json.h"

namespace gradkeel::control {
namespace {

using Kind = Failure::Kind;

constexpr std::array<std::string_view, 21> kFailureNames{
    "NodeLost",     "Evicted",       "PodDeleted",    "GpuUnhealthy",    "SlowStart",   "Invalid",
    "PodFailed",    "OutOfMemory",   "CleanupFailed", "RankFailed",      "Hang",        "Stall",
    "Error",        "SidecarFailed", "SidecarDied",   "ContainerFailed", "Interrupted", "RankLeft",
    "NeverArrived", "WorkerLost",    "PodStopped"};
static_assert(kFailureNames.size() == static_cast<size_t>(Kind::kPodStopped) + 1);

Failure container_failure(Kind kind, const Pod& pod, const Json& container, const Json& ended) {
  const std::string reason = text_at(ended, {"reason"});
  const std::string message = Cause::parse(trim(text_at(ended, {"message"}))).text;
  return {kind, time_at(ended, {"finishedAt"}).value_or(Time()).time_since_epoch() / 1ms,
          cat("container ", text_at(container, {"name"}), " of pod ", pod.name, " on ", pod.node,
              " exited with code ", integer_at(ended, {"exitCode"}),
              reason.empty() || reason == "Error" || reason == "Completed" ? "" : cat(" (", reason, ')'),
              message.empty() ? "" : ": ", message)};
}

std::optional<Failure> by_kubernetes(const Json& object, const Pod& pod) {
  // Kueue's preemption has a condition of its own.
  for (const char* type : {"DisruptionTarget", "TerminationTarget"}) {
    const Json& condition = condition_of(object, type);
    if (text_at(condition, {"status"}) != "True") continue;
    return Failure{text_at(condition, {"reason"}) == "DeletionByPodGC" ? Kind::kNodeLost : Kind::kEvicted, 0,
                   cat("pod ", pod.name, " was disrupted: ", reason_and_message(condition))};
  }
  if (pod.deletion_deadline) return Failure{Kind::kPodDeleted, 0, cat("pod ", pod.name, " was deleted")};

  const Json& status = at(object, {"status"});
  const std::string reason = text_at(status, {"reason"});
  if (!pod.ended || reason.empty() || (pod.stopped && reason == "DeadlineExceeded")) return std::nullopt;
  Failure failure{Kind::kPodFailed, 0, cat("pod ", pod.name, " failed: ", reason_and_message(status))};
  if (reason == "NodeLost") failure.kind = Kind::kNodeLost;
  // A node under pressure gives the pods that it evicts the condition above, and those that it turns away
  // none. Any other evicted pod has exceeded its own storage limit, and would again each time.
  if (reason == "Evicted" && !pod.has_logs) failure.kind = Kind::kEvicted;
  return failure;
}

std::optional<Failure> of_sidecar(const Json& object, const Pod& pod) {
  // Kubernetes restarts a sidecar, but its ranks and peers cannot go on with a new one. At a pod's end it is
  // stopped as a matter of course.
  const Json& sidecar = sidecar_status(object);
  const Json* ended = &at(sidecar, {"lastState", "terminated"});
  if (ended->is_null() && !pod.trainer_ended && !pod.stopped) ended = &at(sidecar, {"state", "terminated"});
  if (ended->is_null() || text_at(*ended, {"reason"}) == "ContainerStatusUnknown") return std::nullopt;
  return container_failure(Kind::kSidecarFailed, pod, sidecar, *ended);
}

std::optional<Failure> of_init_containers(const Json& object, const Pod& pod) {
  if (!pod.ended || pod.stopped || pod.trainer_started) return std::nullopt;
  for (const Json& container : at(object, {"status", "initContainerStatuses"})) {
    if (const Json& ended = at(container, {"state", "terminated"}); integer_at(ended, {"exitCode"}) != 0)
      return container_failure(Kind::kContainerFailed, pod, container, ended);
  }
  return std::nullopt;
}

std::optional<Failure> of_trainer(const Json& object, const Pod& pod) {
  const Json& trainer = trainer_status(object);
  const Json& ended = at(trainer, {"state", "terminated"});
  if (ended.is_null()) return std::nullopt;
  const std::string reason = text_at(ended, {"reason"});
  Failure failure = container_failure(Kind::kContainerFailed, pod, trainer, ended);
  if (reason == "Unknown" || reason == "ContainerStatusUnknown") {
    // What a kubelet says of a container that it cannot find, as after its node has restarted.
    if (!pod.trainer_started) return std::nullopt;
    failure.kind = pod.stopped ? Kind::kPodStopped : Kind::kNodeLost;
    return failure;
  }
  failure.exit_code = static_cast<int>(integer_at(ended, {"exitCode"}));
  if (reason == "OOMKilled") failure.kind = Kind::kOutOfMemory;
  // The launcher's termination message is the first cause, which may lie in another pod. That of an older
  // launcher has only the text.
  const Cause cause = Cause::parse(text_at(ended, {"message"}));
  if (reason != "Error" || cause.text.empty()) return failure;
  failure.message = cause.text;
  return cause.time_ms == 0 ? failure : failure_of(cause);
}

}  // namespace

std::string_view name_of(Kind kind) { return kFailureNames.at(static_cast<size_t>(kind)); }

Kind failure_named(std::string_view name) {
  const auto* const found = std::ranges::find(kFailureNames, name);
  return found == kFailureNames.end() ? Kind::kError : static_cast<Kind>(found - kFailureNames.begin());
}

Failure failure_of(const Cause& cause) {
  return {failure_kind_of(cause.kind), cause.time_ms, cause.text,
          cause.kind == Cause::Kind::kRankFailed ? cause.code : 0};
}

std::optional<Failure> find_failure(const Json& object, const Pod& pod) {
  std::optional<Failure> first;
  for (const auto find : {by_kubernetes, of_sidecar, of_init_containers, of_trainer}) {
    if (std::optional<Failure> found = find(object, pod); found && (!first || *found < *first))
      first = std::move(found);
  }
  if (!first && pod.ended) return Failure{Kind::kPodStopped, 0, cat("pod ", pod.name, " was stopped")};
  return first;
}

}  // namespace gradkeel::control
