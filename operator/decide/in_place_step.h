// The steps of decide() for a job that restarts in place, for this folder alone. As with those of step.h,
// they run in a fixed order on decide()'s thread, and one that returns true has settled the job's status.
//
// The sidecars restart the ranks. The operator supplies pods, says which of them are members, and records
// what happened. A pod is made only once its name has been stored, and a list is handed out only once its
// version has been.
#pragma once

#include "operator/decide/step.h"

namespace gradkeel::control {

inline constexpr const char* kResized = "Resized";  // a cause of restarts, and an event

struct InPlaceStep : Step {
  std::string name_of(const PlannedPod& planned) const { return resolved.names.pod(planned.id); }

  // These are null if there is no such pod.
  const Pod* pod_named(std::string_view name) const;
  const Pod* pod_of(const PlannedPod& planned) const;

  // It can be a member: its trainer has started, and it has an address.
  bool is_ready(const PlannedPod& planned) const;
  bool is_scheduled(const PlannedPod& planned) const;

  // For each entry of spec.workers, whether fewer of its pods pass the test than the job needs.
  std::vector<bool> short_entries(bool (InPlaceStep::*test)(const PlannedPod&) const) const;

  std::set<std::string> nodes() const;  // of the planned pods

  // What the coordinator says, if it has the latest list and that is intact. Otherwise null.
  const RestartStatus* present_report() const;

  InPlaceStatus& state;  // in the decision's status
  std::map<std::string_view, const Pod*> pods_by_name;
};

// in_place.cc: the order of the steps.
void advance_in_place(const render::ResolvedJob& resolved, const Observed& observed, Decision& decision);

// admission.cc
// Those that the job must surrender, and those whose place is to have another pod.
void drop_unadmitted_pods(const InPlaceStep& step);

// in_place_history.cc: counts, attempts, failures and the job's end.
void record_sidecars_restarts(const InPlaceStep& step);
bool finish_if_ended(const InPlaceStep& step);
void record_failure(const InPlaceStep& step, int attempt, const Failure& failure);
// Counts a restart as the operator's, and raises the attempt's number.
void count_restart(const InPlaceStep& step, std::string_view cause, const std::string& what_happens);
// The job's counts are the sidecars' and the operator's together.
void sum_counts(const InPlaceStep& step);

// in_place_pods.cc: which pods the job should have, and when they are made.
bool plan_first_pods(const InPlaceStep& step);
void follow_replicas(const InPlaceStep& step);
void plan_replacement(const InPlaceStep& step, PlannedPod& planned, Failure::Kind why);
void give_up_all_pods(const InPlaceStep& step);
void create_planned_pods(const InPlaceStep& step);
// The earlier pod that must end before this one is made, or null.
const Pod* blocking_pod(const InPlaceStep& step, const PlannedPod& planned);

// in_place_losses.cc: pods that have failed, gone or never come.
bool replace_lost_pods(const InPlaceStep& step);
bool requeue_if_short_of_nodes(const InPlaceStep& step);

// in_place_members.cc: the lists.
void remove_member(const InPlaceStep& step, const PlannedPod& planned);
void forget_stopped_lists(const InPlaceStep& step);
// Issues a new list if one is due. Returns why it may not, if former members are all that prevent it.
std::optional<std::string> update_members(const InPlaceStep& step);
void hand_out_members(const InPlaceStep& step);

// in_place_phase.cc: the phase and the message.
void describe_job(const InPlaceStep& step, const std::optional<std::string>& held_up);

}  // namespace gradkeel::control
