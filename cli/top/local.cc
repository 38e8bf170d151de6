#include "cli/top/notice.h"
#include "cli/top/source.h"
#include "common/error.h"
#include "common/http/http.h"
#include "common/net.h"
#include "common/text.h"

namespace gradkeel::top {
namespace {

std::string fetch_metrics(const std::string& server) {
  http::Response response =
      http::Client(server, {}).send({.target = "/metrics", .read_timeout = kScrapeTimeout});
  if (response.status != 200) throw Error(cat(server, " answered with status ", response.status));
  return std::move(response.body);
}

Reading read_run(const Notice& run) {
  Reading reading{.name = one_line(run.job), .place = cat("process ", run.pid), .phase = "Running"};
  std::vector<Target> targets;
  for (const auto& [worker, port] : run.metrics_ports) {
    targets.push_back(
        {cat("worker ", worker), [port] { return fetch_metrics(cat("http://", kLoopback, ':', port)); }});
  }
  scrape(targets, reading);
  if (std::ranges::count(find_notices(), run) == 0)
    return {
        .name = reading.name, .place = reading.place, .phase = "Ended", .ended = true, .time = reading.time};
  return reading;
}

}  // namespace

std::vector<Source> local_sources(const std::string& wanted) {
  std::vector<Source> sources;
  for (const Notice& run : find_notices()) {
    if (wanted.empty() || wanted == run.job || wanted == cat(run.pid))
      sources.emplace_back([run] { return read_run(run); });
  }
  return sources;
}

Source url_source(const std::string& url) {
  constexpr std::string_view kPath = "/metrics";
  return [server = url.substr(0, url.size() - (url.ends_with(kPath) ? kPath.size() : 0))] {
    Reading reading{.place = server, .phase = "Running"};
    reading.add(parse_samples(fetch_metrics(server)));
    reading.time = Clock::now();
    return reading;
  };
}

}  // namespace gradkeel::top
