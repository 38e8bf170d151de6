#include "operator/decide/start_errors.h"

#include <algorithm>

#include "common/text/text.h"

namespace gradkeel::control {
namespace {

std::string start_error_of(const Pod& pod) {
  return cat("pod ", pod.name, " cannot start: ", pod.obstacle->message);
}

// Returns false if the job has failed.
bool count_start_error(const Step& step, const Pod& pod) {
  Status& status = step.status;
  status.last_failure = {status.attempt, step.observed.now, FailureKind::kNeverArrived, start_error_of(pod)};
  if (++status.failures > step.job.backoff_limit) {
    status.enter(Phase::kFailed, Reason::kBackoffLimitExceeded, status.last_failure->message);
    return false;
  }
  ++status.restarts_by_cause[std::string(name_of(FailureKind::kNeverArrived))];
  return true;
}

}  // namespace

bool cannot_start(const Step& step, const Pod* pod) {
  // A pod without a node holds nothing, unless its job has been given GPUs.
  return pod != nullptr && (!pod->node.empty() || step.status.has_gpus()) && !pod->trainer_started &&
         !pod->failure && pod->obstacle && pod->obstacle->kind == Obstacle::Kind::kError &&
         !step.observed.lost_nodes.contains(pod->node);
}

bool is_past_start_timeout(const Step& step, const Pod& pod) {
  const Time due = pod.last_progress + Seconds(step.job.start_timeout_seconds);
  if (step.observed.now < due) step.decision.reconcile_by(due);
  return step.observed.now >= due;
}

void requeue_for_start_error(const Step& step, const Pod& pod) {
  requeue(step, start_error_of(pod));
  step.status.message =
      cat("not every pod started within ", step.job.start_timeout_seconds,
          " s, so the job has given back what it held and will try again: ", step.status.requeue_cause);
}

bool requeue_if_cannot_start(const Step& step) {
  if (step.job.suspend || step.status.diagnosing_failure()) return false;
  bool others_started = false;
  bool others_gave_up = false;
  bool has_other_failure = false;
  for (const Pod* pod : step.pods) {
    if (pod == nullptr) continue;
    others_started = others_started || pod->trainer_started;
    if (pod->failure)
      (pod->failure->kind == FailureKind::kNeverArrived ? others_gave_up : has_other_failure) = true;
  }
  if (has_other_failure && !others_gave_up) return false;
  const auto stuck = std::ranges::find_if(step.pods, [&](const Pod* pod) {
    return cannot_start(step, pod) && (others_gave_up || is_past_start_timeout(step, *pod));
  });
  if (stuck == step.pods.end()) return false;
  if (!others_started || (*stuck)->node.empty() || count_start_error(step, **stuck))
    requeue_for_start_error(step, **stuck);
  return true;
}

void mention_requeue_cause(Status& status) {
  if (status.phase == Phase::kRunning || status.phase == Phase::kSuspended || status.finished())
    status.requeue_cause.clear();
  if (status.requeue_cause.empty() || status.reason != Reason::kWaitingForGpus) return;
  const std::string cause = "; it was requeued because " + status.requeue_cause;
  if (!status.message.ends_with(cause)) status.message += cause;
}

bool replace_secret(const Step& step) {
  if (step.observed.secret != SecretState::kDeleted) return false;
  ++step.status.secret_serial;
  step.decision.create_next_secret = true;
  return true;
}

bool replace_pods_for_secret(const Step& step) {
  if (std::ranges::count(step.pods, nullptr) == std::ssize(step.pods) || !replace_secret(step)) return false;
  step.status.next_attempt();
  step.status.enter(Phase::kPending, Reason::kCreating,
                    cat("the Secret ", step.resolved.secret_name(),
                        " was deleted, so every pod is replaced by one that has the new secret"));
  step.decision.events.push_back({true, "SecretDeleted", step.status.message});
  return true;
}

bool follow_new_allocation(const Step& step) {
  const std::optional<Assignment>& chosen = step.observed.gpus.assignment;
  Status& status = step.status;
  if (!status.has_gpus() || !chosen || chosen->allocation == status.gpus->allocation) return false;
  status.next_attempt();
  status.gpus.reset();
  status.enter(
      Phase::kPending, Reason::kCreating,
      "the nodes that the job may use offer their GPUs through the device plugin, and not through DRA");
  return true;
}

}  // namespace gradkeel::control
