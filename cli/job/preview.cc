#include "cli/job/preview.h"

#include <nlohmann/json.hpp>
#include <ranges>
#include <set>

#include "cli/job/job_checks.h"
#include "common/error/error.h"
#include "common/flags/flags.h"
#include "common/text/text.h"
#include "operator/api/job_defaults.h"
#include "operator/api/warnings.h"
#include "operator/layout/assign.h"
#include "operator/render/access.h"
#include "operator/render/added_resources.h"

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
  resolved.sidecar_may_be_older = preview.chart.sidecar_image != preview.chart.own_sidecar_image;
  resolved.direct_runtime_class = preview.chart.direct_runtime_class;
  resolved.scrape_annotations = preview.chart.scrape_annotations;
  const Json& status = at(*written.object, {"status"});
  resolved.refuses_unknown_fields = at(status, {"dropsUnknownFields"}) != true;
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
  const GpuAllocation allocation = allocation_named(preview.chart.gpu_allocation).value();
  Assignment placeholder = assign(resolved.job, resolved.layout, allocation, placeholder_nodes(resolved.job));
  if (!resolved.gpus || resolved.gpus->allocation != allocation ||
      !std::ranges::all_of(std::views::iota(0, resolved.layout.ranks.workers()), suits)) {
    resolved.gpus = std::move(placeholder);
  }
  return resolved;
}

Json sidecar_defaults(const Preview& preview) {
  Json defaults = Json::parse(preview.chart.sidecar_settings, nullptr, false);
  if (!defaults.is_object()) throw InvalidInput("--sidecar-settings: must be a JSON object");
  defaults["image"] = preview.chart.sidecar_image;
  return defaults;
}

// In a namespace without a LimitRange or a quota.
Json previewed_pod(const Preview& preview, const render::ResolvedJob& resolved, int worker,
                   const Json& defaults) {
  Json pod = render::pod(resolved, worker, defaults);
  render::add_pull_secrets(pod, preview.chart.pull_secrets);
  render::fit_resources(resolved, worker, {}, pod);
  return pod;
}

// The API server checks a job before it has any defaults, but leaves these parts to the operator.
bool defaults_may_mend(const Finding& problem) {
  return problem.text.starts_with("spec.template.spec.") ||
         problem.text.starts_with("spec.sidecar.volumeMounts");
}

}  // namespace

Preview::Preview() : chart(installation_from_values({})) {}

void Preview::add_cluster_flags(Flags& flags) {
  flags.text("-n,--namespace", name_space, "The namespace of a job that names none");
  flags.choice("--gpu-allocation", chart.gpu_allocation, {"dra", "devicePlugin", "direct"},
               "How the cluster hands out GPUs, as in the chart (default: dra)");
  flags.repeated("--values", values_files_,
                 "A values file of the chart, for its jobDefaults and other settings");
  flags.text("--release", release_, "Take those from the release NAMESPACE/NAME, on the cluster");
  flags.text("--context", context_, "With --release: the kubeconfig's context (default: its current one)");
  flags.text("--kubeconfig", kubeconfig_, "With --release. Default: $KUBECONFIG, or ~/.kube/config");
}

void Preview::add_sidecar_flags(Flags& flags) {
  has_sidecar_flags_ = true;
  flags.text("--sidecar-image", chart.sidecar_image, "The image of the containers that gradkeel adds");
  flags.text("--sidecar-settings", chart.sidecar_settings,
             "Their other fields as JSON, as the operator's flag has them");
}

void Preview::use_flags(const Flags& flags) {
  if (!name_space.empty() && !is_dns_label(name_space))
    throw InvalidInput(cat("--namespace: \"", name_space, "\" is not a namespace's name"));
  if (chart.sidecar_image.empty()) throw InvalidInput("--sidecar-image: is empty");
  const bool reads_release = flags.given("--release");
  if (reads_release && !values_files_.empty()) throw InvalidInput("give --values or --release, not both");
  if (!reads_release && !(context_ + kubeconfig_).empty())
    throw InvalidInput("--context and --kubeconfig go with --release");
  const Installation given =
      std::exchange(chart, reads_release ? installation_from_release(release_, kubeconfig_, context_)
                                         : installation_from_values(values_files_));
  if (flags.given("--gpu-allocation")) chart.gpu_allocation = given.gpu_allocation;
  if (has_sidecar_flags_ && flags.given("--sidecar-image")) chart.sidecar_image = given.sidecar_image;
  if (has_sidecar_flags_ && flags.given("--sidecar-settings"))
    chart.sidecar_settings = given.sidecar_settings;
}

void Preview::check(WrittenJob& written) const {
  check_pods(written);
  const Json record = api::record_of_defaults(*written.object, parse_json(chart.job_defaults, "jobDefaults"));
  if (record.is_null() || !std::ranges::all_of(written.problems, defaults_may_mend)) return;
  const bool is_valid_alone = written.problems.empty();
  written.replace_object(api::with_defaults(*written.object, record));
  check_pods(written);
  for (Finding& problem : written.problems) {
    if (is_valid_alone) problem.text = "the chart's jobDefaults make this job invalid: " + problem.text;
  }
}

void Preview::check_pods(WrittenJob& written) const {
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
      previewed_pod(*this, resolved, worker, defaults);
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
    take(previewed_pod(*this, resolved, worker, defaults));
  }
}

}  // namespace gradkeel::cli
