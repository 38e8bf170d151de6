#include <algorithm>

#include "common/text/text.h"
#include "operator/decide/bad_nodes.h"
#include "operator/decide/in_place_step.h"
#include "operator/decide/start_errors.h"

namespace gradkeel::control {
namespace {

// Longer than Kubernetes takes to notice a lost node, so that the job is not blamed for one.
constexpr Seconds kLongestAbsence = 1min;

struct Loss {
  Failure failure;
  PlannedPod* planned = nullptr;
};

// Starts, keeps or stops a timer in the status, and says whether it has run out.
bool has_lasted(const InPlaceStep& step, std::optional<Time>& since, bool holds, Seconds limit) {
  since = holds ? std::optional(since.value_or(step.observed.now)) : std::nullopt;
  if (!since) return false;
  if (step.observed.now >= *since + limit) return true;
  step.decision.reconcile_by(*since + limit);
  return false;
}

// As when the API server refuses the annotation, or the pod's kubelet does not pass it on.
bool lacks_its_list(const InPlaceStep& step) {
  const InPlaceStatus& state = step.state;
  const Pod* first = step.pod_named(state.coordinator);
  return state.is_intact && state.heard_version < state.version && first != nullptr &&
         (!first->has_list(state.version) || step.observed.coordinator.has_answered());
}

// The members that keep the next attempt from starting, as far as the operator can tell.
std::set<std::string> absent_members(const InPlaceStep& step) {
  if (lacks_its_list(step) || (step.state.is_intact && step.observed.coordinator.is_cut_off))
    return {step.state.coordinator};
  const RestartStatus* report = step.present_report();
  if (report == nullptr || report->phase != RestartStatus::Phase::kWaiting) return {};
  return {report->missing.begin(), report->missing.end()};
}

// One that has lost all of several others is likelier to be cut off than they are.
void blame_lone_coordinator(const InPlaceStep& step, std::set<std::string>& absent) {
  const auto others = std::ranges::count_if(step.state.pods, &PlannedPod::is_member) - 1;
  const RestartStatus* report = step.present_report();
  if (others > 1 && report != nullptr && report->missing_count == others &&
      !absent.contains(step.state.coordinator))
    absent = {step.state.coordinator};
}

bool is_on_lost_node(const InPlaceStep& step, const Pod* pod) {
  return pod != nullptr && step.observed.lost_nodes.contains(pod->node);
}

// A node that is not ready may still run its pods. So a member there is given up only if the job does not
// seem to be training.
bool may_be_training(const InPlaceStep& step) {
  if (!step.state.is_intact) return false;
  if (!step.observed.coordinator.is_silent || !is_on_lost_node(step, step.pod_named(step.state.coordinator)))
    return true;
  return std::ranges::all_of(step.state.pods, [&](const PlannedPod& planned) {
    return !planned.is_member() || is_on_lost_node(step, step.pod_of(planned));
  });
}

// A container does not end while it has a process that cannot be killed, so its kubelet may never tell of
// these causes. Of any other, Kubernetes knows more.
std::optional<Failure> own_account_of(const InPlaceStep& step, const std::string& name) {
  const std::optional<RestartStatus>& report = step.observed.coordinator.report;
  if (!report || !report->departures.contains(name)) return std::nullopt;
  const Failure failure = failure_of(report->departures.at(name));
  const bool is_known =
      failure.kind == FailureKind::kCleanupFailed || failure.kind == FailureKind::kGpuUnhealthy;
  return is_known ? std::optional(failure) : std::nullopt;
}

void find_failed_pods(const InPlaceStep& step, const std::set<std::string>& absent,
                      std::vector<Loss>& losses) {
  const bool training = may_be_training(step);
  for (PlannedPod& planned : step.state.pods) {
    if (planned.uid.empty()) continue;
    const std::string name = step.name_of(planned);
    const Pod* pod = step.pod_of(planned);
    if (pod != nullptr && pod->failure) {
      losses.push_back({*pod->failure, &planned});
    } else if (pod == nullptr || pod->deletion_deadline) {
      losses.push_back({{FailureKind::kPodDeleted, 0, cat("pod ", name, " was deleted")}, &planned});
    } else if (pod->succeeded) {
      losses.push_back({{FailureKind::kPodStopped, 0, cat("pod ", name, " was stopped")}, &planned});
    } else if (std::optional<Failure> own = own_account_of(step, name)) {
      losses.push_back({*std::move(own), &planned});
    } else if (is_on_lost_node(step, pod) && (!planned.is_member() || !training || absent.contains(name))) {
      losses.push_back(
          {{FailureKind::kNodeLost, 0, cat("node ", pod->node, " was lost with pod ", name)}, &planned});
    }
  }
}

Failure absence_of(const InPlaceStep& step, const PlannedPod& planned, Seconds limit) {
  const Pod& pod = *step.pod_of(planned);
  if (lacks_its_list(step)) {
    const Status& before = step.observed.status;
    return {FailureKind::kNeverArrived, 0,
            cat("pod ", pod.name, " did not get the list of members within ", limit.count(), " s",
                before.reason == Reason::kBlocked ? ": " + before.message : "")};
  }
  const RestartStatus* report = step.present_report();
  const std::string text = cat("pod ", pod.name, " on ", pod.node,
                               " has been out of reach of the others for ", limit.count(), " s");
  if (report != nullptr && report->attempt_version < planned.first_version)
    return {FailureKind::kNeverArrived, 0, text};
  // The cause that ended an earlier list's attempt is about a pod that has gone since.
  if (report == nullptr || !report->stop_cause || report->attempt_version < step.state.version)
    return {FailureKind::kWorkerLost, 0, text};
  return {FailureKind::kWorkerLost, 0, cat(text, ": ", report->stop_cause->text)};
}

void find_absent_members(const InPlaceStep& step, std::set<std::string> absent, std::vector<Loss>& losses) {
  const CoordinatorObservation& coordinator = step.observed.coordinator;
  // A new operator has yet to ask.
  if (step.state.is_intact && absent.empty() && !coordinator.has_answered() && !coordinator.is_silent) return;
  const Status& before = step.observed.status;
  if (step.status.attempt != before.attempt || step.state.heard_version != before.in_place->heard_version)
    step.state.missing_since.reset();
  const Seconds start_timeout(step.job.start_timeout_seconds);
  const Seconds limit = lacks_its_list(step) ? start_timeout : std::min(kLongestAbsence, start_timeout);
  if (!has_lasted(step, step.state.missing_since, !absent.empty(), limit)) return;
  blame_lone_coordinator(step, absent);
  for (PlannedPod& planned : step.state.pods) {
    if (planned.is_member() && absent.contains(step.name_of(planned)))
      losses.push_back({absence_of(step, planned, limit), &planned});
  }
}

// As under Recreate, only a pod that is still pulling its images is no fault of the job's.
Failure late_start_of(const InPlaceStep& step, const Pod& pod) {
  const bool is_slow = !pod.obstacle || pod.obstacle->kind == Obstacle::Kind::kPullingImage;
  return {is_slow ? FailureKind::kSlowStart : FailureKind::kNeverArrived, 0,
          cat("pod ", pod.name, " did not start within ", step.job.start_timeout_seconds, " s",
              pod.obstacle ? ": " + pod.obstacle->message : "")};
}

// Pods that have a node and do not start, while the job cannot do without them and others wait.
void find_late_pods(const InPlaceStep& step, std::vector<Loss>& losses) {
  const std::vector<bool> is_short = step.short_entries(&InPlaceStep::is_ready);
  std::vector<PlannedPod*> late;
  bool any_waits = false;
  for (PlannedPod& planned : step.state.pods) {
    any_waits = any_waits || step.is_ready(planned);
    if (is_short[planned.entry] && step.is_scheduled(planned) && !step.is_ready(planned))
      late.push_back(&planned);
  }
  const bool have_nodes = std::ranges::count(step.short_entries(&InPlaceStep::is_scheduled), true) == 0;
  if (!has_lasted(step, step.state.starting_since, any_waits && have_nodes && !late.empty(),
                  Seconds(step.job.start_timeout_seconds)))
    return;
  // Events are read for only one pod, so others that seem slow may be stuck as that one is.
  Failure cause = late_start_of(step, *step.pod_of(*late.front()));
  for (const PlannedPod* planned : late) {
    if (cause.kind != FailureKind::kSlowStart) break;
    if (Failure each = late_start_of(step, *step.pod_of(*planned)); each.kind != cause.kind)
      cause = std::move(each);
  }
  for (PlannedPod* planned : late) {
    // The pod that the cause names goes first, so that its node is the one to be blamed.
    const bool is_named = late_start_of(step, *step.pod_of(*planned)) == cause;
    losses.insert(is_named ? losses.begin() : losses.end(), {cause, planned});
  }
}

// A pod that the job cannot do without, and that has been unable to start for too long.
PlannedPod* find_stuck_pod(const InPlaceStep& step) {
  const std::vector<bool> is_short = step.short_entries(&InPlaceStep::is_ready);
  const auto stuck = std::ranges::find_if(step.state.pods, [&](const PlannedPod& planned) {
    const Pod* pod = step.pod_of(planned);
    return is_short[planned.entry] && cannot_start(step, pod) && is_past_start_timeout(step, *pod);
  });
  return stuck == step.state.pods.end() ? nullptr : &*stuck;
}

// For each entry, whether it cannot expect its minimum from the pods that are ready, and those that have a
// node and are on their first try.
std::vector<bool> entries_in_need(const InPlaceStep& step, const std::vector<Loss>& losses) {
  const auto is_promising = [&](const PlannedPod& planned) {
    return step.is_ready(planned) || (planned.replacements == 0 && step.is_scheduled(planned));
  };
  std::vector<int> promising(step.job.workers.size());
  for (const PlannedPod& planned : step.state.pods) promising[planned.entry] += is_promising(planned) ? 1 : 0;
  for (const Loss& loss : losses) promising[loss.planned->entry] -= is_promising(*loss.planned) ? 1 : 0;
  std::vector<bool> in_need(promising.size());
  for (const api::Worker& entry : step.job.workers)
    in_need[entry.entry] = promising[entry.entry] < entry.min_replicas.value_or(entry.replicas);
  return in_need;
}

// Several pods that are lost together cost one restart, and a pod that the job can do without costs none.
bool costs_restart(const InPlaceStep& step, const PlannedPod& planned, const std::vector<bool>& in_need) {
  if (step.state.is_intact) return planned.is_member();
  return planned.id.serial > step.state.counted_serial && in_need[planned.entry];
}

void note_bad_node(const InPlaceStep& step, const Pod& pod, const Failure& failure, bool is_counted) {
  if (failure.kind == FailureKind::kGpuUnhealthy) {
    note_unhealthy_gpu(step.status.bad_nodes, step.resolved, pod.node, failure.message);
  } else if (is_counted) {
    note_failed_pod(step.status.bad_nodes, step.resolved, step.nodes(), pod.node, failure);
  }
}

// Returns false if the job has failed.
bool count_loss(const InPlaceStep& step, const Loss& loss) {
  const Failure& failure = loss.failure;
  Status& status = step.status;
  record_failure(step, status.attempt, failure);
  step.state.failed_version = step.state.version;
  const auto fail = [&](Reason reason) {
    status.enter(Phase::kFailed, reason, failure.message);
    return false;
  };
  if (failure.kind == FailureKind::kInvalid) return fail(Reason::kInvalid);
  if (!failure.is_disruption()) {
    if (std::ranges::count(step.job.fatal_exit_codes, failure.exit_code) > 0)
      return fail(Reason::kFatalExitCode);
    ++step.state.by_operator.failures;
    sum_counts(step);
    if (status.failures > step.job.backoff_limit) return fail(Reason::kBackoffLimitExceeded);
  }
  count_restart(step, name_of(failure.kind), cat("replacing pod ", step.name_of(*loss.planned)));
  return true;
}

// Kueue has finished with a group once all its pods have ended, so the next pods must be another.
bool start_new_kueue_group(const InPlaceStep& step) {
  const std::vector<PlannedPod>& pods = step.state.pods;
  const auto is_made = [](const PlannedPod& planned) { return !planned.uid.empty(); };
  if (!render::is_kueue_group(step.job) || std::ranges::any_of(pods, is_made)) return false;
  step.status.retry_time = std::ranges::max(pods, {}, &PlannedPod::not_before).not_before;
  step.state.group_replacements = std::ranges::max(pods, {}, &PlannedPod::replacements).replacements;
  give_up_all_pods(step);
  return true;
}

bool holds_part_of_cluster(const InPlaceStep& step) {
  bool any = false;
  bool gated = false;
  for (const PlannedPod& planned : step.state.pods) {
    const Pod* pod = step.pod_of(planned);
    if (pod == nullptr) continue;
    if (!pod->node.empty()) return true;
    any = true;
    gated = gated || (pod->gated && !step.observed.refusal);
  }
  // Pods without a node still hold their share of a quota. Those that wait in Kueue's queue are left alone,
  // since requeueing would lose their place.
  return !gated && (keeps_others_waiting(step) || (any && (withholds_gpus(step) || step.observed.refusal)));
}

}  // namespace

bool replace_lost_pods(const InPlaceStep& step) {
  std::vector<Loss> losses;
  const std::set<std::string> absent = absent_members(step);
  find_failed_pods(step, absent, losses);
  if (losses.empty()) find_absent_members(step, absent, losses);
  const Pod* stuck = nullptr;
  if (losses.empty()) {
    find_late_pods(step, losses);
    if (!losses.empty() && cannot_start(step, step.pod_of(*losses.front().planned)))
      stuck = step.pod_of(*losses.front().planned);
  }
  if (PlannedPod* planned = losses.empty() ? find_stuck_pod(step) : nullptr) {
    stuck = step.pod_of(*planned);
    // It is a failure only if other pods have been waiting for it.
    if (!stuck->node.empty() &&
        std::ranges::any_of(step.state.pods, [&](const PlannedPod& each) { return step.is_ready(each); }))
      losses.push_back({late_start_of(step, *stuck), planned});
  }
  if (losses.empty() && stuck == nullptr) return false;

  // Members come first, and then the likeliest cause.
  std::ranges::stable_sort(losses, {}, [](const Loss& loss) {
    return std::tuple(!loss.planned->is_member(), loss.failure.kind, loss.failure.time_ms);
  });
  const std::vector<bool> in_need = entries_in_need(step, losses);
  bool counted = false;
  for (const Loss& loss : losses) {
    const Pod* pod = step.pod_of(*loss.planned);
    const bool counts = !counted && costs_restart(step, *loss.planned, in_need);
    if (pod != nullptr && pod->has_logs && !pod->deletion_deadline && !counted) {
      step.state.kept_pod = pod->name;
      step.state.kept_pod_overdue = step.observed.now + Seconds(step.job.grace_seconds()) + kKubeletDelay;
    }
    if (pod != nullptr) note_bad_node(step, *pod, loss.failure, counts);
    if (counts) {
      counted = true;
      if (!count_loss(step, loss)) return true;
    } else if (!counted) {
      step.decision.events.push_back({true, std::string(name_of(loss.failure.kind)), loss.failure.message});
    }
  }
  if (stuck != nullptr) {
    give_up_all_pods(step);
    requeue_for_start_error(step, *stuck);
    return true;
  }
  for (const Loss& loss : losses) plan_replacement(step, *loss.planned, loss.failure.kind);
  step.state.starting_since.reset();
  if (!start_new_kueue_group(step)) return false;
  step.wait(Phase::kPending, Reason::kCreating);
  return true;
}

bool requeue_if_short_of_nodes(const InPlaceStep& step) {
  const std::vector<bool> is_short = step.short_entries(&InPlaceStep::is_scheduled);
  const bool stuck = std::ranges::any_of(step.state.pods, [&](const PlannedPod& planned) {
    if (!is_short[planned.entry]) return false;
    const Pod* pod = step.pod_of(planned);
    if (pod != nullptr) return pod->node.empty();
    return step.observed.refusal || lacks_gpus(step, step.job.workers[planned.entry]) ||
           blocking_pod(step, planned) != nullptr;
  });
  if (!is_due_for_requeue(step, stuck && holds_part_of_cluster(step))) return false;
  give_up_all_pods(step);
  requeue(step, step.status.message);
  return true;
}

}  // namespace gradkeel::control
