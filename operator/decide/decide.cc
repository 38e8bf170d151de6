#include "operator/decide/decide.h"

#include <algorithm>
#include <deque>

#include "common/text/text.h"
#include "operator/decide/in_place_step.h"
#include "operator/decide/kueue.h"
#include "operator/decide/other_containers.h"
#include "operator/decide/progress.h"
#include "operator/decide/start_errors.h"

namespace gradkeel::control {
namespace {

std::vector<RankStatus> list_ranks(const Step& step) {
  const RankMap& ranks = step.resolved.layout.ranks;
  const std::vector<RankStatus>& stored = step.observed.status.ranks;
  std::vector<RankStatus> list;
  for (int rank = 0; rank < std::min(ranks.world_size(), kMaxRanksListed); ++rank) {
    const int worker = ranks.worker_of(rank);
    const Pod& pod = *step.pods[worker];
    list.push_back({rank, pod.name, pod.node,
                    gpu_of(step, worker, rank - ranks.first_rank(worker),
                           rank < std::ssize(stored) ? stored[rank].gpu : Gpu())});
  }
  return list;
}

// Records the pods that have succeeded, and puts a placeholder in place of each that has been deleted since.
std::deque<Pod> remember_successes(const render::ResolvedJob& resolved, PodsByWorker& pods, Status& status) {
  std::deque<Pod> placeholders;
  for (int worker = 0; worker < std::ssize(pods); ++worker) {
    if (pods[worker] != nullptr && pods[worker]->succeeded) status.succeeded_workers.insert(worker);
    if (pods[worker] != nullptr || !status.succeeded_workers.contains(worker)) continue;
    Pod& pod = placeholders.emplace_back();
    pod.name = resolved.names.pod(resolved.attempt, worker);
    pod.succeeded = pod.ended = pod.trainer_started = pod.trainer_ended = true;
    if (const int rank = resolved.layout.ranks.first_rank(worker); rank < std::ssize(status.ranks))
      pod.node = status.ranks[rank].node;
    pods[worker] = &pod;
  }
  return placeholders;
}

// "pod NAME: message" for the first pod that matches, and whose node is lost or that has a message.
std::optional<std::string> first_pod_message(const Step& step, const auto& matches, const auto& message_of) {
  for (const Pod* pod : step.pods) {
    if (!matches(*pod)) continue;
    if (step.observed.lost_nodes.contains(pod->node))
      return cat("pod ", pod->name, ": node ", pod->node, " is not ready");
    if (const std::optional<std::string> message = message_of(*pod))
      return cat("pod ", pod->name, ": ", *message);
  }
  return std::nullopt;
}

void follow_running_pods(const Step& step) {
  if (const auto& late = step.observed.late_ranks)
    return step.status.enter(Phase::kRunning, Reason::kRankLate, *late);
  const std::optional<std::string> warning = first_pod_message(
      step, [](const Pod&) { return true; }, [](const Pod& pod) { return pod.other_container_error; });
  step.status.enter(Phase::kRunning, Reason::kRunning, warning.value_or("every pod is running"));
}

void follow_pods(const Step& step) {
  if (std::ranges::all_of(step.pods, &Pod::trainer_started)) return follow_running_pods(step);
  const bool scheduled =
      std::ranges::none_of(step.pods, [](const Pod* pod) { return pod->node.empty() && !pod->ended; });
  // While any pod lacks a node, only such pods are named.
  std::optional<std::string> obstacle = first_pod_message(
      step, [&](const Pod& pod) { return !pod.trainer_started && pod.node.empty() != scheduled; },
      [](const Pod& pod) { return pod.obstacle ? std::optional(pod.obstacle->message) : std::nullopt; });
  if (const auto& gpus = step.observed.gpus.wait_message) obstacle = cat(*gpus, "; ", obstacle.value_or(""));
  step.wait(scheduled ? Phase::kStarting : Phase::kPending,
            scheduled ? Reason::kStarting : Reason::kScheduling, obstacle);
}

bool finish_if_succeeded(const Step& step) {
  if (!step.all_made() || !std::ranges::all_of(step.pods, &Pod::succeeded)) return false;
  step.status.enter(Phase::kSucceeded, Reason::kSucceeded, "every rank has finished");
  return true;
}

void run_attempt(const Step& step) {
  if (step.all_made()) {
    follow_pods(step);
  } else if (step.observed.refusal) {
    step.wait(Phase::kPending, Reason::kBlocked, step.observed.refusal->message);
  } else {
    step.wait(Phase::kPending, Reason::kCreating);
  }
  if (requeue_if_partly_scheduled(step)) return;
  step.decision.create_service = !step.observed.has_service;
  for (size_t worker = 0; worker < step.pods.size(); ++worker) {
    if (step.pods[worker] == nullptr) step.decision.create_pods.push_back(static_cast<int>(worker));
  }
}

void advance(const render::ResolvedJob& resolved, const Observed& observed, Decision& decision) {
  Status& status = decision.status;
  PodsByWorker pods = by_worker(resolved, observed.pods);
  const std::deque<Pod> placeholders = remember_successes(resolved, pods, status);
  const Step step{resolved, resolved.job, observed, pods, decision, status};
  if (step.all_made()) status.ranks = list_ranks(step);

  const bool settled = finish_if_succeeded(step) || follow_deactivation(step) || fail_past_deadline(step) ||
                       requeue_if_cannot_start(step) || handle_failure(step) || follow_suspend(step) ||
                       follow_admission(step) || follow_new_allocation(step) ||
                       replace_pods_for_secret(step) || replace_secret(step) ||
                       (!step.has_begun() && (wait_for_earlier_pods(step) || wait_for_retry(step))) ||
                       reserve(step);
  if (!settled) run_attempt(step);
  withhold_pods(step);
  follow_kueue_admission(step);

  status.world_size = resolved.layout.ranks.world_size();
  status.master_addr = resolved.names.host(status.attempt, "0");
  status.master_port = master_port_of(step);
}

// The planned pods of each entry stand for its first workers. Workers beyond them have no pod yet.
std::vector<render::PodId> planned_ids(const render::ResolvedJob& resolved, const InPlaceStatus& state) {
  std::vector<render::PodId> ids;
  auto planned = state.pods.begin();
  for (const api::Worker& worker : resolved.layout.workers) {
    while (planned != state.pods.end() && planned->entry < worker.entry) ++planned;
    const bool is_planned = planned != state.pods.end() && planned->entry == worker.entry;
    ids.push_back(is_planned ? planned++->id : render::PodId{-1, -1});
  }
  return ids;
}

// A change of size renumbers the workers that name their GPUs, but keeps their order.
void renumber_named_gpus(const Layout& layout, Assignment& gpus) {
  std::map<int, WorkerGpus> renumbered;
  auto named = gpus.named.begin();
  for (int worker = 0; worker < std::ssize(layout.workers) && named != gpus.named.end(); ++worker) {
    if (!layout.workers[worker].gpus.empty()) renumbered[worker] = std::move(named++->second);
  }
  gpus.named = std::move(renumbered);
}

}  // namespace

bool fail_past_deadline(const Step& step) {
  if (step.job.suspend) return false;
  Status& status = step.status;
  status.start_time = status.start_time.value_or(step.observed.now);
  if (!step.job.active_deadline_seconds) return false;
  const Time deadline = *status.start_time + Seconds(*step.job.active_deadline_seconds);
  if (step.observed.now < deadline) {
    step.decision.reconcile_by(deadline);
    return false;
  }
  status.enter(
      Phase::kFailed, Reason::kDeadlineExceeded,
      cat("the job was still not done at its deadline, activeDeadlineSeconds: ",
          *step.job.active_deadline_seconds,
          status.reason == Reason::kRunning || status.message.empty() ? "" : cat("; ", status.message)));
  return true;
}

bool follow_suspend(const Step& step) {
  Status& status = step.status;
  if (!step.job.suspend) {
    if (status.phase != Phase::kSuspended) return false;
    status.enter(Phase::kPending, Reason::kResumed, "the job has been resumed");
    return true;
  }
  if (step.has_begun()) status.next_attempt();
  if (status.gpus) status.gpus->reserved = false;
  status.requeued = false;
  status.start_time = status.retry_time = status.partly_scheduled_since = std::nullopt;
  status.host_ports.reset();
  status.enter(Phase::kSuspended, Reason::kSuspended, "the job is suspended");
  return true;
}

// Nothing is made until the reservations have been stored and read back, so any later operator knows of them.
bool reserve(const Step& step) {
  const Observed& observed = step.observed;
  if (step.job.uses_gpus() && !observed.status.has_gpus()) {
    step.status.gpus = observed.gpus.assignment;
    step.status.has_gpus() ? step.wait(Phase::kPending, Reason::kCreating)
                           : step.wait(Phase::kPending, Reason::kWaitingForGpus, observed.gpus.wait_message);
    return true;
  }
  // An attempt that the first release began keeps the usual ports.
  if (step.resolved.ports.needed() == 0 || observed.status.host_ports || step.has_begun()) return false;
  step.status.host_ports = observed.host_ports;
  step.wait(Phase::kPending, Reason::kCreating);
  return true;
}

int master_port_of(const Step& step) {
  render::Ports ports = step.resolved.ports;
  if (step.status.host_ports) ports.use(*step.status.host_ports);
  return ports.master();
}

Gpu gpu_of(const Step& step, int worker, int local_rank, const Gpu& stored) {
  const WorkerGpus* named = step.resolved.named_gpus(worker);
  Gpu gpu = named == nullptr ? Gpu() : named->gpus.at(local_rank);
  const auto learn = [&](const Gpu& from) {
    if (!gpu.index) gpu.index = from.index;
    if (gpu.uuid.empty()) gpu.uuid = from.uuid;
  };
  learn(stored);
  const auto found = step.observed.gpus.found.find(worker);
  if (found != step.observed.gpus.found.end() && !found->second.empty()) learn(found->second.at(local_rank));
  return gpu;
}

bool Step::has_begun() const {
  return !observed.status.ranks.empty() ||
         std::ranges::any_of(pods, [](const Pod* pod) { return pod != nullptr; });
}

bool Step::all_made() const { return std::ranges::count(pods, nullptr) == 0; }

void Step::wait(Phase phase, Reason reason, const std::optional<std::string>& obstacle) const {
  if (status.phase == Phase::kRestarting && status.last_failure) {
    status.enter(status.phase, obstacle ? reason : Reason::kRestarting,
                 obstacle.value_or(status.last_failure->message));
  } else if (obstacle) {
    status.enter(phase, reason, *obstacle);
  } else {
    status.enter(phase, reason,
                 !all_made()                 ? "creating the pods"
                 : phase == Phase::kStarting ? "waiting for the pods to start"
                                             : "waiting for the pods to be scheduled");
  }
}

PodsByWorker by_worker(const render::ResolvedJob& resolved, const std::vector<Pod>& pods) {
  PodsByWorker result(resolved.layout.workers.size());
  std::map<render::PodId, const Pod*> by_id;
  for (const Pod& pod : pods) {
    if (pod.worker >= 0) by_id[pod.id()] = &pod;
  }
  for (int worker = 0; worker < std::ssize(result); ++worker) {
    if (const auto found = by_id.find(resolved.pod_id(worker)); found != by_id.end())
      result[worker] = found->second;
  }
  return result;
}

void apply_status(render::ResolvedJob& resolved, const Status& status) {
  resolved.attempt = status.attempt;
  resolved.refuses_unknown_fields = !status.drops_unknown_fields;
  resolved.secret_serial = status.secret_serial;
  resolved.gpus = status.gpus;
  if (status.host_ports) resolved.ports.use(*status.host_ports);
  if (!resolved.job.restarts_in_place) return;
  const InPlaceStatus none;
  const InPlaceStatus& state = status.in_place ? *status.in_place : none;
  resolved.attempt = state.first_serial;
  resolved.avoided = status.bad_nodes.avoided;
  resolved.pod_ids = planned_ids(resolved, state);
  if (resolved.gpus) renumber_named_gpus(resolved.layout, *resolved.gpus);
}

Decision decide(const render::ResolvedJob* resolved, const Observed& observed) {
  Decision decision{observed.status};
  Status& status = decision.status;
  if (!observed.status.finished()) {
    if (const auto& end = observed.status.pending_end) {
      status.enter(end->phase, end->reason, end->message);
    } else if (resolved == nullptr && observed.suspend && status.phase == Phase::kSuspended) {
      // A mistake in an edit can still be put right.
      status.enter(Phase::kSuspended, Reason::kInvalid,
                   "the job is suspended, and would fail if it were resumed: " + observed.refusal->message);
    } else if (observed.refusal && observed.refusal->final) {
      status.enter(Phase::kFailed, Reason::kInvalid, observed.refusal->message);
    } else if (resolved->job.restarts_in_place) {
      advance_in_place(*resolved, observed, decision);
    } else {
      advance(*resolved, observed, decision);
    }
    if (status.finished()) {
      status.completion_time = observed.now;
      status.retry_time = status.partly_scheduled_since = std::nullopt;
      status.requeued = false;
      if (status.gpus) status.gpus->reserved = false;
    }
    record_admission(observed, status);
    mention_requeue_cause(status);
  }
  clean_up(observed, decision);
  let_other_containers_finish(resolved, observed, decision);
  follow_progress(observed, decision);
  return decision;
}

}  // namespace gradkeel::control
