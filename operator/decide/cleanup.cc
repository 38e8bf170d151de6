#include <algorithm>

#include "common/os/clock.h"
#include "operator/decide/step.h"

namespace gradkeel::control {
namespace {

constexpr Seconds kDelayAfterSuccess = 5s;  // for a log shipper or the like to finish by itself

// Pods are kept for their logs: those of the attempt that ended the job, and of the last that failed.
bool is_kept(const Pod& pod, const Status& status) {
  return pod.attempt == status.attempt ||
         (status.last_failure && pod.attempt == status.last_failure->attempt);
}

// Logs are worth less than the next pods. Most quotas count a pod only until it has ended, but one on
// count/pods does so for as long as it exists.
bool gives_way_to_new_pods(const Observed& observed, const Pod& pod, const Status& status) {
  if (!observed.refusal || !observed.refusal->by_quota || status.finished()) return false;
  if (!status.in_place)
    return pod.attempt < status.attempt && (observed.refusal->counts_ended_pods || !pod.ended);
  return pod.name == status.in_place->kept_pod && observed.refusal->counts_ended_pods;
}

void clean_up_pod(const Observed& observed, const Pod& pod, Decision& decision) {
  const Status& status = decision.status;
  const bool to_stop = !pod.ended && !pod.stopped && (!pod.trainer_ended || pod.others_run);
  if (pod.attempt == status.attempt && !status.finished()) {
    // Stopped and not deleted, since a deletion would look like a disruption.
    if (status.diagnosing_failure() && to_stop) decision.stop_pods.push_back(pod);
  } else if (!is_kept(pod, status) ||
             (!pod.ended && (!pod.has_logs || observed.lost_nodes.contains(pod.node)))) {
    decision.delete_pods.push_back(pod);
  } else if (to_stop) {
    const Time due = status.completion_time.value_or(Time()) + kDelayAfterSuccess;
    if (pod.succeeded && observed.now < due) {
      decision.reconcile_by(due);
    } else {
      decision.stop_pods.push_back(pod);
    }
  }
}

using PlannedPods = std::set<render::PodId>;

PlannedPods planned_pods(const Status& status) {
  PlannedPods planned;
  if (!status.in_place) return planned;
  for (const PlannedPod& pod : status.in_place->pods) planned.insert(pod.id);
  return planned;
}

// A pod that does not end when it is told to keeps its GPUs, and may hold up the next list or the next pods.
bool outlasts_its_grace(const Observed& observed, const Pod& pod, Decision& decision) {
  const InPlaceStatus& state = *decision.status.in_place;
  if (pod.name != state.kept_pod) return false;
  const Time overdue = state.kept_pod_overdue.value_or(observed.now);
  if (observed.now < overdue) decision.reconcile_by(overdue);
  return observed.now >= overdue;
}

// In place, the pods that are kept for their logs are those that the job ended with, and the last that
// failed.
void clean_up_in_place_pod(const Observed& observed, const Pod& pod, bool is_planned, Decision& decision) {
  const Status& status = decision.status;
  if (is_planned && !status.finished()) return;
  const bool kept = is_planned || pod.name == status.in_place->kept_pod;
  if (!kept || (!pod.ended && (!pod.has_logs || observed.lost_nodes.contains(pod.node) ||
                               outlasts_its_grace(observed, pod, decision)))) {
    decision.delete_pods.push_back(pod);
  } else if (!pod.ended && !pod.stopped && (!pod.trainer_ended || pod.others_run)) {
    // When the sidecars end a job, its pods exit one after another.
    const bool ends_itself = is_planned && std::ranges::any_of(observed.pods, [](const Pod& each) {
                               return each.succeeded || (each.exit && each.exit->end);
                             });
    const Time due = status.completion_time.value_or(Time()) + kDelayAfterSuccess;
    if (ends_itself && observed.now < due) {
      decision.reconcile_by(due);
    } else {
      decision.stop_pods.push_back(pod);
    }
  }
}

// A claim counts against a quota for as long as it exists.
void clean_up_claims(const Observed& observed, const PlannedPods& planned, Decision& decision) {
  if (observed.claims.empty()) return;
  std::set<std::string_view> in_use;
  for (const Pod& pod : observed.pods) {
    if (!pod.ended) in_use.insert(pod.name);
  }
  for (const Claim& claim : observed.claims) {
    const Status& status = decision.status;
    const bool past =
        status.finished() ||
        (status.in_place ? claim.id().serial <= status.in_place->last_serial && !planned.contains(claim.id())
                         : claim.attempt < status.attempt);
    if (past && !claim.deletion_deadline && !in_use.contains(claim.name))
      decision.delete_claims.push_back(claim);
  }
}

}  // namespace

void clean_up(const Observed& observed, Decision& decision) {
  const PlannedPods planned = planned_pods(decision.status);
  for (const Pod& pod : observed.pods) {
    if (pod.deletion_deadline) continue;
    if (gives_way_to_new_pods(observed, pod, decision.status)) {
      decision.delete_pods.push_back(pod);
    } else if (!decision.status.in_place) {
      clean_up_pod(observed, pod, decision);
    } else if (pod.id().serial <= decision.status.in_place->last_serial) {
      // One with a higher serial was planned in a status that is newer than this.
      clean_up_in_place_pod(observed, pod, planned.contains(pod.id()), decision);
    }
  }
  clean_up_claims(observed, planned, decision);
  // Counted from the stored time, so that whoever watches the job sees how it ended before it is deleted.
  if (const auto& finished = observed.status.completion_time; finished && observed.time_to_live) {
    decision.delete_job = observed.now >= *finished + *observed.time_to_live;
    if (!decision.delete_job) decision.reconcile_by(*finished + *observed.time_to_live);
  }
}

}  // namespace gradkeel::control
