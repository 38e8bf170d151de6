#include "nccl/arithmetic.h"

#include <cmath>
#include <cstring>
#include <type_traits>

namespace gpusim {
namespace {

template <typename Visitor>
auto visit(ncclDataType_t type, const Visitor& visitor) {
  switch (type) {
    case ncclInt8:
      return visitor(int8_t{});
    case ncclUint8:
      return visitor(uint8_t{});
    case ncclInt32:
      return visitor(int32_t{});
    case ncclUint32:
      return visitor(uint32_t{});
    case ncclInt64:
      return visitor(int64_t{});
    case ncclUint64:
      return visitor(uint64_t{});
    case ncclFloat16:
      return visitor(__half{});
    case ncclBfloat16:
      return visitor(__nv_bfloat16{});
    case ncclFloat32:
      return visitor(float{});
    case ncclFloat64:
      return visitor(double{});
    default:
      throw NcclError{ncclInvalidArgument, "the type is invalid, or is FP8, which these GPUs lack"};
  }
}

// What sums and products are worked out in. Integers wrap around.
template <typename T>
using Wide =
    std::conditional_t<std::is_integral_v<T>, uint64_t, std::conditional_t<sizeof(T) == 8, double, float>>;

template <typename T>
T load(const std::byte* data, size_t index) {
  T value{};
  std::memcpy(static_cast<void*>(&value), data + index * sizeof(T), sizeof(T));
  return value;
}

template <typename T>
T combine(T a, T b, ncclRedOp_t op) {
  const auto x = static_cast<Wide<T>>(a);  // NOLINT(bugprone-signed-char-misuse): int8 is a number
  const auto y = static_cast<Wide<T>>(b);  // NOLINT(bugprone-signed-char-misuse): int8 is a number
  if (op == ncclProd) return static_cast<T>(x * y);
  if (op != ncclMax && op != ncclMin) return static_cast<T>(x + y);
  if constexpr (std::is_integral_v<T>) {
    return (a < b) == (op == ncclMin) ? a : b;
  } else {
    // A GPU's minimum and maximum pass over a NaN.
    return static_cast<T>(op == ncclMin ? std::fmin(x, y) : std::fmax(x, y));
  }
}

// NCCL averages floats by scaling each operand first, and integers by dividing the sum.
template <typename T>
void reduce_as(std::byte* result, std::span<const Operand> operands, size_t count, ncclRedOp_t op) {
  constexpr bool kIsWholeNumber = std::is_integral_v<T>;
  const bool scales = op == kPreMulSum || (op == ncclAvg && !kIsWholeNumber);
  for (const Operand& operand : operands) {
    T factor = load<T>(operand.factor.data(), 0);
    if constexpr (!kIsWholeNumber) {
      if (op == ncclAvg) factor = static_cast<T>(1 / static_cast<Wide<T>>(operands.size()));
    }
    for (size_t i = 0; i < count; ++i) {
      T value = load<T>(operand.data, i);
      if (scales) value = combine(value, factor, ncclProd);
      if (&operand != &operands.front()) value = combine(load<T>(result, i), value, op);
      if constexpr (kIsWholeNumber) {
        using Divisor = std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>;
        if (op == ncclAvg && &operand == &operands.back()) {
          value = static_cast<T>(value / static_cast<Divisor>(operands.size()));
        }
      }
      std::memcpy(result + i * sizeof(T), &value, sizeof(T));
    }
  }
}

}  // namespace

size_t size_of(ncclDataType_t type) {
  return visit(type, [](auto element) { return sizeof element; });
}

void reduce(std::byte* result, std::span<const Operand> operands, size_t count, ncclDataType_t type,
            ncclRedOp_t op) {
  visit(type, [&]<typename T>(T) { reduce_as<T>(result, operands, count, op); });
}

}  // namespace gpusim
