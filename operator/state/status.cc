#include "operator/state/status.h"

#include <nlohmann/json.hpp>

#include "common/job/cause.h"
#include "common/job/rank_map.h"
#include "common/text/runs.h"
#include "common/text/text.h"
#include "common/text/unicode.h"

namespace gradkeel::control {
namespace {

constexpr size_t kLongestMessage = 4096;

// Stored in jobs, so a name never changes.
constexpr std::array<std::string_view, 22> kReasonNames{"",
                                                        "Creating",
                                                        "WaitingForGpus",
                                                        "ClusterTooSmall",
                                                        "Preempted",
                                                        "WaitingForPods",
                                                        "Blocked",
                                                        "Scheduling",
                                                        "Requeued",
                                                        "Starting",
                                                        "Running",
                                                        "RankLate",
                                                        "Stopping",
                                                        "Restarting",
                                                        "Suspended",
                                                        "Deactivated",
                                                        "Resumed",
                                                        "Succeeded",
                                                        "BackoffLimitExceeded",
                                                        "FatalExitCode",
                                                        "DeadlineExceeded",
                                                        "Invalid"};
static_assert(kReasonNames.size() == static_cast<size_t>(Reason::kInvalid) + 1);

// An unknown name gives the enum's first value.
template <typename Enum>
Enum enum_named(const auto& names, std::string_view name) {
  const auto* const found = std::ranges::find(names, name);
  return found == names.end() ? Enum{} : static_cast<Enum>(found - names.begin());
}

std::string_view phase_name(Phase phase) { return kPhaseNames.at(static_cast<size_t>(phase)); }

// "0-2,5", as a batch Job writes its completedIndexes.
std::string write_workers(const std::set<int>& workers) {
  return write_runs({workers.begin(), workers.end()});
}

std::set<int> read_workers(std::string_view text) {
  std::set<int> workers;
  for (const std::string& run : split(text, ',')) {
    const auto [first, last] = parse_run(run).value_or(NumberRun{0, -1});
    for (int64_t worker = std::max<int64_t>(first, 0); worker <= std::min<int64_t>(last, kMaxWorldSize);
         ++worker)
      workers.insert(static_cast<int>(worker));
  }
  return workers;
}

// Complete is a batch Job's name for Succeeded. Reconciling and Stalled are what kstatus reads, and with them
// it judges as for a batch Job: one that runs, is suspended or has succeeded is current.
std::array<std::pair<std::string_view, bool>, 7> conditions_of(const Status& status) {
  const auto is = [&](Phase phase) { return status.phase == phase && !status.diagnosing_failure(); };
  return {{{"Running", is(Phase::kRunning)},
           {"Succeeded", is(Phase::kSucceeded)},
           {"Failed", is(Phase::kFailed)},
           {"Suspended", is(Phase::kSuspended)},
           {"Complete", is(Phase::kSucceeded)},
           {"Reconciling", !status.finished() && !is(Phase::kRunning) && !is(Phase::kSuspended)},
           {"Stalled", is(Phase::kFailed)}}};
}

Json condition(std::string_view type, bool holds, const Status& status, const Json& previous,
               const std::string& now) {
  Json result = {{"type", type},
                 {"status", holds ? "True" : "False"},
                 {"reason", name_of(status.reason)},
                 {"message", holds ? fit_to_store(status.message) : ""},
                 {"lastTransitionTime", now}};
  for (const Json& earlier : at(previous, {"conditions"})) {
    if (at(earlier, {"type"}) == result["type"] && at(earlier, {"status"}) == result["status"]) {
      result["lastTransitionTime"] = at(earlier, {"lastTransitionTime"});
    }
  }
  return result;
}

int count_at(const Json& value, JsonPath path) { return static_cast<int>(integer_at(value, path)); }

void read_history(const Json& stored, Status& status) {
  status.start_time = time_at(stored, {"startTime"});
  status.completion_time = time_at(stored, {"completionTime"});
  status.failures = count_at(stored, {"failures"});
  for (const auto& cause : at(stored, {"restartsByCause"}).items())
    status.restarts_by_cause[cause.key()] = count_at(cause.value(), {});
  if (const Json& last = at(stored, {"lastFailure"}); last.is_object()) {
    status.last_failure = {count_at(last, {"attempt"}), time_at(last, {"time"}).value_or(Time()),
                           failure_named(text_at(last, {"reason"})), text_at(last, {"message"})};
  }
  if (const Json& end = at(stored, {"pendingEnd"}); end.is_object()) {
    status.pending_end = {enum_named<Phase>(kPhaseNames, text_at(end, {"phase"})),
                          enum_named<Reason>(kReasonNames, text_at(end, {"reason"})),
                          text_at(end, {"message"}), time_at(end, {"since"}).value_or(Time())};
  }
  for (const Json& each : at(stored, {"conditions"})) {
    status.reason = enum_named<Reason>(kReasonNames, text_at(each, {"reason"}));
    // The first release kept no completionTime.
    if (!status.completion_time && status.finished() && at(each, {"status"}) == "True")
      status.completion_time = time_at(each, {"lastTransitionTime"});
  }
}

void read_spec_state(const Json& stored, Status& status) {
  status.observed_generation = integer_at(stored, {"observedGeneration"});
  status.suspended_spec_hash = text_at(stored, {"suspendedSpecHash"});
  status.drops_unknown_fields = at(stored, {"dropsUnknownFields"}) == true;
}

void write_spec_state(const Status& status, Json& stored) {
  if (status.observed_generation > 0) stored["observedGeneration"] = status.observed_generation;
  if (!status.suspended_spec_hash.empty()) stored["suspendedSpecHash"] = status.suspended_spec_hash;
  if (status.drops_unknown_fields) stored["dropsUnknownFields"] = true;
}

void write_history(const Status& status, Json& stored) {
  stored.update(
      {{"attempt", status.attempt}, {"restarts", status.restarts()}, {"failures", status.failures}});
  for (const auto& [name, time] : {std::pair{"startTime", status.start_time},
                                   {"completionTime", status.completion_time},
                                   {"retryTime", status.retry_time},
                                   {"partlyScheduledSince", status.partly_scheduled_since}}) {
    if (time) stored[name] = kube::timestamp(*time);
  }
  if (!status.restarts_by_cause.empty()) stored["restartsByCause"] = status.restarts_by_cause;
  if (const auto& last = status.last_failure) {
    stored["lastFailure"] = {{"attempt", last->attempt},
                             {"time", kube::timestamp(last->time)},
                             {"reason", name_of(last->kind)},
                             {"message", fit_to_store(last->message)}};
  }
  if (const auto& end = status.pending_end) {
    stored["pendingEnd"] = {{"phase", phase_name(end->phase)},
                            {"reason", name_of(end->reason)},
                            {"message", fit_to_store(end->message)},
                            {"since", kube::timestamp(end->since)}};
  }
  if (status.requeued) stored["requeued"] = true;
}

}  // namespace

std::string fit_to_store(std::string_view text) {
  std::string message = printable(text);
  if (message.size() <= kLongestMessage) return message;
  return cat(valid_utf8_prefix(message.substr(0, kLongestMessage - 3)), "...");
}

std::string_view name_of(Reason reason) { return kReasonNames.at(static_cast<size_t>(reason)); }

int Status::restarts() const {
  int sum = 0;
  for (const auto& [cause, count] : restarts_by_cause) sum += count;
  return sum;
}

void Status::enter(Phase next, Reason why, std::string text) {
  phase = next;
  reason = why;
  message = std::move(text);
}

void Status::next_attempt() {
  ++attempt;
  retry_time = partly_scheduled_since = std::nullopt;
  host_ports.reset();
  ranks.clear();
  succeeded_workers.clear();
}

Status read_status(const Json& status) {
  Status result{.phase = enum_named<Phase>(kPhaseNames, text_at(status, {"phase"})),
                .message = text_at(status, {"message"}),
                .world_size = count_at(status, {"worldSize"}),
                .gpus = read_assignment(at(status, {"gpuAssignment"})),
                .attempt = count_at(status, {"attempt"}),
                .requeued = at(status, {"requeued"}) == true,
                .retry_time = time_at(status, {"retryTime"}),
                .partly_scheduled_since = time_at(status, {"partlyScheduledSince"}),
                .host_ports = render::PortRange::parse(text_at(status, {"hostPorts"})),
                .master_addr = text_at(status, {"masterAddr"}),
                .master_port = count_at(status, {"masterPort"}),
                .succeeded_workers = read_workers(text_at(status, {"succeededWorkers"})),
                .in_place = read_in_place_status(at(status, {"inPlace"})),
                .bad_nodes = read_bad_nodes(at(status, {"badNodes"}))};
  result.queue = read_queue_status(at(status, {"queue"}));
  result.kueue = read_kueue_status(at(status, {"kueue"}));
  result.progress = read_progress_status(at(status, {"progress"}));
  result.requeue_cause = text_at(status, {"requeueCause"});
  result.secret_serial = count_at(status, {"secretSerial"});
  read_history(status, result);
  read_spec_state(status, result);
  for (const Json& rank : at(status, {"ranks"})) {
    result.ranks.push_back(
        {count_at(rank, {"rank"}), text_at(rank, {"pod"}), text_at(rank, {"node"}), read_gpu(rank, "gpu")});
  }
  return result;
}

Json write_status(const Status& status, const Json& previous, const std::string& now) {
  Json result = {{"phase", phase_name(status.phase)}};
  if (!status.message.empty()) result["message"] = fit_to_store(status.message);
  if (status.world_size > 0) {
    result.update({{"worldSize", status.world_size},
                   {"masterAddr", status.master_addr},
                   {"masterPort", status.master_port}});
  }
  for (const auto& [type, holds] : conditions_of(status))
    result["conditions"].push_back(condition(type, holds, status, previous, now));
  write_spec_state(status, result);
  write_history(status, result);
  if (status.host_ports) result["hostPorts"] = status.host_ports->to_string();
  for (const RankStatus& rank : status.ranks) {
    Json& entry = result["ranks"].emplace_back(Json{{"rank", rank.rank}, {"pod", rank.pod}});
    if (!rank.node.empty()) entry["node"] = rank.node;
    if (rank.gpu.index) entry["gpu"] = *rank.gpu.index;
    if (!rank.gpu.uuid.empty()) entry["uuid"] = rank.gpu.uuid;
  }
  if (!status.succeeded_workers.empty()) result["succeededWorkers"] = write_workers(status.succeeded_workers);
  if (status.gpus) result["gpuAssignment"] = write_assignment(*status.gpus);
  if (status.queue != QueueStatus()) result["queue"] = write_queue_status(status.queue);
  if (status.kueue != KueueStatus()) result["kueue"] = write_kueue_status(status.kueue);
  if (status.progress) result["progress"] = write_progress_status(*status.progress, status.finished());
  if (!status.requeue_cause.empty()) result["requeueCause"] = status.requeue_cause;
  if (status.secret_serial > 0) result["secretSerial"] = status.secret_serial;
  if (status.in_place) result["inPlace"] = write_in_place_status(*status.in_place);
  // It is written on its own, before all else.
  if (const Json& defaults = at(previous, {"defaults"}); !defaults.is_null()) result["defaults"] = defaults;
  if (status.bad_nodes != BadNodes()) result["badNodes"] = write_bad_nodes(status.bad_nodes);
  return result;
}

}  // namespace gradkeel::control
