#include "operator/state/gpu_requests.h"

#include <nlohmann/json.hpp>

#include "common/text/text.h"
#include "operator/api/training_job.h"

namespace gradkeel::control {

int plugin_gpus_of(const Json& pod) {
  constexpr int64_t kMost = 1 << 16;
  // The API server requires the limit of an extended resource, and that any request equals it.
  const auto gpus_of = [&](const Json& container) {
    const auto count = parse_integer(text_at(container, {"resources", "limits", api::kGpuResource}));
    return std::clamp<int64_t>(count.value_or(0), 0, kMost);
  };
  int64_t lasting = 0;
  int64_t peak = 0;
  for (const Json& container : at(pod, {"spec", "initContainers"})) {
    peak = std::max(peak, lasting + gpus_of(container));
    if (at(container, {"restartPolicy"}) == "Always") lasting += gpus_of(container);
  }
  for (const Json& container : at(pod, {"spec", "containers"})) lasting += gpus_of(container);
  return static_cast<int>(std::min(std::max(peak, lasting), kMost));
}

}  // namespace gradkeel::control
