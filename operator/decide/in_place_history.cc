#include <algorithm>

#include "common/text/text.h"
#include "operator/decide/bad_nodes.h"
#include "operator/decide/in_place_step.h"

namespace gradkeel::control {
namespace {

constexpr size_t kMostSidecarCauses = 32;  // all that a MemberList can carry

// The counts come from a user's pod, and each cause becomes a series of the operator's metrics.
void merge_sidecar_counts(RestartCounts& known, RestartCounts heard) {
  const std::map<std::string, int> causes = std::exchange(heard.by_cause, {});
  known.merge(heard);
  for (const auto& [cause, count] : causes) {
    if (known.by_cause.size() < kMostSidecarCauses || known.by_cause.contains(cause))
      known.by_cause[cause] = std::max(known.by_cause[cause], count);
  }
}

void raise_attempt(Status& status, int least) { status.attempt = std::max(status.attempt, least); }

// The rank's GPU is known only if that rank is still in the same pod.
NodeOrGpu blamed_for(const InPlaceStep& step, const FailedAttempt& failed) {
  const Pod* pod = step.pod_named(failed.member);
  if (pod == nullptr) return {};
  const std::vector<RankStatus>& ranks = step.observed.status.ranks;
  const int rank = failed.cause.rank;
  const bool is_listed = rank >= 0 && rank < std::ssize(ranks) && ranks[rank].pod == pod->name;
  return {pod->node, is_listed ? ranks[rank].gpu.uuid : ""};
}

// The coordinator keeps only its latest few, so after a long absence the earlier ones are only counted.
void record_failed_attempts(const InPlaceStep& step, const RestartStatus& report) {
  // The operator may have found a pod's failure before it heard of these, which were earlier.
  std::optional<LastFailure> later;
  if (std::max(report.attempt_version, step.state.version - 1) <= step.state.failed_version)
    later = step.status.last_failure;
  for (const FailedAttempt& failed : report.failures) {
    if (failed.attempt <= step.state.recorded_attempt) continue;
    step.state.recorded_attempt = failed.attempt;
    record_failure(step, failed.attempt, failure_of(failed.cause));
    note_failed_attempt(step.status.bad_nodes, step.resolved, step.nodes(), failed, blamed_for(step, failed));
    if (report.phase != RestartStatus::Phase::kEnded) raise_attempt(step.status, failed.attempt + 1);
  }
  if (!later) return;
  later->attempt = std::max(later->attempt, report.attempt);
  step.status.last_failure = later;
}

void record_report(const InPlaceStep& step, const RestartStatus& report) {
  InPlaceStatus& state = step.state;
  merge_sidecar_counts(state.by_sidecars, report.counts);
  state.heard_version = std::max(state.heard_version, std::min(report.version, state.version));
  // An attempt of a list that has been given up is over, or soon will be.
  const bool goes_on = state.is_intact && report.attempt_version == state.version;
  raise_attempt(step.status, report.attempt + (goes_on ? 0 : 1));
  record_failed_attempts(step, report);
}

// A launcher always leaves its PodExit, unless the termination message could not be written.
std::optional<JobEnd> end_of(const InPlaceStep& step, const Pod& pod) {
  if (pod.exit) return pod.exit->end;
  const auto is_this_member = [&](const PlannedPod& planned) {
    return planned.is_member() && planned.uid == pod.uid;
  };
  if (pod.succeeded && !pod.deletion_deadline && std::ranges::any_of(step.state.pods, is_this_member))
    return JobEnd::kSucceeded;
  return std::nullopt;
}

Reason reason_for(JobEnd end) {
  switch (end) {
    case JobEnd::kSucceeded:
      return Reason::kSucceeded;
    case JobEnd::kBackoffLimitExceeded:
      return Reason::kBackoffLimitExceeded;
    case JobEnd::kFatalExitCode:
      return Reason::kFatalExitCode;
    case JobEnd::kInvalid:
      break;
  }
  return Reason::kInvalid;
}

void record_last_failure(const InPlaceStep& step, JobEnd end, const Pod& pod) {
  const bool succeeded = end == JobEnd::kSucceeded;
  const int attempt = step.status.attempt - (succeeded ? 1 : 0);
  // A job that has succeeded tells of its last failure, and not of which attempt that was. It is news only
  // if the counts are.
  const bool has_more_restarts =
      step.state.by_sidecars.restarts() > step.observed.status.in_place->by_sidecars.restarts();
  if (step.state.recorded_attempt < attempt && (has_more_restarts || !succeeded) &&
      !pod.exit_cause.text.empty())
    record_failure(step, attempt, failure_of(pod.exit_cause));
}

// The pods of a finished job are stopped or deleted, and its user takes its checkpoint to be complete. So it
// finishes only once every member's exit program has ended, unless it has been suspended or is out of time.
bool wait_for_exit_programs(const InPlaceStep& step) {
  InPlaceStatus& state = step.state;
  Time until = state.ending_since.value_or(step.observed.now) + kLongestExitProgram + kKubeletDelay;
  if (step.job.active_deadline_seconds && step.status.start_time)
    until = std::min(until, *step.status.start_time + Seconds(*step.job.active_deadline_seconds));
  const auto writing = std::ranges::find_if(state.pods, [&](const PlannedPod& planned) {
    const Pod* pod = step.pod_of(planned);
    return planned.is_member() && pod != nullptr && !pod->ended && !pod->trainer_ended &&
           !step.observed.lost_nodes.contains(pod->node);
  });
  if (writing == state.pods.end() || step.job.suspend || step.observed.now >= until) return false;
  state.ending_since = state.ending_since.value_or(step.observed.now);
  step.decision.reconcile_by(until);
  step.status.enter(
      step.status.phase, Reason::kWaitingForPods,
      cat("the job has ended; waiting for pod ", step.name_of(*writing), " to write its last checkpoint"));
  return true;
}

bool has_checkpointer(const InPlaceStep& step) {
  return step.state.ending_since || step.state.by_sidecars.saved_version > 0 ||
         std::ranges::any_of(step.observed.pods,
                             [](const Pod& pod) { return pod.exit && pod.exit->has_exit_program; });
}

void finish_as(const InPlaceStep& step, JobEnd end, const Pod& pod) {
  if (pod.exit) step.status.attempt = std::max(pod.exit->attempt, 0);
  if (pod.exit && !step.state.ending_since) record_last_failure(step, end, pod);
  if (has_checkpointer(step) && wait_for_exit_programs(step)) return;
  const bool succeeded = end == JobEnd::kSucceeded;
  step.status.enter(succeeded ? Phase::kSucceeded : Phase::kFailed, reason_for(end),
                    succeeded ? "every rank has finished" : pod.exit_cause.text);
}

}  // namespace

void record_sidecars_restarts(const InPlaceStep& step) {
  InPlaceStatus& state = step.state;
  const int before = state.by_sidecars.restarts();
  if (const auto& report = step.observed.coordinator.report) record_report(step, *report);
  for (const Pod& pod : step.observed.pods) {
    if (!pod.exit) continue;
    merge_sidecar_counts(state.by_sidecars, pod.exit->counts);
    // The loss of a member of the intact list is yet to be counted, which raises the number once more.
    raise_attempt(step.status, pod.exit->attempt + (state.is_intact || pod.exit->end ? 0 : 1));
  }
  sum_counts(step);
  if (const int more = state.by_sidecars.restarts() - before; more > 0) {
    step.decision.events.push_back(
        {false, std::string(name_of(Reason::kRestarting)),
         cat("the ranks were restarted in place", more > 1 ? cat(' ', more, " times") : "", ", as attempt ",
             step.status.attempt)});
  }
}

bool finish_if_ended(const InPlaceStep& step) {
  for (const Pod& pod : step.observed.pods) {
    if (const std::optional<JobEnd> end = end_of(step, pod); end && step.observed.status.in_place) {
      finish_as(step, *end, pod);
      return true;
    }
  }
  // The pod that told of the end has been deleted since, and the next to exit will tell again.
  if (step.state.ending_since && wait_for_exit_programs(step)) return true;
  step.state.ending_since.reset();
  // The operator allowed a restart before it had heard of all the sidecars' failures.
  Status& status = step.status;
  const std::optional<RestartStatus>& report = step.observed.coordinator.report;
  if (status.failures <= step.job.backoff_limit || step.state.by_operator.failures == 0 ||
      !status.last_failure || (report && report->phase == RestartStatus::Phase::kEnded))
    return false;
  status.enter(Phase::kFailed, Reason::kBackoffLimitExceeded, status.last_failure->message);
  return true;
}

void record_failure(const InPlaceStep& step, int attempt, const Failure& failure) {
  step.decision.events.push_back({true, std::string(name_of(failure.kind)), failure.message});
  step.status.last_failure = {attempt, step.observed.now, failure.kind, failure.message};
}

void count_restart(const InPlaceStep& step, std::string_view cause, const std::string& what_happens) {
  ++step.state.by_operator.by_cause[std::string(cause)];
  step.state.counted_serial = step.state.last_serial;
  ++step.status.attempt;
  sum_counts(step);
  step.status.enter(Phase::kRestarting, Reason::kRestarting, what_happens);
  step.decision.events.push_back({false, std::string(name_of(Reason::kRestarting)),
                                  cat(what_happens, ", for attempt ", step.status.attempt)});
}

void sum_counts(const InPlaceStep& step) {
  const InPlaceStatus& state = step.state;
  step.status.failures = state.by_sidecars.failures + state.by_operator.failures;
  step.status.restarts_by_cause = state.by_sidecars.by_cause;
  for (const auto& [cause, count] : state.by_operator.by_cause) step.status.restarts_by_cause[cause] += count;
}

}  // namespace gradkeel::control
