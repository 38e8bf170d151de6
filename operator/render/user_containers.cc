#include "operator/render/user_containers.h"

#include <nlohmann/json.hpp>

#include "common/os/process.h"
#include "common/text/text.h"
#include "common/worker/run_variables.h"
#include "operator/api/references.h"

namespace gradkeel::render {
namespace {

// In place these are as planned now, with every replica. Later attempts in the same pod may have others.
Environment pod_variables(const ResolvedJob& resolved, int worker) {
  const RankMap& ranks = resolved.layout.ranks;
  const PodId first = resolved.pod_id(0);
  Environment variables{{"WORLD_SIZE", cat(ranks.world_size())},
                        {"LOCAL_WORLD_SIZE", cat(ranks.ranks_of(worker))},
                        {"GROUP_RANK", cat(worker)},
                        {"MASTER_ADDR", resolved.names.host(first.serial, cat(first.number))},
                        {"MASTER_PORT", cat(resolved.ports.master())}};
  if (!resolved.job.restarts_in_place) variables["GRADKEEL_ATTEMPT"] = cat(resolved.attempt);
  return variables;
}

// They come first, since a value can refer only to earlier variables. The container's own are kept.
void prepend_variables(Environment variables, Json& container) {
  Json& env = container["env"];
  if (env.is_null()) env = Json::array();
  for (const Json& own : env) variables.erase(text_at(own, {"name"}));
  Json added = Json::array();
  for (const auto& [name, value] : variables) added.push_back({{"name", name}, {"value", value}});
  env.insert(env.begin(), added.begin(), added.end());
}

// The file is empty until the pod has the annotation. It does not come from the launcher, which may be killed
// with its container.
void show_exit_code(Json& spec) {
  const Json file = {{"path", "exit-code"},
                     {"fieldRef", {{"fieldPath", cat("metadata.annotations['", kExitCodeAnnotation, "']")}}}};
  spec["volumes"].push_back(
      {{"name", api::kTrainerVolume}, {"downwardAPI", {{"items", Json::array({file})}}}});
  Json& containers = spec["containers"];
  for (size_t index = 1; index < containers.size(); ++index) {
    containers[index]["volumeMounts"].push_back(
        {{"name", api::kTrainerVolume}, {"mountPath", cat(api::kMountRoot, "/trainer")}});
  }
}

}  // namespace

void inform_user_containers(const ResolvedJob& resolved, int worker, Json& spec) {
  const api::TrainingJob& job = resolved.job;
  const Environment variables = pod_variables(resolved, worker);
  Json& containers = spec["containers"];
  // Values that are written out here need nothing of the launcher, which may be of an older release.
  containers[0] = api::resolve_rank_references(job, job.restarts_in_place ? Environment() : variables);
  containers[0]["env"].push_back({{"name", kRunIdVariable}, {"value", job.uid}});
  containers[0]["env"].push_back({{"name", kMaxRestartsVariable}, {"value", cat(job.backoff_limit)}});
  // A job that an earlier release began may take these names from envFrom, which env would override.
  if (resolved.refuses_unknown_fields) {
    for (size_t index = 1; index < containers.size(); ++index)
      prepend_variables(variables, containers[index]);
    for (Json& container : spec["initContainers"]) prepend_variables(variables, container);
  }
  if (job.finish_timeout_seconds && containers.size() > 1) show_exit_code(spec);
}

}  // namespace gradkeel::render
