#include "cli/model/tensor.h"

#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "cli/model/tensor_names.h"
#include "common/error/error.h"
#include "common/placement/planner.h"
#include "common/text/text.h"
#include "common/text/unicode.h"

namespace gradkeel::model {
namespace {

// PyTorch's names, then those of safetensors and the usual short ones.
std::map<std::string, ElementType> known_types() {
  using enum NumberKind;
  std::map<std::string, ElementType> types;
  const auto add = [&](ElementType type, std::string_view names) {
    for (const std::string& name : split(names, ' ')) types.emplace(name, type);
  };
  add({1, kFloat}, "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu");
  add({1, kFloat}, "f8_e4m3 f8_e4m3fnuz f8_e5m2 f8_e5m2fnuz f8_e8m0");
  add({2, kFloat}, "float16 half bfloat16 f16 bf16 fp16");
  add({4, kFloat}, "float32 float f32 fp32");
  add({8, kFloat}, "float64 double f64 fp64");
  add({4, kComplex}, "complex32 chalf");
  add({8, kComplex}, "complex64 cfloat c64");
  add({16, kComplex}, "complex128 cdouble");
  add({1, kInteger}, "bool int8 uint8 i8 u8");
  add({2, kInteger}, "int16 short uint16 i16 u16");
  add({4, kInteger}, "int32 int uint32 i32 u32");
  add({8, kInteger}, "int64 long uint64 i64 u64");
  return types;
}

ElementType type_of(const std::string& name, const Json& dtype) {
  if (const std::optional<ElementType> type = type_named(text_at(dtype, {}))) return *type;
  throw InvalidInput(cat(name, dtype.is_null() ? " has no dtype" : " has the unknown dtype " + excerpt(dtype),
                         "; give PyTorch's name for it, such as float32, bfloat16 or int64"));
}

// Sizes beyond 64 bits are clamped, for count_of to refuse.
std::optional<int64_t> size_of(const Json& size) {
  constexpr double kHuge = 0x1p62;
  if (!size.is_number()) return std::nullopt;
  const auto real = size.get<double>();
  if (std::abs(real) >= kHuge) return static_cast<int64_t>(std::copysign(kHuge, real));
  return real == std::trunc(real) ? std::optional(size.get<int64_t>()) : std::nullopt;
}

uint64_t count_in(const std::string& name, const Json& shape) {
  std::vector<int64_t> sizes;
  for (const Json& entry : shape) {
    if (const auto size = size_of(entry)) sizes.push_back(*size);
  }
  if (shape.is_array() && sizes.size() == shape.size()) return placement::count_of(name, sizes);
  throw InvalidInput(cat("the shape of ", name, " must be a list of whole numbers, such as [64, 3], ",
                         shape.is_null() ? "and is missing" : "not " + excerpt(shape)));
}

Role role_of(const std::string& name, size_t dimensions, ElementType type, const Json& requires_grad) {
  const bool is_integer = type.kind == NumberKind::kInteger;
  if (requires_grad.is_null()) {
    if (is_stale(name, dimensions)) return Role::kStale;
    return is_integer || is_known_buffer(name) ? Role::kBuffer : Role::kTrained;
  }
  if (!requires_grad.is_boolean())
    throw InvalidInput(
        cat("requires_grad of ", name, " must be true or false, not ", excerpt(requires_grad)));
  if (!requires_grad.get<bool>()) return Role::kFrozen;
  if (is_integer)
    throw InvalidInput(cat(name, " has requires_grad, but only floating-point and complex tensors can"));
  return Role::kTrained;
}

}  // namespace

std::optional<ElementType> type_named(const std::string& name) {
  static const std::map<std::string, ElementType> kTypes = known_types();
  constexpr std::string_view kModule = "torch.";
  const std::string word = lower_case(name);
  const auto found = kTypes.find(word.substr(word.starts_with(kModule) ? kModule.size() : 0));
  return found == kTypes.end() ? std::nullopt : std::optional(found->second);
}

Tensor read_tensor(std::string name, const Json& entry) {
  const Json& shape = at(entry, {"shape"});
  const uint64_t count = count_in(name, shape);
  const ElementType type = type_of(name, at(entry, {"dtype"}));
  if (count > placement::kMaxBytes / type.bytes)
    throw InvalidInput(cat("the shape of ", name, " overflows: the tensor must be at most 1Ei"));
  const uint64_t rows = shape.empty() || count == 0 ? 1 : shape[0].get<uint64_t>();
  const Role role = role_of(name, shape.size(), type, at(entry, {"requires_grad"}));
  return {.name = std::move(name), .count = count, .rows = rows, .type = type, .role = role};
}

std::string excerpt(const Json& value) { return std::string(valid_utf8_prefix(to_text(value), 60)); }

std::string lower_case(std::string text) {
  for (char& letter : text) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return text;
}

}  // namespace gradkeel::model
