#include "operator/decide/simulated_cluster.h"

namespace gradkeel::control {
namespace {

constexpr Seconds kNodeTimeout{50};
constexpr int kListed = 4;  // fewer than a coordinator lists, so that a small job has more
constexpr Seconds kToleration{300};

Json trainer_in(const Json& state) {
  return {{"containerStatuses", Json::array({{{"name", "main"}, {"state", state}}})}};
}

}  // namespace

bool SimulatedCluster::create(const Json& rendered) {
  const std::string name = text_at(rendered, {"metadata", "name"});
  if (pods.contains(name)) return true;
  if (std::ranges::count_if(pods, [](const auto& pod) { return !pod.second.summary.ended; }) >= quota)
    return false;
  pods[name].object = {{"metadata", rendered["metadata"]}};
  patch(name, {{"metadata", {{"uid", cat(++made_)}, {"creationTimestamp", kube::timestamp(now)}}}});
  return true;
}

void SimulatedCluster::remove(const std::string& name) {
  if (!pods.contains(name) || pods.at(name).summary.deletion_deadline) return;
  patch(name, {{"metadata", {{"deletionTimestamp", kube::timestamp(now + kGrace)}}}});
  if (const Pod& pod = pods.at(name).summary; pod.ended || pod.node.empty()) pods.erase(name);
}

void SimulatedCluster::patch(const std::string& name, const Json& change) {
  if (!pods.contains(name)) return;
  SimulatedPod& pod = pods.at(name);
  pod.object.merge_patch(change);
  if (std::exchange(pod.summary, summarize_pod(pod.object)) != pod.summary) ++revision;
}

void SimulatedCluster::schedule(SimulatedPod& pod) {
  std::set<std::string> taken;
  for (const auto& [name, other] : pods) {
    if (!other.summary.ended) taken.insert(other.summary.node);
  }
  for (int node = 0; node < nodes; ++node) {
    if (taken.contains(cat("node-", node))) continue;
    pod.scheduled = now;
    return patch(pod.summary.name, {{"spec", {{"nodeName", cat("node-", node)}}}, {"status", nullptr}});
  }
  if (pod.summary.obstacle) return;
  const Json condition = {{"type", "PodScheduled"}, {"status", "False"}, {"reason", "Unschedulable"}};
  patch(pod.summary.name, {{"status", {{"conditions", Json::array({condition})}}}});
}

void SimulatedCluster::run_kubelet(SimulatedPod& pod) {
  const Pod& seen = pod.summary;
  if (pod.is_wedged) return;
  if ((seen.deletion_deadline || seen.stopped) && !pod.exits) pod.exits = now + stop_time;
  if (pod.exits && now >= *pod.exits && !pod.exit_state && !pod.never_ends)
    leave(pod, {Cause::Kind::kInterrupted, "told to stop", 143, -1, -1, now.time_since_epoch() / 1ms});
  if (pod.exit_state) {
    if (seen.ended || (pod.writes_until > now && !(pod.exits && now >= *pod.exits))) return;
    Json status = pod.started ? trainer_in({{"terminated", *pod.exit_state}}) : Json::object();
    if (!pod.sidecar_hangs) status["phase"] = pod.exit_state->at("exitCode") == 0 ? "Succeeded" : "Failed";
    return patch(seen.name, {{"status", status}});
  }
  if (!pod.started && pull_error) {
    patch(seen.name,
          {{"status", trainer_in({{"waiting", {{"reason", "ErrImagePull"}, {"message", *pull_error}}}})}});
  } else if (!pod.started && !pod.exits && now >= *pod.scheduled + start_time) {
    pod.started = true;
    Json status = trainer_in({{"running", {{"startedAt", kube::timestamp(now)}}}});
    status["podIP"] = "10.0.0." + seen.uid;
    patch(seen.name, {{"status", status}});
  }
  if (seen.members && seen.members != pod.file && seen.has_list(pod.file ? pod.file->version : 0)) {
    pod.file = seen.members;
    lists.emplace(pod.file->version, *pod.file);
  }
}

void SimulatedCluster::coordinate(SimulatedPod& coordinator) {
  const MemberList& list = *coordinator.file;
  RestartStatus& report = coordinator.report;
  std::vector<SimulatedPod*> present;
  report.missing.clear();
  report.departures.clear();
  report.missing_count = 0;
  coordinator.counts.merge(list.by_sidecars);
  for (const Member& member : list.members) {
    SimulatedPod* pod = pods.contains(member.name) ? &pods.at(member.name) : nullptr;
    const bool is_reached =
        pod == &coordinator || (pod != nullptr && pod->is_cut_off == coordinator.is_cut_off &&
                                !pod->is_isolated && !coordinator.is_isolated);
    if (!is_reached || !pod->is_alive() || pod->exits || pod->departure || pod->version > list.version) {
      if (++report.missing_count <= kListed) report.missing.push_back(member.name);
      if (is_reached && pod->departure) report.departures[member.name] = *pod->departure;
      continue;
    }
    present.push_back(pod);
    if (std::exchange(pod->version, list.version) != list.version) pod->trains = false;
    pod->heard = now;
    coordinator.attempt = std::max(coordinator.attempt, pod->attempt);
    coordinator.counts.merge(pod->counts);
  }
  const bool is_whole = report.missing.empty() && !list.is_withdrawn;
  if (is_whole && !std::ranges::all_of(present, &SimulatedPod::trains)) {
    attempts.push_back(coordinator.attempt = std::max(coordinator.attempt + 1, list.next_attempt));
    coordinator.attempt_version = list.version;
  }
  for (SimulatedPod* pod : present) {
    pod->trains = is_whole;
    pod->attempt = coordinator.attempt;
    pod->counts = coordinator.counts;
  }
  report.phase = is_whole ? RestartStatus::Phase::kRunning : RestartStatus::Phase::kWaiting;
  report.version = list.version;
  report.attempt = coordinator.attempt;
  report.attempt_version = coordinator.attempt_version;
  report.counts = coordinator.counts;
}

void SimulatedCluster::tick() {
  now += 1s;
  revision += static_cast<int>(std::erase_if(pods, [](const auto& pod) {
    return pod.second.summary.ended && pod.second.summary.deletion_deadline;
  }));
  std::map<std::string, Time> cut_since;
  for (auto& [name, pod] : pods) {
    if (!pod.scheduled) {
      schedule(pod);
    } else if (!pod.is_cut_off) {
      run_kubelet(pod);
    } else if (!pod.summary.ended) {
      const Time since = cut_since[pod.summary.node] =
          cut_since_.try_emplace(pod.summary.node, now).first->second;
      if (now == since + kNodeTimeout) ++revision;
      if (now >= since + kNodeTimeout + kToleration) remove(name);
    }
  }
  cut_since_ = std::move(cut_since);
  for (auto& [name, pod] : pods) {
    if (pod.is_alive() && pod.file && pod.file->version >= pod.version) coordinate(pod);
    if (now >= pod.heard + kLongestMemberSilence) pod.trains = false;
  }
}

bool SimulatedCluster::fail_rank(Cause::Kind kind, const std::string& text, const std::string& blamed,
                                 int rank) {
  const std::vector<MemberList> running = training();
  if (running.empty()) return false;
  SimulatedPod& coordinator = pods.at(running.front().members.front().name);
  ++rank_failures;
  ++coordinator.counts.failures;
  ++coordinator.counts.by_cause[std::string(name_of(kind))];
  std::vector<FailedAttempt>& failures = coordinator.report.failures;
  failures.push_back({coordinator.attempt, {kind, text, 1, rank, -1, now.time_since_epoch() / 1ms}, blamed});
  if (failures.size() > RestartStatus::kFailuresKept) failures.erase(failures.begin());
  coordinator.trains = false;
  coordinate(coordinator);
  return true;
}

void SimulatedCluster::leave(SimulatedPod& pod, const Cause& cause, std::optional<JobEnd> end) {
  const bool succeeded = end == JobEnd::kSucceeded;
  pod.trains = false;
  pod.exit_state = {
      {"exitCode", succeeded ? 0 : cause.code},
      {"reason", succeeded ? "Completed" : "Error"},
      {"message", termination_message(cause, {end, pod.attempt, pod.counts, pod.has_exit_program})}};
}

void SimulatedCluster::exit_alone(const std::string& name, Cause::Kind kind, const std::string& text) {
  leave(pods.at(name), {kind, text, 1, -1, -1, now.time_since_epoch() / 1ms});
}

void SimulatedCluster::run_out_of_memory(const std::string& name) {
  pods.at(name).trains = false;
  pods.at(name).exit_state = {{"exitCode", 137}, {"reason", "OOMKilled"}};
}

void SimulatedCluster::end_job(JobEnd end, const Cause& cause) {
  const MemberList list = training().at(0);
  for (const Member& member : list.members) {
    SimulatedPod& pod = pods.at(member.name);
    if (end == JobEnd::kBackoffLimitExceeded) ++pod.counts.failures;
    leave(pod, cause, end);
  }
}

std::set<std::string> SimulatedCluster::lost_nodes() const {
  std::set<std::string> lost;
  for (const auto& [node, since] : cut_since_) {
    if (now >= since + kNodeTimeout) lost.insert(node);
  }
  return lost;
}

std::vector<MemberList> SimulatedCluster::training() const {
  std::vector<MemberList> running;
  for (const auto& [version, list] : lists) {
    const auto trains = [&](const Member& member) {
      const auto pod = pods.find(member.name);
      return pod != pods.end() && pod->second.trains && pod->second.version == list.version;
    };
    if (std::ranges::all_of(list.members, trains)) running.push_back(list);
  }
  return running;
}

}  // namespace gradkeel::control
