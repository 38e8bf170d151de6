#include "operator/decide/admission.h"

#include <algorithm>

#include "common/text/text.h"
#include "operator/decide/in_place_step.h"

namespace gradkeel::control {
namespace {

enum class PodRole : uint8_t { kAdmitted, kForAutoscaler, kWithheld };

const Admission::Pods* entry_of(const render::ResolvedJob& resolved, int worker, const Admission& admission) {
  const auto found = admission.entries.find(resolved.layout.workers[worker].entry);
  return found == admission.entries.end() ? nullptr : &found->second;
}

bool needs_new_node(const Pod& pod) {
  return !pod.excluded_nodes.empty() && pod.excluded_nodes != render::kReservedNodes;
}

// By worker. An entry's admitted pods are those that have come furthest.
std::vector<PodRole> roles_of(const render::ResolvedJob& resolved, const PodsByWorker& pods,
                              const Admission& admission) {
  const auto order = [&](int worker) {
    const Pod* pod = pods[worker];
    return pod == nullptr ? 2 : !pod->node.empty() ? 0 : needs_new_node(*pod) ? 3 : 1;
  };
  const bool is_admitted = admission.state == Admission::State::kAdmitted;
  std::vector<PodRole> roles(pods.size(), PodRole::kWithheld);
  std::map<int, Admission::Pods> left = admission.entries;
  const auto hand_out = [&](int rank, PodRole role, int Admission::Pods::* count) {
    for (int worker = 0; worker < std::ssize(pods); ++worker) {
      if (roles[worker] != PodRole::kWithheld || order(worker) != rank) continue;
      if (pods[worker] != nullptr && admission.surrendered.contains(pods[worker]->name)) continue;
      const auto entry = left.find(resolved.layout.workers[worker].entry);
      if (entry == left.end() ? is_admitted : (entry->second.*count)-- > 0) roles[worker] = role;
    }
  };
  for (const int rank : {0, 1, 2, 3}) hand_out(rank, PodRole::kAdmitted, &Admission::Pods::admitted);
  for (const int rank : {3, 1, 2}) hand_out(rank, PodRole::kForAutoscaler, &Admission::Pods::for_autoscaler);
  return roles;
}

// Whether the scheduler has refused a pod that need exclude nothing now, or that excludes all the nodes with
// room for it. Any other change is no reason to replace it, or it would never reach its start timeout.
bool is_wrongly_kept_off(const Pod& pod, const Admission::Pods& entry) {
  return !pod.excluded_nodes.empty() && pod.obstacle &&
         (!entry.excludes_any() ||
          (!entry.counted_nodes.empty() && std::ranges::includes(pod.reserved_nodes, entry.counted_nodes)));
}

// The pods without a node that exclude other nodes than they now should. A pod's affinity cannot change.
std::vector<const Pod*> outdated_pods(const Step& step, const Admission& admission) {
  std::vector<const Pod*> outdated;
  if (admission.delays_pods) return outdated;
  const std::vector<PodRole> roles = roles_of(step.resolved, step.pods, admission);
  for (int worker = 0; worker < std::ssize(roles); ++worker) {
    const Pod* pod = step.pods[worker];
    const Admission::Pods* entry = entry_of(step.resolved, worker, admission);
    if (pod == nullptr || entry == nullptr || pod->ended || !pod->node.empty()) continue;
    if (roles[worker] == PodRole::kAdmitted ? needs_new_node(*pod) || is_wrongly_kept_off(*pod, *entry)
                                            : pod->excluded_nodes != entry->present_nodes.hash())
      outdated.push_back(pod);
  }
  return outdated;
}

// As when one of several nodes that it needs has been added.
bool holds_gpus_unadmitted(const Admission& admission) {
  return admission.state == Admission::State::kTooLarge && !admission.delays_pods &&
         std::ranges::any_of(admission.entries, [](const auto& each) {
           return each.second.admitted > 0 && !each.second.present_nodes.empty();
         });
}

bool is_stored_as_admitted(const Status& status) { return status.has_gpus() && !status.queue.too_large; }

void describe_too_large(const Observed& observed, const Admission& admission, Status& status) {
  if ((status.phase != Phase::kPending && status.phase != Phase::kRestarting) ||
      status.diagnosing_failure() || (status.reason == Reason::kBlocked && observed.refusal))
    return;
  const auto pending = std::ranges::find_if(observed.pods, [](const Pod& pod) {
    return pod.node.empty() && !pod.ended && !pod.deletion_deadline && pod.obstacle;
  });
  // What the present nodes lack is then no cause for concern.
  if (pending != observed.pods.end() && pending->obstacle->kind == Obstacle::Kind::kAwaitingNode)
    return status.enter(Phase::kPending, Reason::kScheduling,
                        cat("pod ", pending->name, ": ", pending->obstacle->message));
  status.enter(Phase::kPending, admission.position > 0 ? Reason::kWaitingForGpus : Reason::kClusterTooSmall,
               pending == observed.pods.end()
                   ? admission.message
                   : cat(admission.message, "; pod ", pending->name, ": ", pending->obstacle->message));
}

}  // namespace

JobReport report_of(const render::ResolvedJob& resolved, Time created, const Observed& observed) {
  const Status& status = observed.status;
  const api::TrainingJob& job = resolved.job;
  JobReport report{{.holder = {cat(job.name_space, '/', job.name), job.uid},
                    .created = created,
                    .sequence = status.queue.sequence > 0 ? status.queue.sequence : observed.gpus.sequence,
                    .priority = status.queue.priority,
                    .refused_time = status.queue.refused_time,
                    .may_make_pods = is_stored_as_admitted(status),
                    .keeps_pods = job.restarts_in_place &&
                                  (status.phase == Phase::kRunning || status.phase == Phase::kRestarting)}};
  if (!status.has_gpus()) return report;
  report.is_refused =
      status.reason == Reason::kBlocked || status.retry_time ||
      std::ranges::any_of(observed.pods, [&](const Pod& pod) {
        return !job.restarts_in_place && pod.attempt != status.attempt && !pod.ended && !pod.node.empty();
      });
  const PodsByWorker pods = by_worker(resolved, observed.pods);
  for (int worker = 0; worker < std::ssize(pods); ++worker) {
    const api::Worker& asked = resolved.layout.workers[worker];
    const Pod* pod = pods[worker];
    if (!asked.uses_gpus()) continue;
    if (pod != nullptr && !pod->node.empty()) {
      report.job.placed.push_back({pod->name, asked.entry, pod->node, pod->ended});
    } else if (pod != nullptr) {
      report.is_refused = report.is_refused || (pod->obstacle && !needs_new_node(*pod));
    } else if (status.succeeded_workers.contains(worker)) {
      report.job.placed.push_back({resolved.pod_name(worker), asked.entry, "", true});
    }
  }
  return report;
}

bool allows_pods(const Admission& admission) {
  return admission.state == Admission::State::kAdmitted ||
         (admission.state == Admission::State::kTooLarge &&
          std::ranges::any_of(admission.entries,
                              [](const auto& each) { return each.second.for_autoscaler > 0; }));
}

std::map<int, render::PodExclusion> exclusions_of(const render::ResolvedJob& resolved,
                                                  const std::vector<Pod>& pods, const Admission& admission) {
  std::map<int, render::PodExclusion> exclusions;
  const PodsByWorker present = by_worker(resolved, pods);
  const std::vector<PodRole> roles = roles_of(resolved, present, admission);
  for (int worker = 0; worker < std::ssize(roles); ++worker) {
    const Admission::Pods* entry = entry_of(resolved, worker, admission);
    if (entry == nullptr || present[worker] != nullptr) continue;
    exclusions[worker] = roles[worker] == PodRole::kAdmitted
                             ? render::PodExclusion{entry->reserved_nodes, false, entry->reserved_gpus}
                             : render::PodExclusion{entry->present_nodes, true};
  }
  return exclusions;
}

bool follow_admission(const Step& step) {
  const std::optional<Admission>& admission = step.observed.gpus.admission;
  Status& status = step.status;
  if (!admission || !step.observed.status.has_gpus()) return false;
  if (allows_pods(*admission)) {
    if (!holds_gpus_unadmitted(*admission) &&
        (step.job.restarts_in_place || outdated_pods(step, *admission).empty()))
      return false;
    status.next_attempt();
    status.enter(Phase::kPending, Reason::kCreating,
                 "replacing the pods, since other nodes are open to them now");
    return true;
  }
  // Even if no pod is known, since the answer to a request for one may have been lost.
  status.next_attempt();
  status.gpus->reserved = false;
  const bool is_preempted = admission->state == Admission::State::kPreempted;
  status.queue.preemptions += is_preempted ? 1 : 0;
  status.enter(Phase::kPending, is_preempted ? Reason::kPreempted : Reason::kWaitingForGpus,
               admission->message);
  return true;
}

void drop_unadmitted_pods(const InPlaceStep& step) {
  const std::optional<Admission>& admission = step.observed.gpus.admission;
  if (!admission) return;
  std::set<std::string> dropped = admission->surrendered;
  for (const Pod* pod : outdated_pods(step, *admission)) dropped.insert(pod->name);
  if (dropped.empty()) return;
  const auto is_dropped = [&](const PlannedPod& planned) { return dropped.contains(step.name_of(planned)); };
  for (const PlannedPod& planned : step.state.pods) {
    if (!planned.is_member() || !is_dropped(planned)) continue;
    if (step.state.is_intact) count_restart(step, kResized, "removing pods, for a job of higher priority");
    remove_member(step, planned);
  }
  std::erase_if(step.state.pods, is_dropped);
}

void withhold_pods(const Step& step) {
  const std::optional<Admission>& admission = step.observed.gpus.admission;
  std::vector<int>& workers = step.decision.create_pods;
  if (!admission || workers.empty()) return;
  const bool is_stored =
      is_stored_as_admitted(step.observed.status) == (admission->state == Admission::State::kAdmitted);
  if (admission->delays_pods || !is_stored) return workers.clear();
  const std::vector<PodRole> roles = roles_of(step.resolved, step.pods, *admission);
  std::erase_if(workers, [&](int worker) { return roles[worker] == PodRole::kWithheld; });
}

void record_admission(const Observed& observed, Status& status) {
  using State = Admission::State;
  const std::optional<Admission>& admission = observed.gpus.admission;
  QueueStatus& queue = status.queue;
  if (queue.sequence == 0) queue.sequence = observed.gpus.sequence;
  if (status.phase == Phase::kRunning || status.phase == Phase::kSuspended) queue.refused_time.reset();
  if (admission) queue.priority = admission->priority;
  // Not a job that is requeued for lack of GPUs, as when a node has gone.
  if (admission && status.requeued && admission->state == State::kAdmitted && admission->position == 0 &&
      (admission->others_wait || admission->message.empty()))
    queue.refused_time = observed.now;
  if (!admission || status.finished() || status.requeued || status.phase == Phase::kSuspended) {
    queue.position = 0;
    queue.too_large = queue.too_large && status.has_gpus();
    return;
  }
  queue.position = admission->position;
  queue.too_large = admission->state == State::kTooLarge ||
                    (queue.too_large && status.has_gpus() && admission->state != State::kAdmitted);
  if (admission->state == State::kTooLarge && status.reason != Reason::kPreempted)
    describe_too_large(observed, *admission, status);
  if (admission->state == State::kUnknownClass && status.reason == Reason::kWaitingForGpus)
    status.reason = Reason::kBlocked;
}

bool keeps_others_waiting(const Step& step) {
  const std::optional<Admission>& admission = step.observed.gpus.admission;
  return admission && admission->others_wait;
}

bool withholds_gpus(const Step& step) {
  return keeps_others_waiting(step) ||
         (is_stored_as_admitted(step.status) && !step.status.gpus->named.empty());
}

bool lacks_gpus(const Step& step, const api::Worker& entry) {
  const std::optional<Admission>& admission = step.observed.gpus.admission;
  return admission && admission->entries.contains(entry.entry) &&
         admission->entries.at(entry.entry).admitted < entry.min_replicas.value_or(entry.replicas);
}

}  // namespace gradkeel::control
