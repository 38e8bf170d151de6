#include "cli/job/preview.h"

#include <nlohmann/json.hpp>
#include <ranges>
#include <set>

#include "chart_values.h"
#include "cli/job/job_checks.h"
#include "common/error/error.h"
#include "common/flags/flags.h"
#include "common/text/text.h"
#include "operator/api/warnings.h"
#include "operator/layout/assign.h"

namespace gradkeel::cli {
namespace {

constexpr const char* kUidPlaceholder = "00000000-0000-0000-0000-000000000000";
constexpr const char* kSecretPlaceholder = "PLACEHOLDER";
constexpr int kGpusPerNode = 64;  // more than any machine has

// Fills in the name, namespace and UID where the job has none. One that was read back from a cluster has
// them.
api::TrainingJob with_identity(const WrittenJob& written, const std::string& name_space) {
  api::TrainingJob job = api::parse_job(written.object);
  if (job.name.empty()) job.name = text_at(*job.source, {"metadata", "generateName"}) + "xxxxx";
  if (job.name_space.empty()) job.name_space = name_space.empty() ? "default" : name_space;
  if (job.uid.empty()) job.uid = kUidPlaceholder;
  return job;
}

// Nodes that have all that the job asks of them.
gradkeel::Inventory placeholder_nodes(const api::TrainingJob& job) {
  gradkeel::Inventory inventory;
  const auto node_named = [&](const std::string& name) -> NodeGpus& {
    NodeGpus& node = inventory[name];
    node.name = name;
    for (int index = static_cast<int>(node.listed.size()); index < kGpusPerNode; ++index)
      node.listed.push_back({{index, cat("GPU-", index, "-of-", name)}, name, "gpu"});
    return node;
  };
  for (const api::Worker& worker : job.workers) {
    if (worker.node.empty() && worker.gpus.empty()) continue;
    NodeGpus& node = node_named(worker.node.empty() ? cat("node-of-worker-", worker.entry) : worker.node);
    for (const std::string& gpu : worker.gpus) {
      if (api::is_uuid(gpu)) node.listed.push_back({{std::nullopt, gpu}, node.name, "gpu"});
    }
  }
  return inventory;
}

render::ResolvedJob resolved_job_for(const Preview& preview, const WrittenJob& written) {
  render::ResolvedJob resolved(with_identity(written, preview.name_space));
  resolved.sidecar_may_be_older = preview.sidecar_image != preview.default_sidecar_image;
  const Json& status = at(*written.object, {"status"});
  resolved.attempt = static_cast<int>(integer_at(status, {"attempt"}));
  if (resolved.job.restarts_in_place) resolved.avoided = read_bad_nodes(at(status, {"badNodes"})).avoided;
  if (resolved.ports.needed() > 0)
    resolved.ports.use(
        render::PortRange::parse(text_at(status, {"hostPorts"})).value_or(render::kDefaultHostPorts));
  if (!resolved.job.uses_gpus()) return resolved;
  resolved.gpus = read_assignment(at(status, {"gpuAssignment"}));
  // The spec may have been edited since the status was written.
  const auto suits = [&](int worker) {
    const auto named = resolved.gpus->named.find(worker);
    return resolved.layout.workers[worker].gpus.size() ==
           (named == resolved.gpus->named.end() ? 0 : named->second.gpus.size());
  };
  const GpuAllocation allocation = allocation_named(preview.gpu_allocation).value();
  Assignment placeholder = assign(resolved.job, resolved.layout, allocation, placeholder_nodes(resolved.job));
  if (!resolved.gpus || resolved.gpus->allocation != allocation ||
      !std::ranges::all_of(std::views::iota(0, resolved.layout.ranks.workers()), suits)) {
    resolved.gpus = std::move(placeholder);
  }
  return resolved;
}

Json sidecar_defaults(const Preview& preview) {
  Json defaults = Json::parse(preview.sidecar_settings, nullptr, false);
  if (!defaults.is_object()) throw InvalidInput("--sidecar-settings: must be a JSON object");
  defaults["image"] = preview.sidecar_image;
  return defaults;
}

}  // namespace

Preview::Preview() {
  const Json sidecar = at(parse_yaml(kChartValues, "the chart's values").at(0), {"sidecar"});
  Json settings;
  for (const char* field : {"imagePullPolicy", "resources", "securityContext"})
    settings[field] = sidecar.at(field);
  sidecar_image = default_sidecar_image = sidecar.at("image");
  sidecar_settings = to_text(settings);
}

void Preview::add_cluster_flags(Flags& flags) {
  flags.text("-n,--namespace", name_space, "The namespace of a job that names none");
  flags.choice("--gpu-allocation", gpu_allocation, {"dra", "devicePlugin", "direct"},
               "How the cluster hands out GPUs, as in the chart (default: dra)");
}

void Preview::add_sidecar_flags(Flags& flags) {
  flags.text("--sidecar-image", sidecar_image, "The image of the containers that gradkeel adds");
  flags.text("--sidecar-settings", sidecar_settings,
             "Their other fields as JSON, as the operator's flag has them");
}

void Preview::check_flags() const {
  if (!name_space.empty() && !is_dns_label(name_space))
    throw InvalidInput(cat("--namespace: \"", name_space, "\" is not a namespace's name"));
  if (sidecar_image.empty()) throw InvalidInput("--sidecar-image: is empty");
}

void Preview::check(WrittenJob& written) const {
  const Json defaults = sidecar_defaults(*this);
  const bool parses = written.problems.empty();
  written.refuse(cluster_problems(*written.object));
  if (const std::string own = text_at(*written.object, {"metadata", "namespace"});
      !own.empty() && !name_space.empty() && own != name_space) {
    written.refuse({cat("metadata.namespace: is ", own, ", but --namespace is ", name_space, "; drop one")});
  }
  if (!parses) return;
  try {
    const render::ResolvedJob resolved = resolved_job_for(*this, written);
    written.warn(api::container_warnings(
        resolved.job, resolved.gpus && resolved.gpus->allocation == GpuAllocation::kDevicePlugin));
    written.warn(api::sidecar_image_warnings(resolved.job, resolved.sidecar_may_be_older));
    for (int worker = 0; const api::Worker& entry : resolved.job.workers) {
      render::pod(resolved, worker, defaults);
      worker += entry.replicas;
    }
  } catch (const InvalidInput& error) {
    written.refuse(split(error.what(), '\n'));
  } catch (const Json::exception& error) {
    if (written.problems.empty())
      written.refuse({cat("spec.template: a field is not of the type that a pod has there: ", error.what())});
  }
}

void Preview::render(const WrittenJob& written, const std::function<void(const Json&)>& take) const {
  const render::ResolvedJob resolved = resolved_job_for(*this, written);
  const Json defaults = sidecar_defaults(*this);
  take(render::secret(resolved, kSecretPlaceholder));
  take(render::service(resolved));
  std::set<std::string> claims;  // workers may share a template
  for (int worker = 0; worker < resolved.layout.ranks.workers(); ++worker) {
    if (resolved.allocation_of(worker) == GpuAllocation::kDra) {
      const Json claim = render::claim(resolved, worker);
      if (claims.insert(text_at(claim, {"metadata", "name"})).second) take(claim);
    }
    take(render::pod(resolved, worker, defaults));
  }
}

}  // namespace gradkeel::cli
