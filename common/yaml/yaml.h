#pragma once

#include <string>
#include <string_view>

#include "common/yaml/json.h"

namespace gradkeel {

// The documents of a YAML or JSON text, as a JSON array, with scalars typed as kubectl types them.
// Throws InvalidInput with `source` and the line.
Json parse_yaml(const std::string& text, std::string_view source);

}  // namespace gradkeel
