#include "operator/render/code.h"

#include <nlohmann/json.hpp>

#include "operator/api/code.h"

namespace gradkeel::render {

void add_code(const api::TrainingJob& job, Json& spec) {
  const Json& secrets = at(*job.source, {"spec", "code", "secrets"});
  if (secrets.empty()) return;
  // The parts become the files 0, 1 and so on.
  Json sources = Json::array();
  for (const Json& secret : secrets) {
    const Json file = {{"key", api::kCodeKey}, {"path", cat(sources.size())}};
    sources.push_back({{"secret", {{"name", secret}, {"items", Json::array({file})}}}});
  }
  spec["volumes"].push_back({{"name", api::kCodeArchiveVolume}, {"projected", {{"sources", sources}}}});
  spec["volumes"].push_back({{"name", api::kCodeVolume}, {"emptyDir", Json::object()}});

  const std::string parts = cat(api::kMountRoot, "/code-archive");
  const Json code_mount = {{"name", api::kCodeVolume}, {"mountPath", api::kCodeFolder}};
  for (Json& container : spec["initContainers"]) {
    if (text_at(container, {"name"}) != api::kInstallContainer) continue;
    for (const char* word : {"--code", parts.c_str(), api::kCodeFolder}) container["command"].push_back(word);
    container["volumeMounts"].push_back({{"name", api::kCodeArchiveVolume}, {"mountPath", parts}});
    container["volumeMounts"].push_back(code_mount);
  }
  Json& trainer = spec["containers"][0];
  trainer["volumeMounts"].push_back(code_mount);
  if (text_at(trainer, {"workingDir"}).empty()) trainer["workingDir"] = api::kCodeFolder;
}

}  // namespace gradkeel::render
