// The chart's settings that shape a job's pods, for `gradkeel render` and `validate` on the main thread. They
// come from a values file, or from the Deployment of an installed release.
#pragma once

#include <string>
#include <vector>

namespace gradkeel::cli {

struct Installation {
  std::string gpu_allocation = "dra";  // also for auto, which only the operator can settle
  std::string sidecar_image;
  std::string own_sidecar_image;  // the one image that is known to be of the operator's release
  std::string sidecar_settings;   // JSON objects, as the operator takes them
  std::string job_defaults = "{}";
  std::string direct_runtime_class;
  std::vector<std::string> pull_secrets;
  bool scrape_annotations = false;
};

// The chart's own values, with those of each file over them, as Helm merges them. A parent chart's file has
// them under the key `gradkeel`. Throws InvalidInput.
Installation installation_from_values(const std::vector<std::string>& files);

// `release` is NAMESPACE/NAME. Throws Error.
Installation installation_from_release(const std::string& release, const std::string& kubeconfig,
                                       const std::string& context);

}  // namespace gradkeel::cli
