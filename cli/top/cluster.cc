// The source of `gradkeel top` for a TrainingJob. It scrapes the pods through the API server's proxy.
#include <nlohmann/json.hpp>

#include "cli/top/source.h"
#include "common/text/text.h"
#include "operator/api/training_job.h"
#include "operator/kube/client.h"
#include "operator/render/names.h"

namespace gradkeel::top {
namespace {

bool has_ended(const Json& object) {
  const std::string phase = text_at(object, {"status", "phase"});
  return phase == "Succeeded" || phase == "Failed";
}

// The port named metrics of the container that also has the peer port. It varies under hostNetwork.
int64_t metrics_port(const Json& pod) {
  for (const char* list : {"initContainers", "containers"}) {
    for (const Json& container : at(pod, {"spec", list})) {
      std::map<std::string, int64_t> ports;
      for (const Json& port : at(container, {"ports"}))
        ports[text_at(port, {"name"})] = integer_at(port, {"containerPort"});
      if (ports.contains("gradkeel-peer") && ports.contains("metrics")) return ports["metrics"];
    }
  }
  return api::kMetricsPort;
}

int64_t number_in_label(const Json& pod, const char* label) {
  return parse_integer(text_at(pod, {"metadata", "labels", label})).value_or(0);
}

// The unfinished pods of the latest attempt, by worker.
std::map<int64_t, const Json*> current_pods(const Json& pods) {
  int64_t attempt = 0;
  for (const Json& pod : pods) attempt = std::max(attempt, number_in_label(pod, render::kAttemptLabel));
  std::map<int64_t, const Json*> current;
  for (const Json& pod : pods) {
    if (number_in_label(pod, render::kAttemptLabel) == attempt && !has_ended(pod))
      current[number_in_label(pod, render::kNodeRankLabel)] = &pod;
  }
  return current;
}

JobMetrics read_job(kube::Client& client, const std::string& name_space, const std::string& name) {
  JobMetrics metrics{.name = name, .place = "namespace " + name_space, .time = Clock::now()};
  Json job;
  try {
    job = client.get(kube::kTrainingJobs.path(name_space, name));
  } catch (const kube::ApiError& error) {
    if (error.code != kube::kNotFound) throw;
  }
  const std::string phase = one_line(text_at(job, {"status", "phase"}));
  metrics.phase = job.is_null() ? "Deleted" : phase.empty() ? "Pending" : phase;
  metrics.message = one_line(text_at(job, {"status", "message"}));
  metrics.ended = job.is_null() || has_ended(job);
  if (metrics.ended) return metrics;

  const std::string selector = cat(render::kUidLabel, '=', text_at(job, {"metadata", "uid"}));
  const Json pods = client.get(cat(kube::kPods.path(name_space),
                                   "?resourceVersion=0&labelSelector=", http::encode_query_value(selector)));
  std::vector<ScrapeTarget> targets;
  for (const auto& [worker, pod] : current_pods(at(pods, {"items"}))) {
    const std::string pod_name = text_at(*pod, {"metadata", "name"});
    if (text_at(*pod, {"status", "phase"}) != "Running") {
      // An elastic job runs without such a pod, so no figure is missing.
      if (text_at(job, {"spec", "restartStrategy"}) == "InPlace") {
        metrics.pending.push_back(one_line(pod_name));
      } else {
        metrics.unreachable.push_back(one_line(pod_name) + ": has not started");
      }
      continue;
    }
    const std::string path =
        kube::kPods.path(name_space, cat(pod_name, ':', metrics_port(*pod), "/proxy/metrics"));
    targets.push_back({pod_name, [&client, path] {
                         std::string text;
                         client.stream(path, kScrapeTimeout,
                                       [&](std::string_view line) { text.append(line) += '\n'; }, {});
                         return text;
                       }});
  }
  scrape(targets, metrics);
  return metrics;
}

std::vector<std::string> unfinished_jobs(const cluster::Connection& connection) {
  std::vector<std::string> names;
  for (const Json& job : connection.list_jobs()) {
    if (!has_ended(job)) names.push_back(text_at(job, {"metadata", "name"}));
  }
  if (names.empty()) {
    throw InvalidInput(cat("there is no unfinished TrainingJob in namespace ", connection.name_space(),
                           "; -n names another"));
  }
  return names;
}

}  // namespace

std::vector<Source> cluster_sources(const cluster::Options& choice, const std::string& wanted) {
  const cluster::Connection connection(choice);
  if (!wanted.empty()) connection.get_job(wanted);  // which says so if there is none
  std::vector<Source> sources;
  for (const std::string& name : wanted.empty() ? unfinished_jobs(connection) : std::vector{wanted})
    sources.emplace_back([=] { return read_job(connection.client(), connection.name_space(), name); });
  return sources;
}

}  // namespace gradkeel::top
