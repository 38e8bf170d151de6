#include "operator/control/status.h"

#include <array>
#include <nlohmann/json.hpp>

#include "common/rank_map.h"
#include "common/text.h"

namespace gradkeel::control {
namespace {

constexpr std::array<std::string_view, 5> kPhases{"Pending", "Starting", "Running", "Succeeded", "Failed"};
constexpr size_t kLongestMessage = 2048;

std::string_view name_of(Phase phase) { return kPhases.at(static_cast<size_t>(phase)); }

// Cuts between characters: the API server would alter half of one, and the status would never settle.
std::string shortened(std::string message) {
  if (message.size() <= kLongestMessage) return message;
  size_t end = kLongestMessage;
  while ((message[end] & 0xc0) == 0x80) --end;
  return message.replace(end, std::string::npos, "...");
}

// "0-2,5", as a batch Job writes its completedIndexes.
std::string write_workers(const std::set<int>& workers) {
  std::vector<std::string> runs;
  for (auto first = workers.begin(); first != workers.end();) {
    const int from = *first;
    int to = from;
    for (++first; first != workers.end() && *first == to + 1; ++first) ++to;
    runs.push_back(from == to ? cat(from) : cat(from, '-', to));
  }
  return join(runs, ",");
}

std::set<int> read_workers(std::string_view text) {
  std::set<int> workers;
  for (const std::string& run : split(text, ',')) {
    const size_t dash = run.find('-');
    const int64_t last = std::min<int64_t>(parse_integer(run.substr(dash + 1)).value_or(-1), kMaxWorldSize);
    for (int64_t worker = parse_integer(run.substr(0, dash)).value_or(0); worker <= last; ++worker)
      workers.insert(static_cast<int>(worker));
  }
  return workers;
}

Json condition(Phase type, const Status& status, const Json& previous, const std::string& now) {
  const bool holds = status.phase == type;
  Json result = {{"type", name_of(type)},
                 {"status", holds ? "True" : "False"},
                 {"reason", status.reason},
                 {"message", holds ? shortened(status.message) : ""},
                 {"lastTransitionTime", now}};
  for (const Json& earlier : at(previous, {"conditions"})) {
    if (at(earlier, {"type"}) == result["type"] && at(earlier, {"status"}) == result["status"]) {
      result["lastTransitionTime"] = at(earlier, {"lastTransitionTime"});
    }
  }
  return result;
}

}  // namespace

Status read_status(const Json& status) {
  Status result{.message = text_at(status, {"message"}),
                .world_size = static_cast<int>(integer_at(status, {"worldSize"})),
                .master_addr = text_at(status, {"masterAddr"}),
                .master_port = static_cast<int>(integer_at(status, {"masterPort"})),
                .gpus = read_assignment(at(status, {"gpuAssignment"})),
                .succeeded_workers = read_workers(text_at(status, {"succeededWorkers"}))};
  if (const auto* phase = std::ranges::find(kPhases, text_at(status, {"phase"})); phase != kPhases.end()) {
    result.phase = static_cast<Phase>(phase - kPhases.begin());
  }
  for (const Json& each : at(status, {"conditions"})) result.reason = text_at(each, {"reason"});
  for (const Json& rank : at(status, {"ranks"})) {
    result.ranks.push_back({static_cast<int>(integer_at(rank, {"rank"})), text_at(rank, {"pod"}),
                            text_at(rank, {"node"}), read_gpu(rank, "gpu")});
  }
  return result;
}

Json write_status(const Status& status, const Json& previous, const std::string& now) {
  Json result = {{"phase", name_of(status.phase)}, {"restarts", 0}};
  if (!status.message.empty()) result["message"] = shortened(status.message);
  if (status.world_size > 0) {
    result.update({{"worldSize", status.world_size},
                   {"masterAddr", status.master_addr},
                   {"masterPort", status.master_port}});
  }
  for (const Phase type : {Phase::kRunning, Phase::kSucceeded, Phase::kFailed}) {
    result["conditions"].push_back(condition(type, status, previous, now));
  }
  for (const RankStatus& rank : status.ranks) {
    Json& entry = result["ranks"].emplace_back(Json{{"rank", rank.rank}, {"pod", rank.pod}});
    if (!rank.node.empty()) entry["node"] = rank.node;
    if (rank.gpu.index) entry["gpu"] = *rank.gpu.index;
    if (!rank.gpu.uuid.empty()) entry["uuid"] = rank.gpu.uuid;
  }
  if (!status.succeeded_workers.empty()) result["succeededWorkers"] = write_workers(status.succeeded_workers);
  if (status.gpus) result["gpuAssignment"] = write_assignment(*status.gpus);
  return result;
}

}  // namespace gradkeel::control
