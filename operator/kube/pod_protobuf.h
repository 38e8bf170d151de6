// Writes a pod in Kubernetes' protobuf format, which costs the API server less to read than JSON does. It
// knows the fields that gradkeel renders, and those that jobs' templates commonly have. A pure function, for
// any thread.
#pragma once

#include <optional>
#include <string>

#include "common/yaml/json.h"

namespace gradkeel::kube {

inline constexpr const char* kProtobufType = "application/vnd.kubernetes.protobuf";

// Empty if the pod has any other field, or a value of another type than its field's. Nothing is ever dropped.
std::optional<std::string> pod_as_protobuf(const Json& pod);

}  // namespace gradkeel::kube
