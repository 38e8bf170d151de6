#include "operator/api/training_job.h"

#include <nlohmann/json.hpp>

#include "common/error/error.h"
#include "common/text/text.h"
#include "operator/api/placement.h"
#include "operator/api/validation.h"

namespace gradkeel::api {
namespace {

void read_lifecycle(const Json& spec, TrainingJob& job) {
  const auto seconds = [&](std::string_view name) {
    return at(spec, {name}).is_null() ? std::nullopt : std::optional(integer_at(spec, {name}));
  };
  job.backoff_limit = static_cast<int>(integer_at(spec, {"backoffLimit"}, kDefaultBackoffLimit));
  for (const Json& code : at(spec, {"fatalExitCodes"})) job.fatal_exit_codes.push_back(code.get<int>());
  job.suspend = at(spec, {"suspend"}) == true;
  job.start_timeout_seconds = seconds("startTimeoutSeconds").value_or(kDefaultStartTimeoutSeconds);
  job.hang_timeout_seconds = seconds("hangTimeoutSeconds");
  job.stall_timeout_seconds = seconds("stallTimeoutSeconds");
  job.restarts_in_place = text_at(spec, {"restartStrategy"}) == "InPlace";
  job.warm_standby = at(spec, {"warmStandby"}) != false;
  job.finish_timeout_seconds = seconds("finishTimeoutSeconds");
  job.active_deadline_seconds = seconds("activeDeadlineSeconds");
  job.ttl_seconds_after_finished = seconds("ttlSecondsAfterFinished");
}

LinkSettings read_links(const Json& spec) {
  LinkSettings links;
  if (text_at(spec, {"aggregation", "compression"}) == "bfloat16") links.compression = Compression::kBfloat16;
  if (text_at(spec, {"encryption"}) == "tls") links.encryption = Encryption::kTls;
  return links;
}

}  // namespace

const Json& TrainingJob::pod_template() const { return at(*source, {"spec", "template"}); }

const Json& TrainingJob::trainer() const { return at(pod_template(), {"spec", "containers"}).front(); }

const Json& TrainingJob::sidecar() const { return at(*source, {"spec", "sidecar"}); }

int TrainingJob::grace_seconds() const {
  const int64_t seconds = integer_at(pod_template(), {"spec", "terminationGracePeriodSeconds"}, 30);
  return static_cast<int>(std::clamp<int64_t>(seconds, 0, INT32_MAX));
}

bool TrainingJob::uses_gpus() const { return std::ranges::any_of(workers, &Worker::uses_gpus); }

bool TrainingJob::host_network() const { return at(pod_template(), {"spec", "hostNetwork"}) == true; }

TrainingJob parse_job(std::shared_ptr<const Json> source) {
  if (const auto problems = validate(*source); !problems.empty()) throw InvalidInput(join(problems, "\n"));
  const Json& spec = at(*source, {"spec"});
  TrainingJob job{.name = text_at(*source, {"metadata", "name"}),
                  .name_space = text_at(*source, {"metadata", "namespace"}),
                  .uid = text_at(*source, {"metadata", "uid"}),
                  .per_pod = text_at(spec, {"launch"}) == "perPod",
                  .own_gpu_only = text_at(spec, {"gpuVisibility"}) == "own",
                  .aggregates = text_at(spec, {"aggregation", "mode"}) != "none",
                  .intercepts = at(spec, {"aggregation", "intercept"}) == true,
                  .watches = at(spec, {"aggregation", "watch"}) != false,
                  .needs_mps = at(spec, {"aggregation", "mps"}) == true,
                  .links = read_links(spec),
                  .master_port = static_cast<int>(integer_at(spec, {"masterPort"}, kDefaultMasterPort)),
                  .source = std::move(source)};
  read_lifecycle(spec, job);
  int world_size = 0;
  for (const Json& worker : at(spec, {"workers"})) {
    std::vector<std::string> gpus;
    for (const Json& gpu : at(worker, {"gpus"})) gpus.push_back(gpu_name(gpu));
    job.workers.push_back({.gpus = std::move(gpus),
                           .gpu_count = static_cast<int>(integer_at(worker, {"gpuCount"})),
                           .cpu_ranks = static_cast<int>(integer_at(worker, {"cpuRanks"})),
                           .replicas = static_cast<int>(integer_at(worker, {"replicas"}, 1)),
                           .entry = static_cast<int>(job.workers.size()),
                           .node = text_at(worker, {"node"}),
                           .resources = &at(worker, {"resources"})});
    if (worker.contains("minReplicas"))
      job.workers.back().min_replicas = static_cast<int>(integer_at(worker, {"minReplicas"}));
    world_size += job.workers.back().ranks() * job.workers.back().replicas;
  }
  std::vector<std::string> no_problems;
  job.placement = read_placement({at(spec, {"aggregation", "placement"}), "", no_problems}, world_size);
  return job;
}

std::string gpu_name(const Json& entry) {
  constexpr size_t kPrefix = sizeof("GPU-") - 1;
  if (const int64_t index = integer_at(entry, {}, -1); index >= 0) return cat(index);
  std::string uuid = text_at(entry, {});
  if (!is_uuid(uuid) || uuid.size() == kPrefix) return "";
  for (size_t i = kPrefix; i < uuid.size(); ++i) {
    if (uuid[i] >= 'A' && uuid[i] <= 'F') uuid[i] += 'a' - 'A';
  }
  return uuid.find_first_not_of("0123456789abcdef-", kPrefix) == std::string::npos ? uuid : "";
}

std::vector<std::string> command_of(const Json& container) {
  std::vector<std::string> words;
  for (const char* field : {"command", "args"}) {
    for (const Json& word : at(container, {field})) words.push_back(text_at(word, {}));
  }
  return words;
}

}  // namespace gradkeel::api
