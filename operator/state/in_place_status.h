// status.inPlace: what the operator remembers of a job that restarts in place. That is the pods it has
// planned, which of them are members, and the former members that may still be running. Reconcile threads
// call these pure functions.
//
// A pod is a member of every list from its first to its last, and never returns once it has left.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/worker/restarts.h"
#include "operator/render/names.h"
#include "operator/state/time.h"

namespace gradkeel::control {

// One of the job's pods. It is made only once this has been stored.
struct PlannedPod {
  bool is_member() const { return first_version > 0; }

  render::PodId id;
  int entry = 0;                   // of spec.workers
  std::string uid;                 // set once the pod has been seen. If it is absent then, it was deleted
  int first_version = 0;           // of the first list that had it; 0 until then
  int replacements = 0;            // how many pods in a row have failed in its place, for the back-off
  std::optional<Time> not_before;  // until it is made
};

// A member that has been lost or removed.
struct FormerMember {
  std::string name;
  int first_version = 0;  // of the lists that have it
  int last_version = 0;
  Time grace_ends;  // counted from when it left
};

struct InPlaceStatus {
  std::vector<PlannedPod> pods;  // by entry, and within one in the order of their ranks
  int first_serial = 0;          // of the last whole set of pods, as at the start or after a suspension
  int last_serial = -1;
  // Pods up to this serial were there at the last restart that the operator counted. If they fail before the
  // next list, that is part of the same restart.
  int counted_serial = -1;
  std::string kept_pod;                  // the last that failed, for its logs
  std::optional<Time> kept_pod_overdue;  // it is deleted if it has not ended by then
  int group_replacements = 0;            // PlannedPod::replacements, from one of Kueue's groups for the next

  int version = 0;          // of the latest list
  bool is_intact = false;   // that list has lost no member
  std::string coordinator;  // its first member
  int heard_version = 0;    // the latest that a coordinator has been heard to have
  int stopped_version = 0;  // no list up to this one can train any more
  std::vector<FormerMember> former_members;

  RestartCounts by_sidecars;
  RestartCounts by_operator;
  int recorded_attempt = -1;  // the last failure of the sidecars' that has had its event
  int failed_version = -1;    // of the list at the last failure that the operator found

  std::optional<Time> gathering_since;  // a new list is possible, and more pods may join it
  std::optional<Time> missing_since;    // the coordinator waits for a member, or is cut off
  std::optional<Time> starting_since;   // pods wait for one that has a node and has not started
  std::optional<Time> ending_since;     // the job has ended, and pods are still writing its last checkpoint
};

// Empty for a job under Recreate.
std::optional<InPlaceStatus> read_in_place_status(const Json& stored);
Json write_in_place_status(const InPlaceStatus& status);

}  // namespace gradkeel::control
