// `gradkeel top`: each rank's memory and waiting time, live or once.
#include <deque>
#include <nlohmann/json.hpp>
#include <thread>

#include "cli/commands/commands.h"
#include "cli/commands/output.h"
#include "cli/top/source.h"
#include "cli/top/terminal.h"
#include "common/error/error.h"
#include "common/flags/flags.h"
#include "common/text/text.h"

namespace gradkeel::cli {
namespace {

constexpr const char* kTopExamples = R"(Examples:
  gradkeel top                      your runs on this machine; if none, the jobs in your namespace
  gradkeel top translate -n team    a TrainingJob, through the API server
  gradkeel top 4711                 the run with this process id
  gradkeel top translate | less     print once
  gradkeel top -o json | jq '.jobs[0].stragglerRank')";

constexpr auto kRecent = 10s;

// A job, with enough of its past for the recent figures.
class WatchedJob {
 public:
  explicit WatchedJob(top::Source source) : source_(std::move(source)), history_{source_()} {}

  // A job that has ended keeps its last figures.
  void refresh() {
    if (now().ended) return;
    top::JobMetrics next = source_();
    if (next.ended) {
      const auto last = std::ranges::find_if(history_.rbegin(), std::prev(history_.rend()),
                                             [](const top::JobMetrics& each) { return !each.ranks.empty(); });
      next.ranks = last->ranks;
      next.time = last->time;
    }
    history_.push_back(std::move(next));
    while (history_.size() > 2 && now().time - history_[1].time >= kRecent) history_.pop_front();
  }

  // A live screen keeps its last figures while the API server cannot be reached.
  void refresh_or_mark_stale() {
    try {
      refresh();
    } catch (const Error& error) {
      history_.back().phase = "Unknown, and the figures are old";
      history_.back().message = top::one_line(error.what());
    }
  }

  const top::JobMetrics& now() const { return history_.back(); }
  top::Summary summary() const { return {now(), history_.front()}; }

 private:
  top::Source source_;
  std::deque<top::JobMetrics> history_;
};

std::vector<top::Source> sources_of(const std::string& job, const cluster::Options& cluster) {
  if (cluster.any()) return top::cluster_sources(cluster, job);
  if (job.starts_with("http://")) return {top::url_source(job)};
  if (std::vector<top::Source> runs = top::local_sources(job); !runs.empty()) return runs;
  try {
    return top::cluster_sources(cluster, job);
  } catch (const InvalidInput& error) {
    throw InvalidInput(cat("you have no run ", job, job.empty() ? "" : " ",
                           "on this machine, and as for a cluster: ", error.what()));
  }
}

bool all_ended(const std::vector<WatchedJob>& jobs) {
  return std::ranges::all_of(jobs, [](const WatchedJob& job) { return job.now().ended; });
}

// Each job gets an equal share of the lines that are left.
std::vector<std::string> lines_for(const std::vector<WatchedJob>& jobs, top::ScreenSize screen) {
  std::vector<std::string> lines;
  for (size_t i = 0; i < jobs.size() && lines.size() < screen.lines; ++i) {
    if (i > 0) lines.emplace_back();
    const size_t share = std::max<size_t>((screen.lines - lines.size()) / (jobs.size() - i), 1);
    std::ranges::move(top::draw(jobs[i].now(), jobs[i].summary(), {screen.columns, share}),
                      std::back_inserter(lines));
  }
  lines.resize(std::min(lines.size(), screen.lines));
  return lines;
}

void show_live(std::vector<WatchedJob>& jobs, std::chrono::seconds interval) {
  top::Terminal terminal;
  while (print(terminal.frame(lines_for(jobs, top::Terminal::screen_size()))) && !all_ended(jobs) &&
         !terminal.wait_for_quit(Clock::now() + interval)) {
    for (WatchedJob& job : jobs) job.refresh_or_mark_stale();
  }
}

// Returns the exit code, so that a script learns of figures that are missing.
int show_once(std::vector<WatchedJob>& jobs, std::chrono::seconds interval, bool json) {
  if (!all_ended(jobs)) std::this_thread::sleep_for(interval);
  Json all = Json::array();
  bool whole = true;
  for (WatchedJob& job : jobs) {
    job.refresh();
    all.push_back(top::as_json(job.now(), job.summary()));
    whole = whole && (job.now().unreachable.empty() || job.now().phase != "Running");
  }
  print((json ? to_text({{"jobs", std::move(all)}}) : join(lines_for(jobs, {}), "\n")) + '\n');
  return whole ? 0 : 1;
}

}  // namespace

int watch_jobs(const std::vector<std::string>& arguments) {
  std::string job;
  cluster::Options cluster;
  int seconds = 1;
  bool once = false;
  std::string output = "table";
  Flags flags("gradkeel top", "Shows each rank's memory and waiting time, live. When piped, it prints once.",
              kTopExamples);
  flags.text("JOB", job, "A TrainingJob, a local run's name or process id, or a sidecar's metrics URL");
  cluster.add_to(flags);
  flags.number("--interval", seconds, 1, 3600, "Seconds between readings (default: 1)");
  flags.toggle("--once", once, "Print once, even on a terminal");
  flags.choice("-o,--output", output, {"table", "json"}, "The format (default: table); json prints once");
  if (!flags.parse(arguments)) return 0;

  std::vector<WatchedJob> jobs;
  for (top::Source& source : sources_of(job, cluster)) jobs.emplace_back(std::move(source));
  if (once || output == "json" || !top::Terminal::is_output())
    return show_once(jobs, std::chrono::seconds(seconds), output == "json");
  show_live(jobs, std::chrono::seconds(seconds));
  return 0;
}

}  // namespace gradkeel::cli
