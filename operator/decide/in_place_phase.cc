#include <algorithm>

#include "common/text/text.h"
#include "operator/decide/in_place_step.h"

namespace gradkeel::control {
namespace {

// Why a planned pod is not ready.
struct Delay {
  Reason reason{};
  std::string text;
  bool is_routine = false;  // nothing is known to be in its way
};

Delay delay_of_unmade(const InPlaceStep& step, const PlannedPod& planned) {
  const std::string name = step.name_of(planned);
  if (planned.not_before > step.observed.now) {
    return {Reason::kCreating,
            cat("pod ", name, " will be created after a back-off, at ", kube::timestamp(*planned.not_before)),
            true};
  }
  if (const Pod* earlier = blocking_pod(step, planned)) {
    if (earlier->held.gpus.empty())
      return {Reason::kWaitingForPods, cat("waiting for pod ", earlier->name, " to end"), true};
    return {
        Reason::kWaitingForGpus,
        cat("waiting for GPUs: pod ", earlier->name, " on ", earlier->held.node,
            " has not ended, and may still be using them; once it is surely gone, delete it with --force"),
        !step.observed.lost_nodes.contains(earlier->node)};
  }
  if (step.observed.refusal) return {Reason::kBlocked, step.observed.refusal->message};
  if (const auto& admission = step.observed.gpus.admission; admission && !admission->message.empty())
    return {Reason::kWaitingForGpus, admission->message};
  return {Reason::kCreating, "creating the pods", true};
}

Delay delay_of(const InPlaceStep& step, const PlannedPod& planned) {
  const Pod* pod = step.pod_of(planned);
  if (pod == nullptr) return delay_of_unmade(step, planned);
  const Reason reason = pod->node.empty() ? Reason::kScheduling : Reason::kStarting;
  if (!pod->obstacle)
    return {reason, cat("waiting for the pods to ", pod->node.empty() ? "be scheduled" : "start"), true};
  const auto& gpus = step.observed.gpus.wait_message;
  return {reason, cat(gpus && pod->node.empty() ? *gpus + "; " : "", "pod ", pod->name, ": ",
                      pod->obstacle->message)};
}

// Of the pods that are not ready, one that the job needs, that is held up, and that has come least far.
std::optional<Delay> worst_delay(const InPlaceStep& step) {
  const std::vector<bool> is_short = step.short_entries(&InPlaceStep::is_ready);
  std::optional<Delay> worst;
  std::tuple<bool, bool, bool, Reason> worst_order;
  for (const PlannedPod& planned : step.state.pods) {
    if (step.is_ready(planned)) continue;
    Delay delay = delay_of(step, planned);
    const std::tuple order(!is_short[planned.entry], step.is_scheduled(planned), delay.is_routine,
                           delay.reason);
    if (worst && worst_order <= order) continue;
    worst = std::move(delay);
    worst_order = order;
  }
  return worst;
}

// The failure that the job is restarting after, or else what it does.
std::string restart_message(const InPlaceStep& step) {
  const std::optional<LastFailure>& last = step.status.last_failure;
  return last && last->attempt + 1 == step.status.attempt ? last->message : "the job's size is changing";
}

// A job that has run is restarting until it runs again.
void enter_waiting(const InPlaceStep& step, const Delay& delay) {
  Status& status = step.status;
  if (status.phase == Phase::kRunning || status.phase == Phase::kRestarting) {
    status.enter(Phase::kRestarting, delay.is_routine ? Reason::kRestarting : delay.reason,
                 delay.is_routine ? restart_message(step) : delay.text);
    return;
  }
  const bool have_nodes = std::ranges::count(step.short_entries(&InPlaceStep::is_scheduled), true) == 0;
  status.enter(have_nodes ? Phase::kStarting : Phase::kPending, delay.reason, delay.text);
}

std::optional<std::string> member_warning(const InPlaceStep& step) {
  for (const PlannedPod& planned : step.state.pods) {
    if (!planned.is_member()) continue;
    const Pod& pod = *step.pod_of(planned);
    if (step.observed.lost_nodes.contains(pod.node))
      return cat("pod ", pod.name, ": node ", pod.node, " is not ready");
    if (pod.other_container_error) return cat("pod ", pod.name, ": ", *pod.other_container_error);
  }
  return std::nullopt;
}

void enter_running(const InPlaceStep& step) {
  if (const auto& late = step.observed.late_ranks)
    return step.status.enter(Phase::kRunning, Reason::kRankLate, *late);
  std::vector<std::string> parts;
  const auto members = std::ranges::count_if(step.state.pods, &PlannedPod::is_member);
  if (members < std::ssize(step.state.pods)) {
    parts.push_back(cat("running with ", members, " of ", step.state.pods.size(), " pods, at world size ",
                        step.status.world_size));
    parts.push_back(worst_delay(step).value_or(Delay{.text = "the others are about to join"}).text);
  }
  if (std::optional<std::string> warning = member_warning(step)) parts.push_back(*std::move(warning));
  step.status.enter(Phase::kRunning, Reason::kRunning,
                    parts.empty() ? "every pod is running" : join(parts, "; "));
}

void follow_report(const InPlaceStep& step, const RestartStatus& report) {
  Status& status = step.status;
  const bool is_of_this_list = report.attempt_version == step.state.version;
  if (report.phase == RestartStatus::Phase::kEnded) return;  // the pods' exits will say how
  if (is_of_this_list && report.phase == RestartStatus::Phase::kRunning) return enter_running(step);
  const bool is_counted = status.last_failure && status.last_failure->attempt >= report.attempt;
  if (is_of_this_list && report.phase == RestartStatus::Phase::kStopping && !is_counted) {
    if (!report.stop_cause) return enter_running(step);
    const bool may_restart = status.failures < step.job.backoff_limit;
    return status.enter(may_restart ? Phase::kRestarting : status.phase, Reason::kStopping,
                        report.stop_cause->text);
  }
  if (report.phase == RestartStatus::Phase::kWaiting && !report.missing.empty() && is_of_this_list &&
      !is_counted) {
    return status.enter(Phase::kRestarting, Reason::kWaitingForPods,
                        cat("waiting for pod ", report.missing.front(),
                            report.stop_cause ? ": " + report.stop_cause->text : ""));
  }
  if (report.attempt >= 0 && is_counted) status.phase = Phase::kRestarting;
  enter_waiting(step, {Reason::kStarting, "waiting for the pods to reach each other", true});
}

}  // namespace

void describe_job(const InPlaceStep& step, const std::optional<std::string>& held_up) {
  const InPlaceStatus& state = step.state;
  if (held_up) {
    // A pod that is merely using its grace period needs no explaining.
    const bool is_routine = std::ranges::all_of(state.former_members, [&](const FormerMember& member) {
      return member.last_version == state.version && step.observed.now < member.grace_ends;
    });
    for (const FormerMember& member : state.former_members) {
      if (step.observed.now < member.grace_ends) step.decision.reconcile_by(member.grace_ends);
    }
    return enter_waiting(step, {Reason::kWaitingForPods, *held_up, is_routine});
  }
  if (!state.is_intact)
    return enter_waiting(step, worst_delay(step).value_or(Delay{Reason::kStarting, "", true}));
  if (const auto& refusal = step.observed.list_refusal)
    return enter_waiting(step, {Reason::kBlocked, *refusal});
  if (const RestartStatus* report = step.present_report()) return follow_report(step, *report);

  // Where the operator cannot reach pods, it can only trust that a list which it has handed out is training.
  const bool is_trusted = step.observed.coordinator.is_silent && state.heard_version < state.version &&
                          step.pod_of(state.pods.front())->has_list(state.version);
  if (is_trusted || step.status.phase == Phase::kRunning) {
    enter_running(step);
  } else if (state.heard_version < state.version) {
    enter_waiting(step, {Reason::kStarting, "waiting for the pods to reach each other", true});
  }
}

}  // namespace gradkeel::control
