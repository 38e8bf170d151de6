#include "operator/render/sidecar_image.h"

#include <nlohmann/json.hpp>

#include "operator/api/training_job.h"

namespace gradkeel::render {
namespace {

constexpr const char* kImageAnnotation = "gradkeel.io/sidecar-image";

// Not every pod has a container for its sidecar, but each has this one.
std::string install_image(const Json& pod) {
  for (const Json& container : at(pod, {"spec", "initContainers"})) {
    if (text_at(container, {"name"}) == api::kInstallContainer) return text_at(container, {"image"});
  }
  return "";
}

}  // namespace

void note_sidecar_image(Json& pod) { pod["metadata"]["annotations"][kImageAnnotation] = install_image(pod); }

std::string sidecar_image_of(const Json& pod) {
  const std::string noted = text_at(pod, {"metadata", "annotations", kImageAnnotation});
  return noted.empty() ? install_image(pod) : noted;
}

}  // namespace gradkeel::render
