#include "cli/job/installation.h"

#include <nlohmann/json.hpp>

#include "chart_values.h"
#include "cli/job/job_checks.h"
#include "cli/job/job_file.h"
#include "common/text/spelling.h"
#include "common/text/text.h"
#include "operator/api/job_defaults.h"
#include "operator/kube/client.h"
#include "operator/layout/assignment.h"

namespace gradkeel::cli {
namespace {

// As the chart's template "gradkeel.image" has it.
std::string image_in_values(const Json& values, const char* part) {
  std::string image = text_at(values, {part, "image"});
  const std::string tag = text_at(values, {"tag"});
  const size_t start = image.rfind('/') + 1;
  const std::string name = image.substr(start, image.find_first_of(":@", start) - start);
  const bool is_ours = name == cat("gradkeel-", part) && image.find('@') == std::string::npos;
  if (!tag.empty() && (start == 0 || is_ours)) image = cat(image.substr(0, start), name, ':', tag);
  const std::string registry = text_at(values, {"registry"});
  return start != 0 || registry.empty() ? image : cat(registry, registry.ends_with('/') ? "" : "/", image);
}

void merge_values_file(const std::string& path, Json& values) {
  const std::string source = source_of(path);
  std::vector<std::string> known{"global"};
  for (const auto& value : values.items()) known.push_back(value.key());
  for (const Json& document : parse_yaml(read_input(path), source)) {
    const Json& own = document.contains("gradkeel") ? document["gradkeel"] : document;
    if (own.is_null()) continue;
    if (!own.is_object()) throw InvalidInput(cat(source, ": a values file must be a mapping"));
    for (const auto& value : own.items()) {
      if (std::ranges::count(known, value.key()) == 0) {
        throw InvalidInput(cat(source, ": ", value.key(), " is not one of the chart's values; ",
                               suggestion(value.key(), known, "see docs/install.md")));
      }
    }
    if (const Json& defaults = at(own, {"jobDefaults"}); !defaults.is_null())
      api::check_job_defaults(defaults, source + ": jobDefaults");
    values.merge_patch(own);
  }
}

// A kubelet reads $$ in an argument as $.
std::string as_kubelet_passes(std::string argument) {
  for (size_t next = 0; (next = argument.find("$$", next)) != std::string::npos; ++next)
    argument.erase(next, 1);
  return argument;
}

Installation installation_from_container(const Json& container) {
  Installation found{.sidecar_settings = "{}"};
  std::string flag;
  for (const Json& argument : at(container, {"args"})) {
    const std::string word = as_kubelet_passes(text_at(argument, {}));
    if (flag == "--gpu-allocation" && allocation_named(word)) found.gpu_allocation = word;
    if (flag == "--sidecar-image") found.sidecar_image = word;
    if (flag == "--sidecar-settings") found.sidecar_settings = word;
    if (flag == "--job-defaults") found.job_defaults = word;
    if (flag == "--direct-runtime-class") found.direct_runtime_class = word;
    if (flag == "--pull-secret") found.pull_secrets.push_back(word);
    if (word == "--scrape-annotations") found.scrape_annotations = true;
    flag = word;
  }
  for (const Json& variable : at(container, {"env"})) {
    if (text_at(variable, {"name"}) == "GRADKEEL_SIDECAR_SAME_RELEASE")
      found.own_sidecar_image = found.sidecar_image;
  }
  return found;
}

}  // namespace

Installation installation_from_values(const std::vector<std::string>& files) {
  Json values = parse_yaml(kChartValues, "the chart's values").at(0);
  for (const std::string& file : files) merge_values_file(file, values);
  Json settings = Json::object();
  for (const char* field : {"imagePullPolicy", "resources", "securityContext"}) {
    if (const Json& value = at(values, {"sidecar", field}); !value.is_null()) settings[field] = value;
  }
  if (at(values, {"sidecar", "logFormat"}) == "json")
    settings["env"].push_back({{"name", "GRADKEEL_LOG_FORMAT"}, {"value", "json"}});
  Installation found{.sidecar_image = image_in_values(values, "sidecar"),
                     .own_sidecar_image = image_in_values(values, "operator"),
                     .sidecar_settings = to_text(settings),
                     .job_defaults = to_text(values.value("jobDefaults", Json::object())),
                     .direct_runtime_class = text_at(values, {"directRuntimeClass"}),
                     .scrape_annotations = at(values, {"monitoring", "scrapeAnnotations"}) == true};
  constexpr std::string_view kOperatorImage = "gradkeel-operator";
  if (const size_t start = found.own_sidecar_image.find(kOperatorImage); start != std::string::npos)
    found.own_sidecar_image.replace(start, kOperatorImage.size(), "gradkeel-sidecar");
  if (const std::string name = text_at(values, {"gpuAllocation"}); allocation_named(name)) {
    found.gpu_allocation = name;
  } else if (!name.empty() && name != "auto") {
    throw InvalidInput("--values: gpuAllocation must be dra, devicePlugin, direct or auto, not " + name);
  }
  for (const Json& secret : at(values, {"sidecar", "imagePullSecrets"}))
    found.pull_secrets.push_back(text_at(secret, {"name"}));
  return found;
}

Installation installation_from_release(const std::string& release, const std::string& kubeconfig,
                                       const std::string& context) {
  const std::vector<std::string> parts = split(release, '/');
  if (parts.size() != 2 || !is_dns_label(parts[0]))
    throw InvalidInput("--release: must be NAMESPACE/NAME, such as gradkeel-system/gradkeel");
  constexpr kube::Resource kDeployments{"/apis/apps/v1", "deployments"};
  const std::string selector = "app.kubernetes.io/name=gradkeel,app.kubernetes.io/instance=" + parts[1];
  kube::Client client(kube::load_config(kubeconfig, context));
  const Json list =
      client.get(cat(kDeployments.path(parts[0]), "?labelSelector=", http::encode_query_value(selector)));
  for (const Json& deployment : at(list, {"items"})) {
    for (const Json& container : at(deployment, {"spec", "template", "spec", "containers"})) {
      if (text_at(container, {"name"}) == "operator") return installation_from_container(container);
    }
  }
  throw InvalidInput(cat("--release: the namespace ", parts[0], " has no gradkeel in a release named ",
                         parts[1], "; helm list -A shows the releases"));
}

}  // namespace gradkeel::cli
