#pragma once

#include <string>

#include "common/yaml/json.h"

namespace gradkeel {

// What a scalar without quotes is to Kubernetes, which reads YAML 1.1: `yes` is true, 010 is eight, and 1_000
// is a thousand.
Json plain_scalar(const std::string& text);

// The same for a scalar with the tag that yaml-cpp gives it. Throws InvalidInput.
Json tagged_scalar(const std::string& tag, const std::string& text);

}  // namespace gradkeel
