#include <algorithm>

#include "operator/decide/admission.h"
#include "operator/decide/bad_nodes.h"
#include "operator/decide/in_place_step.h"
#include "operator/decide/kueue.h"
#include "operator/decide/start_errors.h"

namespace gradkeel::control {
namespace {

void note_new_pods(const InPlaceStep& step) {
  for (PlannedPod& planned : step.state.pods) {
    const Pod* pod = step.pod_of(planned);
    if (pod == nullptr) continue;
    planned.uid = pod->uid;
    planned.not_before.reset();
  }
}

// For a step that both strategies share, and that leaves the job no pods if it applies.
bool give_up_pods_if(bool (*applies)(const Step&), const InPlaceStep& step) {
  if (!applies(step)) return false;
  give_up_all_pods(step);
  return true;
}

bool follow_suspend_in_place(const InPlaceStep& step) {
  if (step.job.suspend) give_up_all_pods(step);
  return follow_suspend(step);
}

void run_in_place(const InPlaceStep& step) {
  if (replace_lost_pods(step)) return;
  drop_unadmitted_pods(step);
  follow_replicas(step);
  describe_job(step, update_members(step));
  if (requeue_if_short_of_nodes(step)) return;
  create_planned_pods(step);
  withhold_pods(step);
  hand_out_members(step);
}

}  // namespace

const Pod* InPlaceStep::pod_named(std::string_view name) const {
  const auto found = pods_by_name.find(name);
  return found == pods_by_name.end() ? nullptr : found->second;
}

const Pod* InPlaceStep::pod_of(const PlannedPod& planned) const {
  const Pod* pod = pod_named(name_of(planned));
  return pod != nullptr && (planned.uid.empty() || planned.uid == pod->uid) ? pod : nullptr;
}

bool InPlaceStep::is_ready(const PlannedPod& planned) const {
  const Pod* pod = pod_of(planned);
  return pod != nullptr && (planned.is_member() || (pod->trainer_started && !pod->sidecar_address.empty()));
}

bool InPlaceStep::is_scheduled(const PlannedPod& planned) const {
  const Pod* pod = pod_of(planned);
  return pod != nullptr && !pod->node.empty();
}

std::vector<bool> InPlaceStep::short_entries(bool (InPlaceStep::*test)(const PlannedPod&) const) const {
  std::vector<int> passed(job.workers.size());
  for (const PlannedPod& planned : state.pods) passed.at(planned.entry) += (this->*test)(planned) ? 1 : 0;
  std::vector<bool> is_short;
  is_short.reserve(passed.size());
  for (const api::Worker& entry : job.workers)
    is_short.push_back(passed[entry.entry] < entry.min_replicas.value_or(entry.replicas));
  return is_short;
}

std::set<std::string> InPlaceStep::nodes() const {
  std::set<std::string> names;
  for (const PlannedPod& planned : state.pods) {
    if (is_scheduled(planned)) names.insert(pod_of(planned)->node);
  }
  return names;
}

const RestartStatus* InPlaceStep::present_report() const {
  const std::optional<RestartStatus>& report = observed.coordinator.report;
  return state.is_intact && report && report->version == state.version ? &*report : nullptr;
}

void advance_in_place(const render::ResolvedJob& resolved, const Observed& observed, Decision& decision) {
  Status& status = decision.status;
  if (!status.in_place) status.in_place.emplace();
  if (status.gpus) status.gpus = resolved.gpus;  // a change of size renumbers the workers
  const PodsByWorker pods = by_worker(resolved, observed.pods);
  InPlaceStep step{{resolved, resolved.job, observed, pods, decision, status}, *status.in_place};
  for (const Pod& pod : observed.pods) step.pods_by_name[pod.name] = &pod;

  note_new_pods(step);
  record_sidecars_restarts(step);
  forget_stopped_lists(step);
  const bool settled =
      finish_if_ended(step) || give_up_pods_if(follow_deactivation, step) || fail_past_deadline(step) ||
      follow_suspend_in_place(step) || give_up_pods_if(follow_admission, step) ||
      give_up_pods_if(follow_new_allocation, step) || give_up_pods_if(replace_pods_for_secret, step) ||
      replace_secret(step) || plan_first_pods(step);
  if (!settled) run_in_place(step);
  follow_kueue_admission(step);

  for (BadNodeChange& change : changes_between(observed.status.bad_nodes, status.bad_nodes))
    decision.events.push_back({change.is_warning, change.reason, std::move(change.message)});
  if (step.state.version == 0) status.world_size = resolved.layout.ranks.world_size();
  status.master_port = master_port_of(step);
}

}  // namespace gradkeel::control
