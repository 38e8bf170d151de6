#include "operator/controller/sidecar_image.h"

#include <nlohmann/json.hpp>

#include "operator/render/sidecar_image.h"

namespace gradkeel::control {
namespace {

// Empty if the pod has just gone.
std::string read_sidecar_image(kube::Client& client, const std::string& name_space, const Pod& pod) try {
  return render::sidecar_image_of(client.get(kube::kPods.path(name_space, pod.name)));
} catch (const kube::ApiError& error) {
  if (error.kind != kube::ApiError::Kind::kNotFound) throw;
  return "";
}

// The workers point into the job's old source, so the new one keeps that alive.
void name_sidecar_image(api::TrainingJob& job, const std::string& image) {
  const auto sources =
      std::make_shared<std::pair<std::shared_ptr<const Json>, Json>>(job.source, *job.source);
  sources->second["spec"]["sidecar"]["image"] = image;
  job.source = {sources, &sources->second};
}

}  // namespace

void keep_sidecar_image(kube::Client& client, const Settings& settings, const Observed& observed,
                        render::ResolvedJob& resolved) {
  api::TrainingJob& job = resolved.job;
  if (!job.restarts_in_place || !at(job.sidecar(), {"image"}).is_null()) return;
  for (const Pod* pod : by_worker(resolved, observed.pods)) {
    if (pod == nullptr || pod->ended || pod->stopped || pod->deletion_deadline) continue;
    const std::string image = read_sidecar_image(client, job.name_space, *pod);
    if (image.empty()) continue;
    if (image != text_at(settings.sidecar_defaults, {"image"})) name_sidecar_image(job, image);
    return;
  }
}

}  // namespace gradkeel::control
