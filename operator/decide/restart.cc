#include <algorithm>

#include "common/job/restart_delay.h"
#include "common/text/text.h"
#include "operator/decide/step.h"

namespace gradkeel::control {
namespace {

// Kubernetes notices a lost node within 55 s by default.
constexpr Seconds kLongestWaitForNodes = 90s;
constexpr Seconds kShortestRendezvousTimeout = 1min;  // a rank that fails sooner has a fault of its own

// A pod that the operator has stopped fails because of that. Only an earlier failure of it can be the cause.
bool follows_from_stop(const Pod& pod, const Status& status) {
  if (!pod.stopped || !status.diagnosing_failure() || pod.failure->is_disruption()) return false;
  return pod.failure->kind == Failure::Kind::kInterrupted ||
         pod.failure->time_ms / 1000 > status.last_failure->time.time_since_epoch().count();
}

std::optional<Failure> likeliest_cause(const Step& step) {
  std::optional<Failure> first;
  for (int worker = 0; const Pod* pod : step.pods) {
    if (pod == nullptr && !step.observed.status.ranks.empty()) {
      const std::string name = step.resolved.names.pod(step.status.attempt, worker);
      if (!first || first->kind > Failure::Kind::kPodDeleted)
        first = {Failure::Kind::kPodDeleted, 0, cat("pod ", name, " was deleted")};
    } else if (pod != nullptr && pod->failure && !follows_from_stop(*pod, step.status)) {
      if (!first || *pod->failure < *first) first = pod->failure;
    }
    ++worker;
  }
  return first;
}

bool may_be_running(const Pod* pod) { return pod != nullptr && !pod->ended && !pod->trainer_ended; }

const Pod* find_pod(const Step& step, const auto& matches) {
  const auto found =
      std::ranges::find_if(step.pods, [&](const Pod* pod) { return may_be_running(pod) && matches(*pod); });
  return found == step.pods.end() ? nullptr : *found;
}

// A node that has reported a failure was alive at the time. Until every node has, the failure may be only the
// effect of a lost node on the others.
bool every_node_has_reported(const Step& step) {
  std::set<std::string_view> reported;
  for (const Pod* pod : step.pods) {
    if (pod != nullptr && pod->failure) reported.insert(pod->node);
  }
  return find_pod(step, [&](const Pod& pod) {
           return pod.trainer_started && !reported.contains(pod.node);
         }) == nullptr;
}

// Whether the failure is a timeout while waiting for another worker to start. Ranks that meet without the
// sidecar report that as an ordinary failure of their framework.
bool gave_up_waiting(const Step& step, const Failure& cause) {
  if (cause.kind == Failure::Kind::kNeverArrived) return true;
  const auto waited = [&](const Pod* pod) {
    return pod != nullptr && pod->failure == cause && pod->trainer_started &&
           pod->running_since.value_or(Time::max()) <= step.observed.now - kShortestRendezvousTimeout;
  };
  return cause.kind == Failure::Kind::kRankFailed && std::ranges::any_of(step.pods, waited) &&
         (!step.all_made() || find_pod(step, std::not_fn(&Pod::trainer_started)) != nullptr);
}

// A worker that was late only because it pulled images is no fault of the job's. One that cannot start, or
// whose own init containers or trainer took too long, is.
void attribute_to_slow_start(const Step& step, Failure& cause) {
  const Time long_ago = step.observed.now - Seconds(step.job.start_timeout_seconds) / 2;
  const Pod* slow =
      find_pod(step, [&](const Pod& pod) { return pod.running_since.value_or(Time::max()) > long_ago; });
  const Pod* blocked = find_pod(step, [](const Pod& pod) {
    return !pod.running_since && pod.obstacle && pod.obstacle->kind != Obstacle::Kind::kPullingImage;
  });
  if (blocked != nullptr)
    cause.message += cat("; pod ", blocked->name, " cannot start: ", blocked->obstacle->message);
  if (slow == nullptr || blocked != nullptr) return;
  cause.kind = Failure::Kind::kSlowStart;
  cause.message +=
      cat("; pod ", slow->name, " was still starting", slow->obstacle ? ": " + slow->obstacle->message : "");
}

// The job then keeps its GPUs for one more attempt, but not for several in a row.
bool may_wait_for_node_again(const Step& step) {
  const std::optional<LastFailure>& last = step.status.last_failure;
  return awaits_new_node(step) &&
         (!last || last->kind != Failure::Kind::kSlowStart || last->attempt + 1 != step.status.attempt);
}

void attribute_to_lost_node(const Step& step, LastFailure& last) {
  const Pod* lost =
      find_pod(step, [&](const Pod& pod) { return step.observed.lost_nodes.contains(pod.node); });
  if (lost == nullptr) return;
  last.kind = Failure::Kind::kNodeLost;
  last.message = cat("node ", lost->node, " was lost with pod ", lost->name, ": ", last.message);
}

Time earliest_restart(const Step& step) {
  Time began = step.observed.now;
  for (const Pod* pod : step.pods) {
    if (pod != nullptr && pod->created != Time()) began = std::min(began, pod->created);
  }
  return began + restart_delay(step.status.restarts());
}

void restart(const Step& step) {
  Status& status = step.status;
  status.next_attempt();
  if (const Time time = earliest_restart(step); time > step.observed.now) status.retry_time = time;
  ++status.restarts_by_cause[std::string(name_of(status.last_failure->kind))];
  status.enter(Phase::kRestarting, Reason::kRestarting, status.last_failure->message);
}

bool is_fatal(const Step& step, const Failure& cause) {
  return std::ranges::count(step.job.fatal_exit_codes, cause.exit_code) > 0;
}

}  // namespace

bool handle_failure(const Step& step) {
  Status& status = step.status;
  std::optional<Failure> cause = likeliest_cause(step);
  if (!status.diagnosing_failure()) {
    if (!cause) return false;
    if (gave_up_waiting(step, *cause)) {
      const Pod* unscheduled = find_pod(step, [](const Pod& pod) { return pod.node.empty(); });
      if (may_wait_for_node_again(step)) {
        cause->kind = Failure::Kind::kSlowStart;
        cause->message += "; a pod was still waiting for a node from the autoscaler";
      } else if (!step.all_made() || unscheduled != nullptr) {
        const bool has_obstacle = unscheduled != nullptr && unscheduled->obstacle;
        requeue(step, cat(cause->message, has_obstacle ? cat("; pod ", unscheduled->name, ": ",
                                                             unscheduled->obstacle->message)
                                                       : ""));
        return true;
      } else {
        attribute_to_slow_start(step, *cause);
      }
    }
    status.last_failure = {status.attempt, step.observed.now, cause->kind, cause->message};
    status.partly_scheduled_since.reset();
  }
  LastFailure& last = *status.last_failure;
  if (cause && cause->kind < last.kind) last = {last.attempt, last.time, cause->kind, cause->message};
  attribute_to_lost_node(step, last);

  const bool fatal = cause && cause->kind == last.kind && is_fatal(step, *cause);
  const bool may_restart = !fatal && status.failures < step.job.backoff_limit;
  if (Failure{last.kind}.is_disruption()) {
    restart(step);
  } else if (last.kind == Failure::Kind::kInvalid) {
    status.enter(Phase::kFailed, Reason::kInvalid, last.message);
  } else if (!every_node_has_reported(step) && step.observed.now < last.time + kLongestWaitForNodes) {
    status.enter(may_restart ? Phase::kRestarting : status.phase, Reason::kStopping, last.message);
    step.decision.reconcile_by(step.observed.now + 1s);
  } else if (fatal) {
    last.message = cause->message;
    status.enter(Phase::kFailed, Reason::kFatalExitCode, last.message);
  } else {
    ++status.failures;
    may_restart ? restart(step) : status.enter(Phase::kFailed, Reason::kBackoffLimitExceeded, last.message);
  }
  return true;
}

}  // namespace gradkeel::control
