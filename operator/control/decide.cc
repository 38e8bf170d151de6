#include "operator/control/decide.h"

#include <algorithm>
#include <array>
#include <deque>
#include <map>

#include "common/text.h"

namespace gradkeel::control {
namespace {

constexpr std::array kFailureReasons{"PodLost", "SidecarFailed", "ContainerFailed"};

Gpu gpu_of(const render::Blueprint& blueprint, const Observed& observed, int rank) {
  const int worker = blueprint.layout.ranks.worker_of(rank);
  const int local_rank = rank - blueprint.layout.ranks.first_rank(worker);
  const WorkerGpus* named = blueprint.named_gpus(worker);
  Gpu gpu = named == nullptr ? Gpu() : named->gpus.at(local_rank);
  const auto learn = [&](const Gpu& from) {
    if (!gpu.index) gpu.index = from.index;
    if (gpu.uuid.empty()) gpu.uuid = from.uuid;
  };
  if (rank < std::ssize(observed.status.ranks)) learn(observed.status.ranks[rank].gpu);
  const auto found = observed.gpus.found.find(worker);
  if (found != observed.gpus.found.end() && !found->second.empty()) learn(found->second.at(local_rank));
  return gpu;
}

std::vector<RankStatus> list_ranks(const render::Blueprint& blueprint, const Observed& observed,
                                   const PodsByWorker& pods) {
  const RankMap& ranks = blueprint.layout.ranks;
  std::vector<RankStatus> list;
  for (int rank = 0; rank < std::min(ranks.world_size(), kMostRanksListed); ++rank) {
    const Pod& pod = *pods[ranks.worker_of(rank)];
    list.push_back({rank, pod.name, pod.node, gpu_of(blueprint, observed, rank)});
  }
  return list;
}

// Notes the pods that have succeeded, and puts a stand-in in place of each that has been deleted since.
std::deque<Pod> remember_successes(const render::Blueprint& blueprint, PodsByWorker& pods, Status& status) {
  std::deque<Pod> stand_ins;
  for (int worker = 0; worker < std::ssize(pods); ++worker) {
    if (pods[worker] != nullptr && pods[worker]->succeeded) status.succeeded_workers.insert(worker);
    if (pods[worker] != nullptr || !status.succeeded_workers.contains(worker)) continue;
    Pod& pod = stand_ins.emplace_back();
    pod.name = blueprint.names.pod(blueprint.attempt, worker);
    pod.succeeded = pod.ended = pod.trainer_started = true;
    if (const int rank = blueprint.layout.ranks.first_rank(worker); rank < std::ssize(status.ranks))
      pod.node = status.ranks[rank].node;
    pods[worker] = &pod;
  }
  return stand_ins;
}

std::optional<PodFailure> first_failure(const render::Blueprint& blueprint, const PodsByWorker& pods,
                                        bool all_were_made) {
  std::optional<PodFailure> first;
  for (int worker = 0; const Pod* pod : pods) {
    std::optional<PodFailure> failure;
    if (pod != nullptr) {
      failure = pod->failure;
    } else if (all_were_made) {
      failure = {PodFailure::Kind::kPodLost, "",
                 cat("pod ", blueprint.names.pod(blueprint.attempt, worker), " was deleted")};
    }
    if (failure && (!first || *failure < *first)) first = failure;
    ++worker;
  }
  return first;
}

void enter(Status& status, Phase phase, std::string reason, std::string message) {
  status.phase = phase;
  status.reason = std::move(reason);
  status.message = std::move(message);
}

void follow_pods(Status& status, const PodsByWorker& pods, const std::string& wait) {
  const auto stuck = std::ranges::find_if(pods, [](const Pod* pod) { return !pod->obstacle.empty(); });
  const auto or_obstacle = [&](const char* usual) {
    return stuck == pods.end() ? usual : cat("pod ", (*stuck)->name, ": ", (*stuck)->obstacle);
  };
  if (std::ranges::all_of(pods, &Pod::succeeded)) {
    enter(status, Phase::kSucceeded, "Succeeded", "every rank has finished");
  } else if (std::ranges::all_of(pods, &Pod::trainer_started)) {
    enter(status, Phase::kRunning, "Running", "every pod is running");
  } else if (std::ranges::any_of(pods, [](const Pod* pod) { return pod->node.empty() && !pod->ended; })) {
    enter(status, Phase::kPending, "Scheduling",
          cat(wait, wait.empty() ? "" : "; ", or_obstacle("waiting for the pods to be scheduled")));
  } else {
    enter(status, Phase::kStarting, "Starting", or_obstacle("waiting for the pods to start"));
  }
}

void advance(const render::Blueprint& blueprint, const Observed& observed, Decision& decision) {
  Status& status = decision.status;
  status.world_size = blueprint.layout.ranks.world_size();
  status.master_addr = blueprint.master_host();
  status.master_port = blueprint.job.master_port;

  // Nothing is made until the reservation has been stored and read back, so any later operator knows of it.
  if (blueprint.job.uses_gpus() && !observed.status.has_gpus()) {
    status.gpus = observed.gpus.assignment;
    return status.has_gpus() ? enter(status, Phase::kPending, "Creating", "creating the pods")
                             : enter(status, Phase::kPending, "WaitingForGpus", observed.gpus.wait);
  }

  PodsByWorker pods = by_worker(blueprint, observed.pods);
  const std::deque<Pod> stand_ins = remember_successes(blueprint, pods, status);
  const std::optional<PodFailure> failure = first_failure(blueprint, pods, !status.ranks.empty());
  const bool complete = std::ranges::count(pods, nullptr) == 0;
  if (complete) status.ranks = list_ranks(blueprint, observed, pods);
  if (failure) {
    return enter(status, Phase::kFailed, kFailureReasons.at(static_cast<size_t>(failure->kind)),
                 failure->message);
  }

  if (complete) {
    follow_pods(status, pods, observed.gpus.wait);
  } else if (observed.refusal) {
    enter(status, Phase::kPending, "Blocked", observed.refusal->message);
  } else {
    enter(status, Phase::kPending, "Creating", "creating the pods");
  }
  decision.create_service = !observed.has_service && !status.finished();
  for (size_t worker = 0; worker < pods.size(); ++worker) {
    if (pods[worker] == nullptr) decision.create_pods.push_back(static_cast<int>(worker));
  }
}

}  // namespace

PodsByWorker by_worker(const render::Blueprint& blueprint, const std::vector<Pod>& pods) {
  std::map<std::string_view, const Pod*> by_name;
  for (const Pod& pod : pods) by_name[pod.name] = &pod;
  PodsByWorker result(blueprint.layout.workers.size());
  for (int worker = 0; const Pod*& pod : result) {
    const auto found = by_name.find(blueprint.names.pod(blueprint.attempt, worker++));
    if (found != by_name.end()) pod = found->second;
  }
  return result;
}

Decision decide(const render::Blueprint* blueprint, const Observed& observed) {
  Decision decision{observed.status};
  if (!observed.status.finished()) {
    if (observed.refusal && observed.refusal->final) {
      enter(decision.status, Phase::kFailed, "Invalid", observed.refusal->message);
    } else {
      advance(*blueprint, observed, decision);
    }
  }
  if (decision.status.finished() && decision.status.gpus) decision.status.gpus->reserved = false;
  if (decision.status.phase != Phase::kFailed) return decision;
  for (const Pod& pod : observed.pods) {
    if (!pod.ended && !pod.stopping)
      (pod.node.empty() ? decision.delete_pods : decision.stop_pods).push_back(pod);
  }
  return decision;
}

}  // namespace gradkeel::control
