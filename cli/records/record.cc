#include "cli/records/record.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <nlohmann/json.hpp>

#include "common/error/error.h"
#include "common/text/text.h"

namespace gradkeel::records {
namespace {

constexpr std::array<std::string_view, 6> kStateNames{"Waiting", "Running", "Failed",
                                                      "Killed",  "Stopped", "Succeeded"};
constexpr size_t kLongestStem = 40;
constexpr int64_t kLargestNumber = int64_t{1} << 48;  // as a time in milliseconds, the year 10889

bool is_letter_or_digit(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9');
}

bool is_name_character(char c) {
  return is_letter_or_digit(c) || std::string_view("._-=+,").find(c) != std::string_view::npos;
}

const Json& field(const Json& object, const char* key, Json::value_t type) {
  const Json& value = at(object, {key});
  if (value.type() != type) throw InvalidInput(cat('"', key, "\" is missing, or of the wrong type"));
  return value;
}

std::string text_field(const Json& object, const char* key) {
  return field(object, key, Json::value_t::string).get<std::string>();
}

int64_t number_field(const Json& object, const char* key, int64_t least, int64_t most = kLargestNumber) {
  const Json& value = at(object, {key});
  if (!value.is_number_integer() || value.get<int64_t>() < least || value.get<int64_t>() > most)
    throw InvalidInput(cat('"', key, "\" is not a whole number from ", least, " to ", most));
  return value.get<int64_t>();
}

int int_field(const Json& object, const char* key, int least, int most = INT32_MAX - 1) {
  return static_cast<int>(number_field(object, key, least, most));
}

void read_ranks(const Json& document, RunRecord& record) {
  const int last_rank = record.ranks.world_size() - 1;
  for (const Json& gpu : field(document, "gpus", Json::value_t::array)) {
    record.gpus[int_field(gpu, "rank", 0, last_rank)] = {int_field(gpu, "index", -1), text_field(gpu, "uuid"),
                                                         text_field(gpu, "model")};
  }
  for (const Json& rank : field(document, "figures", Json::value_t::array)) {
    record.figures[int_field(rank, "rank", 0, last_rank)] = {
        static_cast<uint64_t>(number_field(rank, "peakBytes", 0)),
        static_cast<uint64_t>(number_field(rank, "peakGpuBytes", 0)), number_field(rank, "lateMs", -1)};
  }
}

}  // namespace

std::string_view name_of(RunState state) { return kStateNames.at(static_cast<size_t>(state)); }

Json as_json(const RunRecord& record) {
  Json gpus = Json::array();
  for (const auto& [rank, gpu] : record.gpus)
    gpus.push_back({{"rank", rank}, {"index", gpu.index}, {"uuid", gpu.uuid}, {"model", gpu.model}});
  Json figures = Json::array();
  for (const auto& [rank, of_rank] : record.figures) {
    figures.push_back({{"rank", rank},
                       {"peakBytes", of_rank.peak_bytes},
                       {"peakGpuBytes", of_rank.peak_gpu_bytes},
                       {"lateMs", of_rank.late_ms}});
  }
  Json document;
  document["format"] = kRecordFormat;
  document["command"] = record.command;
  document["directory"] = record.directory;
  document["host"] = record.host;
  document["pid"] = record.pid;
  document["ranksPerWorker"] = record.ranks.to_string();
  document["perPod"] = record.per_pod;
  document["worker"] = record.worker;
  document["master"] = record.master;
  document["slurmStep"] = record.slurm_step;
  document["gpus"] = std::move(gpus);
  document["state"] = name_of(record.state);
  document["startedMs"] = record.started_ms;
  document["endedMs"] = record.ended_ms;
  document["attempt"] = record.attempt;
  document["exitCode"] = record.exit_code ? Json(*record.exit_code) : Json();
  document["cause"] = record.cause;
  document["figures"] = std::move(figures);
  document["outputBytes"] = record.output_bytes;
  document["outputError"] = record.output_error;
  return document;
}

std::string to_document(const RunRecord& record) { return to_text(as_json(record)) + '\n'; }

RunRecord parse_record(std::string_view text) {
  const Json document = Json::parse(text, nullptr, false);
  if (!document.is_object()) throw InvalidInput(text.empty() ? "it is empty" : "it is not a JSON object");
  if (const int format = int_field(document, "format", 1); format > kRecordFormat) {
    throw InvalidInput(
        cat("a newer gradkeel wrote it, in format ", format, ", and this one reads format ", kRecordFormat));
  }
  RunRecord record;
  for (const Json& word : field(document, "command", Json::value_t::array)) {
    if (!word.is_string()) throw InvalidInput("\"command\" is not a list of words");
    record.command.push_back(word.get<std::string>());
  }
  record.directory = text_field(document, "directory");
  record.host = text_field(document, "host");
  record.pid = int_field(document, "pid", 0);
  record.ranks = RankMap::parse(text_field(document, "ranksPerWorker"));
  record.per_pod = field(document, "perPod", Json::value_t::boolean).get<bool>();
  record.worker = int_field(document, "worker", -1, record.ranks.workers() - 1);
  record.master = text_field(document, "master");
  record.slurm_step = text_field(document, "slurmStep");
  const auto* const state = std::ranges::find(
      kStateNames,
      std::string_view(field(document, "state", Json::value_t::string).get_ref<const std::string&>()));
  if (state == kStateNames.end()) throw InvalidInput("\"state\" is none that a run can have");
  record.state = static_cast<RunState>(state - kStateNames.begin());
  record.started_ms = number_field(document, "startedMs", 0);
  record.ended_ms = number_field(document, "endedMs", 0);
  record.attempt = int_field(document, "attempt", 0);
  if (!at(document, {"exitCode"}).is_null()) record.exit_code = int_field(document, "exitCode", 0, 255);
  record.cause = text_field(document, "cause");
  record.output_bytes = number_field(document, "outputBytes", 0);
  record.output_error = text_field(document, "outputError");
  read_ranks(document, record);
  return record;
}

RunRecord merge_workers(const std::vector<RunRecord>& workers) {
  RunRecord run = *std::ranges::min_element(
      workers, {}, [](const RunRecord& worker) { return std::pair(worker.state, worker.ended_ms); });
  std::vector<std::string> hosts;
  run.output_bytes = 0;
  for (const RunRecord& worker : workers) {
    if (hosts.empty() || hosts.back() != worker.host) hosts.push_back(worker.host);
    run.started_ms = std::min(run.started_ms, worker.started_ms);
    if (has_ended(run.state)) run.ended_ms = std::max(run.ended_ms, worker.ended_ms);
    run.attempt = std::max(run.attempt, worker.attempt);
    run.output_bytes += worker.output_bytes;
    if (run.output_error.empty()) run.output_error = worker.output_error;
    run.gpus.insert(worker.gpus.begin(), worker.gpus.end());
    for (const auto& [rank, own] : worker.figures) {
      RankFigures& all = run.figures[rank];
      all = {std::max(all.peak_bytes, own.peak_bytes), std::max(all.peak_gpu_bytes, own.peak_gpu_bytes),
             std::max(all.late_ms, own.late_ms)};
    }
  }
  run.host = join(hosts, ",");
  if (workers.size() > 1) run.worker = -1;
  return run;
}

std::string name_problem(std::string_view name) {
  if (name.empty()) return "is empty";
  if (name.find('/') != std::string_view::npos) return "has a slash";
  if (name.size() > kLongestName) return cat("is longer than ", kLongestName, " characters");
  if (!std::ranges::all_of(name, is_name_character))
    return "has a character other than A-Z, a-z, 0-9 and . _ - = + ,";
  return is_letter_or_digit(name.front()) ? "" : "does not start with a letter or a digit";
}

std::string name_stem(const std::vector<std::string>& command) {
  std::string word = command.empty() ? "" : command.front();
  for (size_t i = 0; i < command.size(); ++i) {
    const bool is_script = command[i].ends_with(".py") || command[i].ends_with(".sh");
    const bool is_module = i > 0 && command[i - 1] == "-m" && !command[i].starts_with("torch.");
    if (!is_script && !is_module) continue;
    word = command[i].substr(0, command[i].size() - (is_script ? 3 : 0));
    break;
  }
  word = word.substr(word.rfind('/') + 1, kLongestStem);
  return name_problem(word).empty() ? word : "run";
}

int64_t now_ms() {
  return std::chrono::system_clock::now().time_since_epoch() / std::chrono::milliseconds(1);
}

}  // namespace gradkeel::records
