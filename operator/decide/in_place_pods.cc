#include <algorithm>

#include "common/job/restart_delay.h"
#include "common/text/text.h"
#include "operator/decide/in_place_step.h"

namespace gradkeel::control {
namespace {

// A pod that has lasted this long was not part of a crash loop. Nor was one that took part in a whole save.
constexpr Seconds kSteadyAfter = 2 * kLongestRestartDelay;

// All the pods that one decision plans share a serial. Where it can be, that is the attempt they are for.
int take_serial(const InPlaceStep& step) {
  const std::optional<InPlaceStatus>& stored = step.observed.status.in_place;
  int& last = step.state.last_serial;
  if (last == (stored ? stored->last_serial : -1)) last = std::max(last + 1, step.status.attempt);
  return last;
}

// Until then other jobs cannot have what they held, and neither can this one's new pods.
bool wait_for_pods_given_up(const InPlaceStep& step) {
  for (const Pod& pod : step.observed.pods) {
    const Time overdue =
        pod.deletion_deadline.value_or(step.observed.now + Seconds(step.job.grace_seconds())) + kKubeletDelay;
    if (pod.ended || pod.node.empty() || step.observed.now >= overdue) continue;
    step.decision.reconcile_by(overdue);
    if (step.status.phase == Phase::kPending && !step.status.requeued &&
        step.status.reason != Reason::kPreempted)
      step.wait(Phase::kPending, Reason::kWaitingForPods, "waiting for the pods of the last attempt to end");
    return true;
  }
  return false;
}

// Takes first the pods that have come least far, and of equal ones the last.
void shrink_entry(const InPlaceStep& step, std::vector<PlannedPod>& pods, int replicas) {
  const auto progress = [&](const PlannedPod& planned) {
    return std::tuple(planned.is_member(), step.is_ready(planned), step.is_scheduled(planned));
  };
  while (std::ssize(pods) > replicas) {
    const auto least = std::ranges::min_element(pods.rbegin(), pods.rend(), {}, progress);
    if (least->is_member()) {
      if (step.state.is_intact)
        count_restart(step, kResized, "removing pods, since replicas has been lowered");
      remove_member(step, *least);
    }
    pods.erase(std::next(least).base());
  }
}

bool shares_held_gpus(const Pod& pod, const WorkerGpus& named) {
  return pod.held.node == named.node && std::ranges::any_of(pod.held.gpus, [&](const Gpu& held) {
           return std::ranges::any_of(named.gpus, [&](const Gpu& gpu) { return gpu.is(held); });
         });
}

// The pods beyond an entry's minimum could take the room or the quota that another entry needs for its own.
std::set<render::PodId> surplus_to_hold_back(const InPlaceStep& step) {
  const std::vector<bool> is_short = step.short_entries(&InPlaceStep::is_scheduled);
  const auto short_count = std::ranges::count(is_short, true);
  std::vector<int> counted(is_short.size());
  for (const PlannedPod& planned : step.state.pods) counted[planned.entry] += planned.uid.empty() ? 0 : 1;
  std::set<render::PodId> held_back;
  for (const PlannedPod& planned : step.state.pods) {
    const api::Worker& entry = step.job.workers[planned.entry];
    if (planned.uid.empty() && ++counted[planned.entry] > entry.min_replicas.value_or(entry.replicas) &&
        short_count > (is_short[planned.entry] ? 1 : 0))
      held_back.insert(planned.id);
  }
  return held_back;
}

}  // namespace

bool plan_first_pods(const InPlaceStep& step) {
  if (!step.state.pods.empty()) return false;
  if (wait_for_pods_given_up(step) || wait_for_retry(step) || reserve(step)) return true;
  step.status.attempt = step.state.first_serial = take_serial(step);
  follow_replicas(step);
  for (PlannedPod& planned : step.state.pods) planned.replacements = step.state.group_replacements;
  step.state.group_replacements = 0;
  step.wait(Phase::kPending, Reason::kCreating);
  return true;
}

void follow_replicas(const InPlaceStep& step) {
  std::vector<std::vector<PlannedPod>> by_entry(step.job.workers.size());
  for (PlannedPod& planned : step.state.pods) by_entry.at(planned.entry).push_back(std::move(planned));
  std::set<int> numbers;
  for (const api::Worker& entry : step.job.workers) {
    shrink_entry(step, by_entry[entry.entry], entry.replicas);
    for (const PlannedPod& planned : by_entry[entry.entry]) numbers.insert(planned.id.number);
  }
  step.state.pods.clear();
  for (int number = 0; const api::Worker& entry : step.job.workers) {
    std::vector<PlannedPod>& pods = by_entry[entry.entry];
    for (; std::ssize(pods) < entry.replicas; ++number) {
      if (!numbers.contains(number)) pods.push_back({{take_serial(step), number}, entry.entry});
    }
    std::ranges::move(pods, std::back_inserter(step.state.pods));
  }
}

void plan_replacement(const InPlaceStep& step, PlannedPod& planned, Failure::Kind why) {
  const Time now = step.observed.now;
  const Pod* pod = step.pod_of(planned);
  const Time made = pod == nullptr ? now : std::min(pod->created, now);
  PlannedPod next{{take_serial(step), planned.id.number}, planned.entry};
  // Somebody has deleted a pod that worked, so there is no crash loop to slow down.
  if (why != Failure::Kind::kPodDeleted || !planned.is_member()) {
    const bool has_saved =
        planned.is_member() && planned.first_version <= step.state.by_sidecars.saved_version;
    const int earlier = has_saved || now - made >= kSteadyAfter ? 0 : planned.replacements;
    next.replacements = earlier + 1;
    if (const Time time = made + restart_delay(earlier); time > now) next.not_before = time;
  }
  if (planned.is_member()) remove_member(step, planned);
  planned = std::move(next);
}

void give_up_all_pods(const InPlaceStep& step) {
  InPlaceStatus& state = step.state;
  for (const PlannedPod& planned : state.pods) {
    if (planned.is_member()) remove_member(step, planned);
  }
  state.pods.clear();
  state.gathering_since = state.missing_since = state.starting_since = std::nullopt;
}

const Pod* blocking_pod(const InPlaceStep& step, const PlannedPod& planned) {
  // Nothing but the operator keeps two pods off a GPU that is handed out directly. And Kueue deletes a pod
  // that would make a group too large.
  const bool in_group = render::is_kueue_group(step.job);
  const WorkerGpus* named = nullptr;
  if (!step.job.workers[planned.entry].gpus.empty()) {
    const auto& workers = step.resolved.layout.workers;
    const auto worker = std::ranges::find(workers, planned.entry, &api::Worker::entry);
    named = step.resolved.named_gpus(static_cast<int>(worker - workers.begin()));
  }
  if (!in_group && named == nullptr) return nullptr;
  const auto found = std::ranges::find_if(step.observed.pods, [&](const Pod& pod) {
    if (pod.ended || pod.id() == planned.id) return false;
    return (named != nullptr && shares_held_gpus(pod, *named)) ||
           (in_group && pod.id().number == planned.id.number && pod.id().serial >= step.state.first_serial);
  });
  return found == step.observed.pods.end() ? nullptr : &*found;
}

void create_planned_pods(const InPlaceStep& step) {
  step.decision.create_service = !step.observed.has_service;
  const std::set<render::PodId> held_back = surplus_to_hold_back(step);
  std::set<render::PodId> due;
  for (const PlannedPod& planned : step.state.pods) {
    if (!planned.uid.empty() || held_back.contains(planned.id)) continue;
    if (planned.not_before > step.observed.now) {
      step.decision.reconcile_by(*planned.not_before);
    } else if (blocking_pod(step, planned) == nullptr) {
      due.insert(planned.id);
    }
  }
  // The resolved job has only the names that were stored.
  for (int worker = 0; worker < std::ssize(step.pods); ++worker) {
    if (due.contains(step.resolved.pod_id(worker))) step.decision.create_pods.push_back(worker);
  }
}

}  // namespace gradkeel::control
