#include "cli/top/screen.h"

#include <cmath>
#include <set>

#include "common/text/runs.h"
#include "common/text/table.h"
#include "common/text/text.h"
#include "common/text/units.h"

namespace gradkeel::top {
namespace {

constexpr size_t kBarWidth = 20;
constexpr size_t kPercentWidth = 5;
constexpr std::string_view kHolderMarks = "#=+~";
constexpr size_t kMaxUnreachable = 3;
constexpr size_t kFewestRanks = 2;

// A narrow terminal loses these, from the first on.
constexpr std::array<std::string_view, 9> kOptionalColumns{
    "OTHER", "SIDECAR", "AGGREGATION", "TRAINER", "TOTAL", "PEAK", "OWNS", "NODE", "FREE"};

std::string describe_seconds(double seconds) {
  if (seconds >= 0.99995) return with_decimals(seconds, 1) + " s";
  return seconds >= 0.001 ? with_decimals(seconds * 1e3, 1) + " ms" : cat(std::llround(seconds * 1e6), " us");
}

std::string bytes_or_dash(std::optional<uint64_t> bytes) { return bytes ? describe_bytes(*bytes) : "-"; }

std::string percent(double part, double whole) {
  return cat(std::llround(std::min(part / whole, 1.0) * 100), '%');
}

std::string name_of(const JobMetrics& job, int number) {
  const RankMetrics& rank = job.ranks.at(number);
  return cat("rank ", number, " (",
             rank.on_gpu ? cat(rank.gpu.empty() ? rank.uuid : "GPU " + rank.gpu, " on ") : "", rank.node,
             ')');
}

std::string describe_links(const JobMetrics& job) {
  std::map<std::string, std::set<std::pair<int, int>>> pairs;
  for (const auto& [number, rank] : job.ranks) {
    const auto chosen = [&](int from, int to) {
      return job.ranks.contains(from) && job.ranks.at(from).nccl_links.contains(to);
    };
    for (const auto& [peer, link] : rank.nccl_links)
      pairs[link + " in use"].insert(std::minmax(number, peer));
    for (const auto& [peer, link] : rank.links) {
      if (!chosen(number, peer) && !chosen(peer, number))
        pairs[link + " possible"].insert(std::minmax(number, peer));
    }
  }
  std::vector<std::string> parts;
  for (const auto& [link, joined] : pairs) {
    const auto [first, second] = *joined.begin();
    parts.push_back(joined.size() == 1 ? cat(link, " between ranks ", first, " and ", second)
                                       : cat(link, " for ", joined.size(), " pairs"));
  }
  return join(parts, "; ");
}

std::string describe_progress(const Progress& progress) {
  std::vector<std::string> parts{cat("step ", progress.step)};
  if (progress.total > 0) parts.back() += cat(" of ", progress.total, " (", describe_done(progress), ')');
  if (const std::optional<int64_t> left = progress.seconds_left())
    parts.push_back(describe_time_left(*left) + " left");
  if (!progress.loss.empty()) parts.push_back("loss " + progress.loss);
  if (progress.seconds_per_step > 0) parts.push_back(describe_seconds(progress.seconds_per_step) + "/step");
  return join(parts, ", ");
}

std::vector<Row> in_place_rows(const InPlaceMetrics& job, const Summary& summary) {
  std::vector<Row> rows{{"Attempt", cat(job.attempt, ", with ", counted(job.world_size, "rank"))}};
  std::vector<std::string> causes;
  for (const auto& [cause, count] : job.restarts) {
    if (count > 0) causes.push_back(cat(count, ' ', cause));
  }
  if (!causes.empty()) {
    rows.push_back({"Restarts", join(causes, ", ")});
    if (job.timed_restarts >= 1)
      rows.back().back() +=
          cat("; ", describe_seconds(job.restart_seconds / job.timed_restarts), " on average");
  }
  rows.push_back({"Training", describe_seconds(job.training_seconds) + " in all"});
  if (summary.training_share) {
    rows.back().back() += cat(", ", percent(*summary.training_share, 1), " of the last ",
                              describe_seconds(summary.training_share_seconds));
  }
  if (job.standby_bytes > 0) rows.push_back({"Standby", describe_bytes(job.standby_bytes)});
  return rows;
}

std::vector<Row> snapshot_rows(const SnapshotTotals& job) {
  std::vector<Row> rows{{"Snapshots", describe_bytes(job.own_bytes)}};
  if (job.copy_bytes > 0) rows.back().back() += cat(", and ", describe_bytes(job.copy_bytes), " of copies");
  if (job.saves >= 1) {
    rows.push_back({"Saving", describe_seconds(job.save_seconds / job.saves) + " on average"});
    if (job.skipped_saves >= 1)
      rows.back().back() += cat("; ", percent(job.skipped_saves, job.saves + job.skipped_saves), " skipped");
  }
  for (const auto& [place, title, failure] : {std::tuple{"memory", "In memory", "failed save"},
                                              {"partner", "On partners", "failed transfer"},
                                              {"disk", "On disk", "failed write"}}) {
    std::vector<std::string> parts;
    if (const auto failed = job.failures.find(place); failed != job.failures.end() && failed->second >= 1)
      parts.push_back(counted(static_cast<uint64_t>(std::min(failed->second, 1e18)), failure));
    for (const auto& [name, pods] : job.newest_in_pods) {
      if (const std::optional<NewestSave> save = job.newest(name, place)) {
        parts.push_back(cat("step ", save->step, job.newest_in_pods.size() > 1 ? " of " + name : "", ", ",
                            describe_seconds(save->age_seconds), " old"));
      }
    }
    if (!parts.empty()) rows.push_back({title, join(parts, "; ")});
  }
  return rows;
}

// A watched call adds to the ranks' lateness only once it has ended, so a hang shows only here.
std::optional<std::string> describe_present_wait(const JobMetrics& job) {
  constexpr double kLongWait = 1;
  constexpr size_t kMostNamed = 8;
  double longest = 0;
  std::vector<int> others;
  for (const auto& [number, rank] : job.ranks) {
    longest = std::max(longest, rank.waiting_seconds);
    if (rank.waiting_seconds == 0) others.push_back(number);
  }
  if (longest < kLongWait) return std::nullopt;
  const std::string who =
      others.empty() ? "every rank"
      : others.size() > kMostNamed
          ? counted(job.ranks.size() - others.size(), "rank")
          : cat(others.size() == 1 ? "all but rank " : "all but ranks ", write_runs(others, ", "));
  return cat(who, ", for up to ", describe_seconds(longest));
}

std::vector<Row> summary_rows(const JobMetrics& job, const Summary& summary) {
  std::vector<Row> rows = job.in_place ? in_place_rows(*job.in_place, summary) : std::vector<Row>();
  if (job.progress) rows.insert(rows.begin(), Row{"Progress", describe_progress(*job.progress)});
  if (job.snapshots) std::ranges::move(snapshot_rows(*job.snapshots), std::back_inserter(rows));
  if (!job.pending.empty())
    rows.push_back({"Pending", cat(counted(job.pending.size(), "pod"), ": ", join(job.pending, ", "))});
  if (summary.fullest) {
    const RankMetrics& rank = job.ranks.at(*summary.fullest);
    rows.push_back(
        {"Fullest", cat(name_of(job, *summary.fullest), ", ",
                        describe_bytes(rank.free().value_or(*rank.used)), rank.on_gpu ? " free" : " used")});
    if (job.ranks.size() > 1)
      rows.push_back(
          {"Imbalance", describe_bytes(summary.imbalance) + " between the fullest and the emptiest"});
  }
  if (const std::optional<int> owner = summary.largest_owner) {
    const auto owners =
        std::ranges::count_if(job.ranks, [](const auto& entry) { return entry.second.owned > 0; });
    rows.push_back(
        {"Owners",
         cat(describe_bytes(summary.owned), " on ", counted(owners, "rank"), "; rank ", *owner, " has ",
             percent(static_cast<double>(job.ranks.at(*owner).owned), static_cast<double>(summary.owned)))});
  }
  if (const std::optional<int> late = summary.straggler) {
    rows.push_back({"Waited for", cat(name_of(job, *late), ", ",
                                      describe_seconds(job.ranks.at(*late).late_seconds), " in all")});
    if (summary.recent_seconds > 0) {
      rows.back().back() += cat(", ", percent(summary.recently_late.at(*late), summary.recent_seconds),
                                " of the last ", describe_seconds(summary.recent_seconds));
    }
  }
  if (const std::optional<std::string> wait = describe_present_wait(job))
    rows.push_back({"Waiting now", *wait});
  if (const std::string links = describe_links(job); !links.empty()) rows.push_back({"Links", links});
  for (size_t i = 0; i < std::min(job.unreachable.size(), kMaxUnreachable); ++i)
    rows.push_back({"No metrics", job.unreachable[i]});
  if (job.unreachable.size() > kMaxUnreachable)
    rows.push_back({"No metrics", cat("from ", job.unreachable.size() - kMaxUnreachable, " more")});
  return rows;
}

// A whole bar is all the memory that the rank could use. The ends of the holders' parts are rounded, so that
// the bar's length is right.
std::string memory_bar(const RankMetrics& rank) {
  if (!rank.used || rank.total == 0) return "-";  // an empty bar would say that all is free
  const auto capacity = static_cast<double>(rank.total);
  std::string bar;
  double sum = 0;
  for (size_t holder = 0; holder < kHolders.size(); ++holder) {
    sum += static_cast<double>(rank.held.at(holder));
    bar.resize(std::lround(std::min(sum / capacity, 1.0) * kBarWidth), kHolderMarks[holder]);
  }
  bar.resize(kBarWidth, ' ');
  const std::string share = percent(static_cast<double>(*rank.used), capacity);
  return cat('[', bar, ']', std::string(kPercentWidth - share.size(), ' '), share);
}

// The ranks that the summary names, and then the lowest.
std::set<int> ranks_to_show(const JobMetrics& job, const Summary& summary, size_t count) {
  std::set<int> chosen;
  const auto choose = [&](std::optional<int> rank) {
    if (rank && chosen.size() < count) chosen.insert(*rank);
  };
  for (const std::optional<int> rank : {summary.fullest, summary.straggler, summary.largest_owner})
    choose(rank);
  for (const auto& entry : job.ranks) choose(entry.first);
  return chosen;
}

std::vector<Row> rank_rows(const JobMetrics& job, const std::set<int>& shown) {
  std::vector<Row> rows{{"RANK", "NODE", "GPU", "MEMORY", "USED", "FREE", "PEAK", "TOTAL", "TRAINER",
                         "AGGREGATION", "SIDECAR", "OTHER", "OWNS", "WAITING", "LATE"}};
  for (const int number : shown) {
    const RankMetrics& rank = job.ranks.at(number);
    Row& row = rows.emplace_back(Row{cat(number), rank.node,
                                     !rank.on_gpu       ? "-"
                                     : rank.gpu.empty() ? "?"
                                                        : rank.gpu,
                                     memory_bar(rank), bytes_or_dash(rank.used), bytes_or_dash(rank.free()),
                                     describe_bytes(rank.peak), describe_bytes(rank.total)});
    for (const uint64_t bytes : rank.held) row.push_back(bytes == 0 ? "-" : describe_bytes(bytes));
    row.push_back(rank.owned == 0 ? "-" : describe_bytes(rank.owned));
    for (const double seconds : {rank.waiting_seconds, rank.late_seconds})
      row.push_back(seconds == 0 ? "-" : describe_seconds(seconds));
  }
  return rows;
}

void drop_column(std::vector<Row>& rows, std::string_view title) {
  const auto column = std::ranges::find(rows[0], title) - rows[0].begin();
  for (Row& row : rows) row.erase(row.begin() + column);
}

std::vector<std::string> lines_of(const std::vector<Row>& rows) {
  return rows.empty() ? std::vector<std::string>() : split(align(rows), '\n');
}

std::vector<std::string> rank_table(const JobMetrics& job, const Summary& summary, ScreenSize screen) {
  const std::set<int> shown = ranks_to_show(job, summary, std::max(screen.lines, kFewestRanks + 3) - 3);
  std::vector<Row> rows = rank_rows(job, shown);
  for (const std::string_view title : kOptionalColumns) {
    if (std::ranges::max(lines_of(rows), {}, &std::string::size).size() > screen.columns)
      drop_column(rows, title);
  }
  std::vector<std::string> lines = lines_of(rows);
  lines.insert(lines.begin(), "");
  std::string legend =
      shown.size() < job.ranks.size() ? cat("and ", job.ranks.size() - shown.size(), " more ranks  ") : "";
  for (size_t holder = 0; holder < kHolders.size(); ++holder)
    legend += cat(kHolderMarks[holder], ' ', kHolders.at(holder), "  ");
  lines.emplace_back(trim(legend));
  return lines;
}

std::vector<std::string> collective_table(const Summary& summary) {
  if (summary.calls.empty()) return {};
  std::vector<Row> rows{{"COLLECTIVE", "CALLS", "PER SECOND", "MEAN SIZE", "MEAN TIME", "SPEED"}};
  for (const auto& [op, all] : summary.calls) {
    const bool recent = summary.recent_calls.contains(op) && summary.recent_seconds > 0;
    const CallTotals& calls = recent ? summary.recent_calls.at(op) : all;
    const bool moves_data = calls.bytes > 0 && calls.seconds > 0;
    rows.push_back(
        {op, cat(std::llround(all.count)),
         recent ? with_decimals(calls.count / summary.recent_seconds, 1) : "-",
         describe_bytes(static_cast<uint64_t>(calls.bytes / calls.count)),
         describe_seconds(calls.seconds / calls.count),
         moves_data
             ? describe_bytes(static_cast<uint64_t>(std::min(calls.bytes / calls.seconds, 1e18))) + "/s"
             : "-"});
  }
  std::vector<std::string> lines = lines_of(rows);
  lines.insert(lines.begin(), "");
  return lines;
}

}  // namespace

std::vector<std::string> draw(const JobMetrics& job, const Summary& summary, ScreenSize screen) {
  std::vector<std::string> lines{
      cat(job.name, " (", job.place, "): ", job.phase, job.message.empty() ? "" : ": ", job.message)};
  const auto append = [&](const std::vector<std::string>& more) {
    lines.insert(lines.end(), more.begin(), more.end());
  };
  append(lines_of(summary_rows(job, summary)));
  const std::vector<std::string> collectives = collective_table(summary);
  if (!job.ranks.empty()) {
    const size_t taken = lines.size() + collectives.size();
    append(rank_table(job, summary, {screen.columns, screen.lines - std::min(screen.lines, taken)}));
  } else if (!job.ended && job.unreachable.empty()) {
    lines.emplace_back("No rank has figures yet. A CPU rank has them once it uses the sidecar.");
  }
  append(collectives);
  lines.resize(std::min(lines.size(), screen.lines));
  for (std::string& line : lines) {
    if (line.size() > screen.columns) line = one_line(line.substr(0, screen.columns));
  }
  return lines;
}

}  // namespace gradkeel::top
