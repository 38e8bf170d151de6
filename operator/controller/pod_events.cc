#include "operator/controller/pod_events.h"

#include <nlohmann/json.hpp>

#include "common/log/log.h"
#include "common/os/clock.h"
#include "operator/render/kueue.h"
#include "operator/state/pod_events.h"

namespace gradkeel::control {
namespace {

constexpr Seconds kUsualStart = 10s;
constexpr Seconds kLongestLookupPause = 2min;
constexpr size_t kMostPodsLookedUp = 4;  // of those with a node, and of those without

std::vector<Pod*> pods_to_look_up(Observed& observed) {
  std::vector<Pod*> pods;
  size_t scheduled = 0;
  size_t unscheduled = 0;
  for (Pod& pod : observed.pods) {
    if (pod.trainer_started || pod.ended || pod.gated || pod.deletion_deadline) continue;
    if (!observed.status.in_place && pod.attempt != observed.status.attempt) continue;
    if (pod.node.empty() ? pod.obstacle && ++unscheduled <= kMostPodsLookedUp
                         : !pod.obstacle && ++scheduled <= kMostPodsLookedUp)
      pods.push_back(&pod);
  }
  return pods;
}

// The names of the pods that the job has had, and that have gone since its status was stored.
std::vector<std::string> vanished_pods(const render::ResolvedJob& resolved, const Observed& observed) {
  const Status& status = observed.status;
  std::set<render::PodId> made;
  if (status.in_place) {
    for (const PlannedPod& planned : status.in_place->pods) {
      if (!planned.uid.empty()) made.insert(planned.id);
    }
  }
  std::vector<std::string> names;
  const PodsByWorker pods = by_worker(resolved, observed.pods);
  for (int worker = 0; worker < std::ssize(pods) && names.size() < kMostPodsLookedUp; ++worker) {
    const bool was_made = status.in_place
                              ? made.contains(resolved.pod_id(worker))
                              : !status.ranks.empty() && !status.succeeded_workers.contains(worker);
    if (was_made && pods[worker] == nullptr) names.push_back(resolved.pod_name(worker));
  }
  return names;
}

}  // namespace

std::optional<Time> PodEvents::find_obstacles(const std::string& key, const render::ResolvedJob& resolved,
                                              Observed& observed) {
  std::unique_lock lock(mutex_);
  auto earlier = lookups_.extract(key);
  lock.unlock();
  const Time now = observed.now;
  std::map<std::string, Lookup> lookups;
  std::optional<Time> next;
  for (Pod* pod : pods_to_look_up(observed)) {
    Lookup& lookup = lookups[pod->uid] = {.next = now + kUsualStart, .pause = kUsualStart};
    if (earlier && earlier.mapped().contains(pod->uid)) lookup = earlier.mapped().at(pod->uid);
    // The job may be requeued at its start timeout, which must not happen on an outdated event.
    const std::optional<Time> since =
        pod->node.empty() ? observed.status.partly_scheduled_since : pod->last_progress;
    if (const Seconds timeout(resolved.job.start_timeout_seconds); since && lookup.last < *since + timeout)
      lookup.next = std::min(lookup.next, *since + timeout);
    if (now >= lookup.next) refresh(resolved.job.name_space, *pod, now, lookup);
    next = std::min(next.value_or(lookup.next), lookup.next);
    if (!lookup.obstacle || pod->node.empty() != (lookup.obstacle->kind == Obstacle::Kind::kAwaitingNode))
      continue;
    pod->obstacle = lookup.obstacle;
    // That no present node has the GPUs is then no cause for concern.
    if (pod->node.empty() && observed.status.has_gpus()) observed.gpus.wait_message.reset();
  }
  lock.lock();
  if (!lookups.empty()) lookups_[key] = std::move(lookups);
  return next;
}

void PodEvents::find_deactivation(const render::ResolvedJob& resolved, Observed& observed) {
  if (!render::is_queued_by_kueue(resolved.job)) return;
  for (const std::string& name : vanished_pods(resolved, observed)) {
    observed.deactivation =
        deactivation_in_events(read(resolved.job.name_space, "involvedObject.name=" + name));
    if (observed.deactivation) return;
  }
}

void PodEvents::forget(const std::string& key) {
  const std::scoped_lock lock(mutex_);
  lookups_.erase(key);
}

std::vector<Json> PodEvents::read(const std::string& name_space, const std::string& selector) {
  std::vector<Json> events;
  client_.list(cat(kube::kEvents.path(name_space), "?fieldSelector=", http::encode_query_value(selector)),
               [&](const Json& event) { events.push_back(event); });
  return events;
}

void PodEvents::refresh(const std::string& name_space, const Pod& pod, Time now, Lookup& lookup) {
  lookup.last = now;
  lookup.pause = std::min(lookup.pause * 2, kLongestLookupPause);
  lookup.next = now + lookup.pause;
  try {
    const std::vector<Json> events = read(name_space, "involvedObject.uid=" + pod.uid);
    lookup.obstacle = pod.node.empty() ? new_node_in_events(events, now) : start_obstacle_in_events(events);
  } catch (const Error& error) {
    lookup.obstacle.reset();
    log::warning("cannot read the events of pod ", pod.name, ": ", error.what());
  }
}

}  // namespace gradkeel::control
