#pragma once

#include <optional>

#include "common/yaml/json.h"

// Readers for lists of 100,000 tensors, which parse_yaml would take seconds over, or refuse for their size.
namespace gradkeel::model {

// Nothing if the text is not JSON. Throws InvalidInput for a repeated key, or deep nesting.
std::optional<Json> read_json(std::string_view text);

// What parse_yaml would give for a list of tensors as programs write it, one to a line or in block style.
// Nothing for any other text, valid or not.
std::optional<Json> read_plain_yaml(std::string_view text);

}  // namespace gradkeel::model
