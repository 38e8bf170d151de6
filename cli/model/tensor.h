#pragma once

#include <string>

#include "common/yaml/json.h"

namespace gradkeel::model {

struct Type {
  uint64_t bytes = 0;
  bool trainable = false;  // floating-point or complex, so an optimizer keeps state for it
};

struct Tensor {
  std::string name;
  uint64_t count = 0;
  Type type;
};

// From the `shape` and `dtype` of an entry in a list or a .safetensors header. Throws InvalidInput.
Tensor read_tensor(std::string name, const Json& entry);

std::string lower_case(std::string text);

}  // namespace gradkeel::model
