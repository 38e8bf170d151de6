#include "sidecar/monitor/process_log_reader.h"

#include <algorithm>
#include <ranges>

namespace gradkeel {

ProcessLogReader::ProcessLogReader(const CallLog& first, int rank, const RankReport& report)
    : first_(first), rank_(rank), earlier_{.generation = report.generation, .calls = report.calls} {
  open(0, first, nullptr);
}

void ProcessLogReader::open(uint64_t region, const CallLog& log, std::shared_ptr<const void> memory) {
  logs_.emplace(region, Log{std::move(memory), {log, rank_, earlier_, region}});
  last_region_ = std::max(last_region_, region);
}

void ProcessLogReader::close(uint64_t region, RankReport& report) {
  const auto found = logs_.find(region);
  if (region == 0 || found == logs_.end()) return;
  found->second.reader.read(report, {});
  closed_progress_ += found->second.reader.progress();
  logs_.erase(found);
}

std::vector<ObservedWait> ProcessLogReader::read(RankReport& report, Clock::time_point now) {
  const CallLog::Tables& tables = first_.tables();
  const uint64_t blocked = tables.blocked.load();
  const bool has_all_logs = tables.last_region.load() == last_region_;
  std::vector<ObservedWait> waits;
  // The first comes last, so that what it says of the GPU and of sends and receives stands.
  for (auto& [region, log] : logs_ | std::views::reverse)
    std::ranges::move(log.reader.read(report, now), std::back_inserter(waits));
  report.blocked = has_all_logs && tables.blocked.load() == blocked ? blocked : 0;
  choose_last_call(report);
  if (report.calls.size() >= forget_at_) forget_old_groups(report);
  return waits;
}

// The last call is the latest that is unfinished, or else the latest of all.
void ProcessLogReader::choose_last_call(RankReport& report) const {
  const auto precedence = [](const CallLogReader& reader) {
    return std::pair(reader.is_in_call(), reader.latest().value().logged.order);
  };
  const CallLogReader* last = nullptr;
  for (const auto& [region, log] : logs_) {
    if (log.reader.latest() && (last == nullptr || precedence(log.reader) > precedence(*last)))
      last = &log.reader;
  }
  report.other_calls.clear();
  report.in_call = last != nullptr && last->is_in_call();
  if (last != nullptr) report.last = last->latest().value().report;
  for (const auto& [region, log] : logs_) {
    if (&log.reader != last && log.reader.is_in_call())
      report.other_calls.push_back(log.reader.latest().value().report);
  }
}

// A job may make groups for as long as it runs, and its reports must not grow with them. A group that is
// called again comes back with its whole count.
void ProcessLogReader::forget_old_groups(RankReport& report) {
  std::set<uint64_t> logged;
  for (const auto& [region, log] : logs_) {
    if (!log.reader.list_groups(logged)) return;
  }
  std::erase_if(report.calls, [&](const auto& entry) { return !logged.contains(entry.first); });
  forget_at_ = report.calls.size() + CallLog::kGroups;
}

uint64_t ProcessLogReader::progress() const {
  uint64_t sum = closed_progress_;
  for (const auto& [region, log] : logs_) sum += log.reader.progress();
  return sum;
}

}  // namespace gradkeel
