#include "operator/decide/other_containers.h"

#include <algorithm>

#include "common/text/text.h"
#include "operator/decide/step.h"

namespace gradkeel::control {
namespace {

bool is_of_last_attempt(const Status& status, const Pod& pod) {
  return status.in_place ? std::ranges::count(status.in_place->pods, pod.id(), &PlannedPod::id) > 0
                         : pod.attempt == status.attempt;
}

// Empty while the pod's attempt goes on, and after a disruption, when the job should restart at once.
std::optional<Time> end_of_attempt(const Observed& observed, const Status& status, const Pod& pod) {
  if (const auto& failure = status.last_failure;
      !status.in_place && failure && failure->attempt == pod.attempt)
    return Failure{failure->kind}.is_disruption() ? std::nullopt : std::optional(failure->time);
  if (!status.finished() || !is_of_last_attempt(status, pod)) return std::nullopt;
  return observed.status.pending_end ? observed.status.pending_end->since : observed.now;
}

bool must_yield_gpus(const Observed& observed, const Status& status) {
  const std::optional<Admission>& admission = observed.gpus.admission;
  return status.reason == Reason::kPreempted ||
         (admission && admission->state == Admission::State::kPreempted);
}

// "container a of pod p and of 3 more pods".
std::string name_containers(const std::vector<const Pod*>& pods) {
  const Pod& first = *pods.front();
  return cat(first.running_others.size() == 1 ? "container " : "containers ",
             join(first.running_others, ", "), " of pod ", first.name,
             pods.size() == 1 ? "" : cat(" and of ", pods.size() - 1, " more"));
}

// Returns the pods that still have time.
std::vector<const Pod*> spare_pods(const api::TrainingJob& job, const Observed& observed,
                                   Decision& decision) {
  std::vector<const Pod*> spared;
  std::vector<const Pod*> overdue;
  std::set<std::string_view> names;
  for (const Pod& pod : observed.pods) {
    const std::optional<Time> deadline = finish_deadline(job, observed, decision.status, pod);
    if (!deadline || pod.stopped) continue;
    names.insert(pod.name);
    (observed.now < *deadline ? spared : overdue).push_back(&pod);
    if (observed.now < *deadline) decision.reconcile_by(*deadline);
  }
  std::erase_if(decision.stop_pods, [&](const Pod& pod) { return names.contains(pod.name); });
  for (const Pod* pod : overdue) decision.stop_pods.push_back(*pod);
  return spared;
}

// The job keeps its GPUs, as its pods do.
void put_off_end(const Observed& observed, const std::vector<const Pod*>& spared, Status& status) {
  const Status& before = observed.status;
  status.pending_end =
      before.pending_end.value_or(PendingEnd{status.phase, status.reason, status.message, observed.now});
  status.completion_time.reset();
  status.gpus = before.gpus;
  status.enter(before.phase, Reason::kWaitingForPods,
               cat("waiting for ", name_containers(spared), " to finish: ", status.message));
}

void describe_success(const Observed& observed, Decision& decision) {
  const std::optional<std::string> stopped = describe_stopped_containers(decision);
  if (observed.status.finished() && !stopped) return;
  std::string& message = decision.status.message = "every rank has finished";
  const auto failed = std::ranges::find_if(observed.pods, [&](const Pod& pod) {
    return pod.late_container_error && !pod.stopped && is_of_last_attempt(decision.status, pod);
  });
  if (failed != observed.pods.end())
    message += cat("; pod ", failed->name, ": ", *failed->late_container_error);
  if (stopped) message += "; " + *stopped;
}

}  // namespace

std::optional<Time> finish_deadline(const api::TrainingJob& job, const Observed& observed,
                                    const Status& status, const Pod& pod) {
  if (!job.finish_timeout_seconds || job.suspend || pod.running_others.empty() || !pod.trainer_started ||
      pod.ended || pod.deletion_deadline || observed.lost_nodes.contains(pod.node))
    return std::nullopt;
  const std::optional<Time> end = end_of_attempt(observed, status, pod);
  if (!end || must_yield_gpus(observed, status)) return std::nullopt;
  Time deadline = *end + Seconds(*job.finish_timeout_seconds);
  // A trainer that has not stopped by itself within its grace period can be stopped only with its whole pod.
  if (!pod.trainer_ended) deadline = std::min(deadline, *end + Seconds(job.grace_seconds()) + kKubeletDelay);
  if (job.active_deadline_seconds && status.start_time)
    deadline = std::min(deadline, *status.start_time + Seconds(*job.active_deadline_seconds));
  return deadline;
}

void let_other_containers_finish(const render::ResolvedJob* resolved, const Observed& observed,
                                 Decision& decision) {
  for (const Pod& pod : observed.pods) {
    if (pod.exit_code_to_announce) decision.announce_exits.push_back(pod);
  }
  Status& status = decision.status;
  const std::vector<const Pod*> spared =
      resolved == nullptr ? std::vector<const Pod*>() : spare_pods(resolved->job, observed, decision);
  if (!status.finished()) return;
  if (!spared.empty()) return put_off_end(observed, spared, status);
  status.pending_end.reset();
  if (status.phase == Phase::kSucceeded) describe_success(observed, decision);
}

std::optional<std::string> describe_stopped_containers(const Decision& decision) {
  std::vector<const Pod*> pods;
  for (const Pod& pod : decision.stop_pods) {
    if (pod.trainer_started && !pod.running_others.empty()) pods.push_back(&pod);
  }
  if (pods.empty()) return std::nullopt;
  return cat("stopped ", name_containers(pods),
             ", which had not finished; finishTimeoutSeconds says how long to wait for that");
}

}  // namespace gradkeel::control
