// The sources of `gradkeel top` that need no cluster: runs on this machine, and a sidecar's URL.
#include <unistd.h>

#include "cli/top/run_info.h"
#include "cli/top/source.h"
#include "common/error/error.h"
#include "common/http/http.h"
#include "common/os/net.h"
#include "common/text/text.h"

namespace gradkeel::top {
namespace {

std::string fetch_metrics(const std::string& server) {
  http::Response response =
      http::Client(server, {}).send({.target = "/metrics", .read_timeout = kScrapeTimeout});
  if (response.status != 200) throw Error(cat(server, " answered with status ", response.status));
  return std::move(response.body);
}

// A zombie has no /proc/PID/exe, so it counts as ended.
bool still_runs(pid_t pid) { return ::access(cat("/proc/", pid, "/exe").c_str(), F_OK) == 0; }

// Each attempt publishes a RunInfo of its own, with other ports.
JobMetrics read_run(const RunInfo& run) {
  JobMetrics metrics{.name = one_line(run.job), .place = cat("process ", run.pid), .time = Clock::now()};
  const std::vector<RunInfo> runs = find_runs();
  const auto attempt = std::ranges::find(runs, run.pid, &RunInfo::pid);
  if (attempt == runs.end()) {
    metrics.ended = !still_runs(run.pid);
    metrics.phase = metrics.ended ? "Ended" : "Restarting";
    return metrics;
  }
  metrics.phase = "Running";
  std::vector<ScrapeTarget> targets;
  for (const auto& [worker, port] : attempt->metrics_ports) {
    targets.push_back(
        {cat("worker ", worker), [port] { return fetch_metrics(cat("http://", kLoopback, ':', port)); }});
  }
  scrape(targets, metrics);
  const bool is_outdated = !metrics.unreachable.empty() && std::ranges::count(find_runs(), *attempt) == 0;
  return is_outdated ? read_run(run) : metrics;
}

}  // namespace

std::vector<Source> local_sources(const std::string& wanted) {
  std::vector<Source> sources;
  for (const RunInfo& run : find_runs()) {
    if (wanted.empty() || wanted == run.name || wanted == run.job || wanted == cat(run.pid))
      sources.emplace_back([run] { return read_run(run); });
  }
  return sources;
}

Source url_source(const std::string& url) {
  constexpr std::string_view kPath = "/metrics";
  return [server = url.substr(0, url.size() - (url.ends_with(kPath) ? kPath.size() : 0))] {
    JobMetrics metrics{.place = server, .phase = "Running"};
    metrics.add(parse_samples(fetch_metrics(server)));
    metrics.time = Clock::now();
    return metrics;
  };
}

}  // namespace gradkeel::top
