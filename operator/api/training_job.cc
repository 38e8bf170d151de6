#include "operator/api/training_job.h"

#include <nlohmann/json.hpp>

#include "common/error.h"
#include "common/text.h"
#include "operator/api/validation.h"

namespace gradkeel::api {

const Json& TrainingJob::pod_template() const { return at(*source, {"spec", "template"}); }

const Json& TrainingJob::trainer() const { return at(pod_template(), {"spec", "containers"}).front(); }

const Json& TrainingJob::sidecar() const { return at(*source, {"spec", "sidecar"}); }

int TrainingJob::grace_seconds() const {
  const int64_t seconds = integer_at(pod_template(), {"spec", "terminationGracePeriodSeconds"}, 30);
  return static_cast<int>(std::clamp<int64_t>(seconds, 0, INT32_MAX));
}

TrainingJob parse_job(std::shared_ptr<const Json> source) {
  if (const auto problems = validate(*source); !problems.empty()) throw InvalidInput(join(problems, "\n"));
  const Json& spec = at(*source, {"spec"});
  TrainingJob job{.name = text_at(*source, {"metadata", "name"}),
                  .name_space = text_at(*source, {"metadata", "namespace"}),
                  .uid = text_at(*source, {"metadata", "uid"}),
                  .per_pod = text_at(spec, {"launch"}) == "perPod",
                  .master_port = static_cast<int>(integer_at(spec, {"masterPort"}, 29500)),
                  .source = std::move(source)};
  for (const Json& worker : at(spec, {"workers"})) {
    job.workers.push_back({.cpu_ranks = static_cast<int>(integer_at(worker, {"cpuRanks"})),
                           .replicas = static_cast<int>(integer_at(worker, {"replicas"}, 1)),
                           .node = text_at(worker, {"node"}),
                           .resources = &at(worker, {"resources"})});
  }
  return job;
}

std::vector<std::string> command_of(const Json& container) {
  std::vector<std::string> words;
  for (const char* field : {"command", "args"}) {
    for (const Json& word : at(container, {field})) words.push_back(text_at(word, {}));
  }
  return words;
}

}  // namespace gradkeel::api
