#include "cli/local/local_job.h"

#include <nlohmann/json.hpp>

#include "common/job/cause.h"
#include "common/text/text.h"
#include "common/worker/nccl_variables.h"
#include "common/worker/placeholders.h"
#include "operator/api/field.h"
#include "operator/api/references.h"
#include "operator/layout/layout.h"
#include "operator/render/worker_config.h"

namespace gradkeel::cli {
namespace {

// As the kubelet does it: $(NAME) is a variable that the container defines, and $$ is $.
std::string expand(std::string_view text, const Environment& defined) {
  std::string out;
  while (!text.empty()) {
    const size_t close = text.starts_with("$(") ? text.find(')') : std::string_view::npos;
    if (close == std::string_view::npos) {
      out += text.front();
      text.remove_prefix(text.starts_with("$$") ? 2 : 1);
      continue;
    }
    const auto found = defined.find(std::string(text.substr(2, close - 2)));
    out += found == defined.end() ? text.substr(0, close + 1) : found->second;
    text.remove_prefix(close + 1);
  }
  return out;
}

// Adds the paths of variables that only a cluster can fill in to `ignored`.
Environment variables_of(const Json& container, std::string_view path, std::vector<std::string>& ignored) {
  Environment defined;
  for (int index = 0; const Json& variable : at(container, {"env"})) {
    if (at(variable, {"valueFrom"}).is_null()) {
      defined.insert_or_assign(text_at(variable, {"name"}), expand(text_at(variable, {"value"}), defined));
    } else {
      ignored.push_back(cat(path, ".env[", index, "].valueFrom (", text_at(variable, {"name"}), ')'));
    }
    ++index;
  }
  return defined;
}

void add_gpu_requests(const Layout& layout, LocalJob& local) {
  for (int number = 0; number < layout.ranks.workers(); ++number) {
    const api::Worker& worker = layout.workers[number];
    if (!worker.uses_gpus()) continue;
    const bool named = !worker.gpus.empty();
    local.gpu_requests[number] = {cat("spec.workers[", worker.entry, named ? "].gpus" : "].gpuCount"),
                                  worker.gpus, worker.gpu_count};
    if (named && !worker.node.empty() && std::ranges::count(local.gpu_nodes, worker.node) == 0)
      local.gpu_nodes.push_back(worker.node);
  }
}

// The fields without which the job may well fail. Each gets a warning of its own.
void add_missing_inputs(const api::TrainingJob& job, std::vector<std::string>& paths) {
  const Json& pod = at(job.pod_template(), {"spec"});
  if (!at(job.trainer(), {"envFrom"}).empty()) paths.emplace_back("spec.template.spec.containers[0].envFrom");
  for (const char* field : {"volumes", "initContainers"}) {
    if (!at(pod, {field}).empty()) paths.push_back(cat("spec.template.spec.", field));
  }
  if (at(pod, {"containers"}).size() > 1)
    paths.emplace_back("spec.template.spec.containers, after the first,");
  if (!at(*job.source, {"spec", "code"}).is_null()) paths.emplace_back("spec.code");
  if (job.suspend) paths.emplace_back("spec.suspend");
  if (job.finish_timeout_seconds) paths.emplace_back("spec.finishTimeoutSeconds");
  if (job.ttl_seconds_after_finished) paths.emplace_back("spec.ttlSecondsAfterFinished");
}

// The other fields that only a cluster acts on, such as resources and tolerations. Images and nodes are not
// listed, since running here means doing without them.
std::vector<std::string> other_unused_fields(const api::TrainingJob& job) {
  constexpr size_t kLongestKey = 60;
  std::vector<std::string> paths;
  const auto add_all_but = [&](api::Words handled, const Json& object, std::string_view path) {
    for (const auto& [key, value] : object.items()) {
      if (!api::one_of(key, handled) && !value.empty())
        paths.push_back(cat(path, '.', printable(key.substr(0, kLongestKey))));
    }
  };
  if (std::ranges::any_of(job.workers, [](const api::Worker& worker) { return !worker.resources->empty(); }))
    paths.emplace_back("spec.workers[].resources");
  add_all_but({"containers", "initContainers", "volumes", "terminationGracePeriodSeconds", "restartPolicy",
               "hostNetwork", "nodeName", "imagePullSecrets"},
              at(job.pod_template(), {"spec"}), "spec.template.spec");
  add_all_but(
      {"name", "image", "imagePullPolicy", "command", "args", "env", "envFrom", "workingDir", "volumeMounts"},
      job.trainer(), "spec.template.spec.containers[0]");
  add_all_but({"image", "env", "volumeMounts"}, job.sidecar(), "spec.sidecar");
  return paths;
}

}  // namespace

LocalJob make_local_job(const api::TrainingJob& job, const Environment& inherited) {
  const Layout layout(job);
  const Json trainer = api::resolve_rank_references(job, {});
  std::vector<std::string> ignored;
  LocalJob local{.config = render::worker_config(job, layout.ranks),
                 .master_port = job.master_port,
                 .backoff_limit = job.backoff_limit,
                 .fatal_exit_codes = job.fatal_exit_codes,
                 .active_deadline = std::chrono::seconds(job.active_deadline_seconds.value_or(-1)),
                 .command = {api::command_of(trainer),
                             variables_of(trainer, "spec.template.spec.containers[0]", ignored),
                             text_at(job.trainer(), {"workingDir"})},
                 .sidecar_environment = variables_of(job.sidecar(), "spec.sidecar", ignored)};
  if (job.name.empty()) local.config.job_name = text_at(*job.source, {"metadata", "generateName"});
  add_gpu_requests(layout, local);
  for (std::string& word : local.command.argv) word = expand(word, local.command.environment);
  const Command as_written = fill_placeholders(local.command, {});
  for (const auto& [name, value] : as_written.environment) {
    if (is_nccl_variable(name) || name == "CUDA_MPS_PIPE_DIRECTORY")
      local.sidecar_environment.emplace(name, value);
  }
  local.command.environment.insert(inherited.begin(), inherited.end());
  local.sidecar_environment.insert(inherited.begin(), inherited.end());

  add_missing_inputs(job, ignored);
  for (const std::string& path : ignored)
    local.warnings.push_back(path + " needs a cluster, and is left out");
  if (const std::vector<std::string> paths = other_unused_fields(job); !paths.empty()) {
    local.warnings.push_back(join(paths, ", ") + (paths.size() == 1 ? " needs a cluster, and is left out"
                                                                    : " need a cluster, and are left out"));
  }
  return local;
}

}  // namespace gradkeel::cli
