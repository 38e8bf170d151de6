#include "operator/controller/foreign_pods.h"

#include <nlohmann/json.hpp>

#include "operator/state/gpu_requests.h"

namespace gradkeel::control {
namespace {

ForeignPod summarize_foreign_pod(const Json& object) {
  return {kube::key_of(object), text_at(object, {"spec", "nodeName"}), plugin_gpus_of(object),
          static_cast<int>(integer_at(object, {"spec", "priority"})),
          time_at(object, {"metadata", "deletionTimestamp"})};
}

}  // namespace

ForeignPods::ForeignPods(const std::function<void()>& on_change)
    : cache_(summarize_foreign_pod, [on_change](const ForeignPod&) { on_change(); }) {}

void ForeignPods::put(const Json& object) {
  const std::string phase = text_at(object, {"status", "phase"});
  const bool holds_gpus = phase != "Succeeded" && phase != "Failed" &&
                          !text_at(object, {"spec", "nodeName"}).empty() && plugin_gpus_of(object) > 0;
  holds_gpus ? cache_.put(object) : cache_.erase(object);
}

}  // namespace gradkeel::control
