// One tensor of a model: its name, its number of elements, their type, and whether it is trained. The readers
// of model files make these, and `gradkeel plan` counts their bytes, which are at most 1 EiB. Any thread may
// call these pure functions.
#pragma once

#include <optional>
#include <string>

#include "common/yaml/json.h"

namespace gradkeel::model {

enum class NumberKind : uint8_t { kInteger, kFloat, kComplex };

struct ElementType {
  uint8_t bytes = 0;
  NumberKind kind = NumberKind::kInteger;

  bool operator==(const ElementType&) const = default;
};

enum class Role : uint8_t {
  kTrained,  // a parameter with a gradient and optimizer state
  kFrozen,   // a parameter with neither
  kBuffer,   // no parameter: it has neither, and FSDP does not shard it
  kStale,    // older releases of Transformers saved it, and present ones do not load it
};

struct Tensor {
  std::string name;
  uint64_t count = 0;
  uint64_t rows = 1;    // its first dimension
  uint64_t digest = 0;  // of a sample of its values, if it may be tied to another tensor; otherwise 0
  ElementType type;
  Role role = Role::kTrained;

  uint64_t bytes() const { return count * type.bytes; }
};

// Nothing for a name that neither PyTorch nor safetensors has for a type.
std::optional<ElementType> type_named(const std::string& name);

// From the `shape` and `dtype` of an entry in a list or a .safetensors header. The role is its
// `requires_grad`, or else what its name and type suggest. Throws InvalidInput.
Tensor read_tensor(std::string name, const Json& entry);

// The start of a value as JSON, for a message.
std::string excerpt(const Json& value);

// Changes only ASCII letters.
std::string lower_case(std::string text);

}  // namespace gradkeel::model
