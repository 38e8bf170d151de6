#include "operator/render/nccl_settings.h"

#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "common/text/text.h"
#include "common/worker/nccl_variables.h"
#include "operator/api/references.h"

namespace gradkeel::render {
namespace {

std::string name_in_sidecar(const std::string& name) {
  return is_nccl_variable(name) ? name : cat(kTrainerVariablePrefix, name);
}

// A value can refer only to earlier variables and to envFrom, so one pass from the end finds all it needs.
std::vector<Json> variables_for_nccl(const Json& env, bool has_env_from) {
  if (!env.is_array()) return {};
  std::map<std::string, size_t> first_place;
  for (size_t place = 0; place < env.size(); ++place)
    first_place.emplace(text_at(env[place], {"name"}), place);
  std::set<std::string> referred_to;
  std::vector<Json> variables;
  for (size_t place = env.size(); place-- > 0;) {
    const std::string name = text_at(env[place], {"name"});
    if (!is_nccl_variable(name) && !referred_to.contains(name)) continue;
    Json& variable = variables.emplace_back(env[place]);
    variable["name"] = name_in_sidecar(name);
    if (!at(variable, {"value"}).is_string()) continue;
    variable["value"] = api::replace_references(text_at(variable, {"value"}), [&](const std::string& other) {
      if (const auto found = first_place.find(other); found == first_place.end() || found->second >= place)
        return cat("$(", has_env_from ? kTrainerVariablePrefix : "", other, ')');
      referred_to.insert(other);
      return cat("$(", name_in_sidecar(other), ')');
    });
  }
  std::ranges::reverse(variables);
  return variables;
}

}  // namespace

void pass_nccl_settings(const api::TrainingJob& job, bool has_gpus, Json& sidecar) {
  const Json& trainer = job.trainer();
  if (job.aggregates && has_gpus) {
    for (Json source : at(trainer, {"envFrom"})) {
      if (!job.intercepts && !at(source, {"secretRef"}).is_null()) continue;
      source["prefix"] = cat(kTrainerVariablePrefix, text_at(source, {"prefix"}));
      sidecar["envFrom"].push_back(std::move(source));
    }
    for (const Json& claim : at(trainer, {"resources", "claims"}))
      sidecar["resources"]["claims"].push_back(claim);
  }
  for (Json& variable : variables_for_nccl(at(trainer, {"env"}), sidecar.contains("envFrom")))
    sidecar["env"].push_back(std::move(variable));
}

}  // namespace gradkeel::render
