#include "cli/records/summary.h"

#include <algorithm>
#include <array>
#include <ctime>

#include "common/text/printable.h"
#include "common/text/table.h"
#include "common/text/text.h"
#include "common/text/units.h"

namespace gradkeel::records {
namespace {

constexpr size_t kMostPeaksListed = 8;
constexpr size_t kMostLateRanksListed = 3;
constexpr int64_t kShortestWaitNamedMs = 100;

std::string on_one_line(std::string_view text) {
  std::string line = printable(text);
  std::ranges::replace_if(line, [](char c) { return c == '\n' || c == '\t'; }, ' ');
  return line;
}

std::string describe_peaks(const RunRecord& record, uint64_t RankFigures::* peak, bool by_worker) {
  std::vector<std::pair<uint64_t, std::string>> peaks;
  for (const auto& [rank, figures] : record.figures) {
    if (figures.*peak == 0) continue;
    const std::string who = by_worker ? cat("worker ", record.ranks.worker_of(rank)) : cat("rank ", rank);
    peaks.emplace_back(figures.*peak, cat(describe_bytes(figures.*peak, 1), " (", who, ')'));
  }
  if (peaks.size() > kMostPeaksListed) {
    const auto [least, most] = std::ranges::minmax(peaks);
    return cat("from ", least.second, " to ", most.second);
  }
  std::string text;
  for (const auto& [bytes, words] : peaks) text += cat(text.empty() ? "" : ", ", words);
  return text;
}

// Empty if there is nothing to tell it from.
std::string describe_lateness(const RunRecord& record) {
  std::vector<std::pair<int64_t, int>> late;
  for (const auto& [rank, figures] : record.figures) {
    if (figures.late_ms >= 0) late.emplace_back(figures.late_ms, rank);
  }
  if (late.empty() || record.ranks.world_size() == 1) return "";
  std::ranges::stable_sort(late, std::greater(), &std::pair<int64_t, int>::first);
  std::vector<std::string> parts;
  for (const auto& [time, rank] : late) {
    if (time < kShortestWaitNamedMs || parts.size() == kMostLateRanksListed) break;
    parts.push_back(cat("rank ", rank, " (", describe_duration(time), ')'));
  }
  if (!parts.empty()) return join(parts, ", ");
  // A wait that never ends is in the cause of the failure, and not in these figures.
  return record.state != RunState::kSucceeded ? ""
         : record.worker < 0                  ? "no rank"
                                              : "no rank of this machine";
}

std::string describe_time(int64_t milliseconds) {
  const time_t seconds = milliseconds / 1000;
  tm parts{};
  ::localtime_r(&seconds, &parts);
  std::array<char, 64> text{};
  return {text.data(), std::strftime(text.data(), text.size(), "%F %T %Z", &parts)};
}

std::string rank_table(const RunRecord& record) {
  std::map<int, RankFigures> ranks = record.figures;
  for (const auto& [rank, gpu] : record.gpus) ranks.try_emplace(rank);
  if (ranks.empty()) return "";
  const auto size = [](uint64_t bytes) { return bytes == 0 ? "-" : describe_bytes(bytes, 1); };
  std::vector<Row> rows{{"RANK", "PEAK MEMORY", "PEAK GPU MEMORY", "WAITED FOR", "GPU"}};
  for (const auto& [rank, figures] : ranks) {
    const auto gpu = record.gpus.find(rank);
    rows.push_back({cat(rank), size(figures.peak_bytes), size(figures.peak_gpu_bytes),
                    figures.late_ms < 0 ? "-" : describe_duration(figures.late_ms),
                    gpu == record.gpus.end() ? "-"
                                             : on_one_line(cat(gpu->second.index, " (", gpu->second.model,
                                                               ", ", gpu->second.uuid, ')'))});
  }
  return '\n' + align(rows);
}

}  // namespace

std::string describe_duration(int64_t milliseconds) {
  const int64_t seconds = milliseconds / 1000;
  if (seconds < 10)
    return with_decimals(static_cast<double>(std::max<int64_t>(milliseconds, 0)) / 1000, 1) + " s";
  if (seconds < 60) return cat(seconds, " s");
  if (seconds < 3600) return cat(seconds / 60, " min ", seconds % 60, " s");
  if (seconds < 86400) return cat(seconds / 3600, " h ", seconds / 60 % 60, " min");
  return cat(seconds / 86400, " d ", seconds / 3600 % 24, " h");
}

std::string describe_command(const std::vector<std::string>& command) {
  std::vector<std::string> words;
  for (const std::string& word : command) {
    if (!word.empty() && word.find_first_of(" \t\n'\"\\$`!*?[]{}()<>|&;#~") == std::string::npos) {
      words.push_back(word);
      continue;
    }
    std::string quoted = "'";
    for (const char c : word) quoted += c == '\'' ? std::string("'\\''") : std::string(1, c);
    words.push_back(quoted + '\'');
  }
  return on_one_line(join(words, " "));
}

int64_t duration_ms(const RunRecord& record, int64_t now) {
  return (has_ended(record.state) ? record.ended_ms : now) - record.started_ms;
}

std::string closing_summary(const std::string& name, const RunRecord& record) {
  std::string text = cat("gradkeel: ", name.empty() ? "the run" : "run " + name, ": ", name_of(record.state));
  if (record.exit_code.value_or(0) != 0) text += cat(" (exit code ", *record.exit_code, ')');
  text += cat(" after ", describe_duration(duration_ms(record, 0)), ", with ",
              counted(record.attempt, "restart"), '\n');
  const auto add = [&](const char* title, const std::string& value) {
    if (!value.empty()) text += cat("gradkeel:   ", title, ": ", value, '\n');
  };
  add(record.per_pod ? "peak memory of a process" : "peak memory",
      describe_peaks(record, &RankFigures::peak_bytes, record.per_pod));
  add("peak GPU memory", describe_peaks(record, &RankFigures::peak_gpu_bytes, false));
  add("waited for", describe_lateness(record));
  add("output", name.empty() ? "" : "gradkeel logs " + name);
  return text;
}

std::string describe_run(const std::string& name, const RunRecord& record, int64_t now) {
  std::vector<Row> rows;
  const auto add = [&](const char* title, const std::string& value) {
    if (!value.empty()) rows.push_back({title, on_one_line(value)});
  };
  add("Name", name);
  add("State", cat(name_of(record.state), record.exit_code ? cat(", exit code ", *record.exit_code) : ""));
  add("Cause", record.cause.substr(0, record.cause.find('\n')));
  add("Command", describe_command(record.command));
  add("Directory", record.directory);
  add("Host", record.host);
  add("Process", has_ended(record.state) || !record.master.empty() ? "" : cat(record.pid));
  add("Slurm step", record.slurm_step);
  add("Ranks", cat(record.ranks.world_size(), " in ", counted(record.ranks.workers(), "worker")));
  add("Started", describe_time(record.started_ms));
  add("Time", describe_duration(duration_ms(record, now)));
  add("Restarts", cat(record.attempt));
  add("Output lost", record.output_error);
  return align(rows) + rank_table(record);
}

}  // namespace gradkeel::records
