#include "operator/state/in_place_status.h"

#include <nlohmann/json.hpp>

namespace gradkeel::control {
namespace {

int int_at(const Json& value, JsonPath path, int fallback = 0) {
  return static_cast<int>(integer_at(value, path, fallback));
}

RestartCounts read_counts(const Json& stored) {
  RestartCounts counts{int_at(stored, {"failures"})};
  for (const auto& cause : at(stored, {"restartsByCause"}).items())
    counts.by_cause[cause.key()] = int_at(cause.value(), {});
  counts.saved_version = int_at(stored, {"savedVersion"});
  counts.failures_before_save = int_at(stored, {"failuresBeforeSave"});
  return counts;
}

Json write_counts(const RestartCounts& counts) {
  Json stored = {{"failures", counts.failures}};
  if (!counts.by_cause.empty()) stored["restartsByCause"] = counts.by_cause;
  if (counts.saved_version > 0) stored["savedVersion"] = counts.saved_version;
  if (counts.failures_before_save > 0) stored["failuresBeforeSave"] = counts.failures_before_save;
  return stored;
}

// What has its default is left out, since a large job has thousands of these.
Json write_planned_pod(const PlannedPod& pod) {
  Json stored = {{"serial", pod.id.serial}, {"number", pod.id.number}};
  if (pod.entry > 0) stored["entry"] = pod.entry;
  if (!pod.uid.empty()) stored["uid"] = pod.uid;
  if (pod.is_member()) stored["firstVersion"] = pod.first_version;
  if (pod.replacements > 0) stored["replacements"] = pod.replacements;
  if (pod.not_before) stored["notBefore"] = kube::timestamp(*pod.not_before);
  return stored;
}

}  // namespace

std::optional<InPlaceStatus> read_in_place_status(const Json& stored) {
  if (!stored.is_object()) return std::nullopt;
  InPlaceStatus status{.first_serial = int_at(stored, {"firstSerial"}),
                       .last_serial = int_at(stored, {"lastSerial"}, -1),
                       .counted_serial = int_at(stored, {"countedSerial"}, -1),
                       .kept_pod = text_at(stored, {"keptPod"}),
                       .kept_pod_overdue = time_at(stored, {"keptPodOverdue"}),
                       .group_replacements = int_at(stored, {"groupReplacements"}),
                       .version = int_at(stored, {"version"}),
                       .is_intact = at(stored, {"intact"}) == true,
                       .coordinator = text_at(stored, {"coordinator"}),
                       .heard_version = int_at(stored, {"heardVersion"}),
                       .stopped_version = int_at(stored, {"stoppedVersion"}),
                       .by_sidecars = read_counts(at(stored, {"bySidecars"})),
                       .by_operator = read_counts(at(stored, {"byOperator"})),
                       .recorded_attempt = int_at(stored, {"recordedAttempt"}, -1),
                       .failed_version = int_at(stored, {"failedVersion"}, -1),
                       .gathering_since = time_at(stored, {"gatheringSince"}),
                       .missing_since = time_at(stored, {"missingSince"}),
                       .starting_since = time_at(stored, {"startingSince"}),
                       .ending_since = time_at(stored, {"endingSince"})};
  for (const Json& pod : at(stored, {"pods"})) {
    status.pods.push_back({{int_at(pod, {"serial"}), int_at(pod, {"number"})},
                           int_at(pod, {"entry"}),
                           text_at(pod, {"uid"}),
                           int_at(pod, {"firstVersion"}),
                           int_at(pod, {"replacements"}),
                           time_at(pod, {"notBefore"})});
  }
  for (const Json& member : at(stored, {"formerMembers"})) {
    status.former_members.push_back({text_at(member, {"name"}), int_at(member, {"firstVersion"}),
                                     int_at(member, {"lastVersion"}),
                                     time_at(member, {"graceEnds"}).value_or(Time())});
  }
  return status;
}

Json write_in_place_status(const InPlaceStatus& status) {
  Json stored = {{"firstSerial", status.first_serial},
                 {"lastSerial", status.last_serial},
                 {"countedSerial", status.counted_serial},
                 {"version", status.version},
                 {"intact", status.is_intact},
                 {"heardVersion", status.heard_version},
                 {"stoppedVersion", status.stopped_version},
                 {"bySidecars", write_counts(status.by_sidecars)},
                 {"byOperator", write_counts(status.by_operator)},
                 {"recordedAttempt", status.recorded_attempt},
                 {"failedVersion", status.failed_version}};
  if (!status.kept_pod.empty()) stored["keptPod"] = status.kept_pod;
  if (status.group_replacements > 0) stored["groupReplacements"] = status.group_replacements;
  if (!status.coordinator.empty()) stored["coordinator"] = status.coordinator;
  for (const auto& [name, time] : {std::pair{"gatheringSince", status.gathering_since},
                                   {"keptPodOverdue", status.kept_pod_overdue},
                                   {"missingSince", status.missing_since},
                                   {"startingSince", status.starting_since},
                                   {"endingSince", status.ending_since}}) {
    if (time) stored[name] = kube::timestamp(*time);
  }
  for (const PlannedPod& pod : status.pods) stored["pods"].push_back(write_planned_pod(pod));
  for (const FormerMember& member : status.former_members) {
    stored["formerMembers"].push_back({{"name", member.name},
                                       {"firstVersion", member.first_version},
                                       {"lastVersion", member.last_version},
                                       {"graceEnds", kube::timestamp(member.grace_ends)}});
  }
  return stored;
}

}  // namespace gradkeel::control
