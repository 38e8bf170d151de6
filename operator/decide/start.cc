#include <algorithm>

#include "common/os/clock.h"
#include "common/text/text.h"
#include "operator/decide/other_containers.h"
#include "operator/decide/step.h"
#include "operator/state/pod_events.h"

namespace gradkeel::control {
namespace {

constexpr Seconds kLongestPause = 1min;
constexpr Seconds kLongestRefusal = 10s;

// When a pod of an earlier attempt has had its time to write a checkpoint and end.
Time overdue_at(const Step& step, const Pod& pod) {
  const Seconds grace(step.job.grace_seconds());
  if (const std::optional<Time> stop = finish_deadline(step.job, step.observed, step.status, pod))
    return *stop + grace + kKubeletDelay;
  const auto& last = step.status.last_failure;
  const Time by_deletion = pod.deletion_deadline.value_or(step.observed.now + grace);
  return (last && last->attempt == pod.attempt ? last->time + grace : by_deletion) + kKubeletDelay;
}

bool has_named_gpus(const Step& step, const Pod& pod) {
  const std::vector<api::Worker>& workers = step.resolved.layout.workers;
  // An edit may have given the GPUs that it holds to another worker.
  if (!pod.held.gpus.empty()) return true;
  return pod.worker >= 0 && pod.worker < std::ssize(workers) && !workers[pod.worker].gpus.empty();
}

bool is_partly_scheduled(const Step& step) {
  bool any = false;
  bool scheduled = false;
  bool gated = false;
  bool stuck = step.observed.refusal && !step.all_made();
  for (const Pod* pod : step.pods) {
    if (pod == nullptr) continue;
    any = true;
    scheduled = scheduled || !pod->node.empty();
    gated = gated || (pod->gated && step.all_made());
    stuck = stuck || (pod->node.empty() && pod->obstacle);
  }
  // Pods without a node still hold their share of a quota. A whole group that waits in Kueue's queue is left
  // alone, since requeueing would lose its place.
  return stuck && (scheduled || (!gated && (withholds_gpus(step) || (any && step.observed.refusal))));
}

Seconds scheduling_limit(const Step& step) {
  const Seconds limit(step.job.start_timeout_seconds);
  // Otherwise the jobs of a namespace that is at its quota would hold up those of all others, each in turn.
  const bool is_refused = step.observed.refusal && step.status.phase == Phase::kPending;
  return is_refused && keeps_others_waiting(step) ? std::min(limit, kLongestRefusal) : limit;
}

}  // namespace

bool awaits_new_node(const Step& step) {
  return std::ranges::any_of(step.pods, [](const Pod* pod) {
    return pod != nullptr && pod->obstacle && pod->obstacle->kind == Obstacle::Kind::kAwaitingNode;
  });
}

bool wait_for_earlier_pods(const Step& step) {
  for (const Pod& pod : step.observed.pods) {
    if (pod.attempt == step.status.attempt || pod.ended || pod.node.empty()) continue;
    if (const Time overdue = overdue_at(step, pod); step.observed.now < overdue) {
      step.decision.reconcile_by(overdue);
      if (step.status.phase == Phase::kPending && !step.status.requeued &&
          step.status.reason != Reason::kPreempted)
        step.wait(Phase::kPending, Reason::kWaitingForPods,
                  "waiting for the pods of the last attempt to end");
      return true;
    }
    // The scheduler keeps other pods off the GPUs that it chose itself.
    if (has_named_gpus(step, pod)) {
      step.wait(
          Phase::kPending, Reason::kWaitingForGpus,
          cat("waiting for GPUs: pod ", pod.name, " on ", pod.node,
              " has not ended, and may still be using them; once it is surely gone, delete it with --force"));
      return true;
    }
  }
  return false;
}

bool wait_for_retry(const Step& step) {
  Status& status = step.status;
  const Time now = step.observed.now;
  // The pause starts only once its pods have ended, since only then can other jobs take what it held.
  if (status.requeued && !status.retry_time)
    status.retry_time = now + std::min(Seconds(step.job.start_timeout_seconds), kLongestPause);
  if (!status.retry_time) return false;
  if (now < *status.retry_time || (status.requeued && step.observed.retry_priority.older_retries_first)) {
    step.decision.reconcile_by(std::max(*status.retry_time, now + 1s));
    return true;
  }
  status.retry_time.reset();
  status.requeued = false;
  step.wait(Phase::kPending, Reason::kCreating);
  return true;
}

bool is_due_for_requeue(const Step& step, bool partly_scheduled) {
  std::optional<Time>& since = step.status.partly_scheduled_since;
  if (!partly_scheduled) {
    since.reset();
    return false;
  }
  const Time now = step.observed.now;
  const Seconds limit = scheduling_limit(step) + (awaits_new_node(step) ? kLongestNodeProvisioning : 0s);
  since = since.value_or(now);
  if (now < *since + limit || step.observed.retry_priority.younger_requeues_first) {
    step.decision.reconcile_by(std::max(*since + limit, now + 1s));
    return false;
  }
  return true;
}

bool requeue_if_partly_scheduled(const Step& step) {
  if (!is_due_for_requeue(step, is_partly_scheduled(step))) return false;
  requeue(step, step.status.message);
  return true;
}

void requeue(const Step& step, const std::string& why) {
  Status& status = step.status;
  const Seconds limit = scheduling_limit(step);
  status.next_attempt();
  status.requeued = true;
  status.requeue_cause = fit_to_store(why);
  if (status.gpus) status.gpus->reserved = false;
  status.enter(Phase::kPending, Reason::kRequeued,
               cat("not every pod was scheduled within ", limit.count(),
                   " s, so the job has given back what it held and will try again: ", why));
}

}  // namespace gradkeel::control
