#pragma once

#include <cstddef>

#include "sidecar/protocol/call.h"

namespace gradkeel::cpu {

// The vector loops of one reduction. They count scalars, of which a complex value has two. A partial
// result is kept in an accumulator, which is wider than the stored type where that would lose accuracy.
struct Kernels {
  size_t stored_bytes = 0;
  size_t accumulator_bytes = 0;

  // Null where the accumulator is the stored type.
  void (*widen)(std::byte* out, const std::byte* in, size_t count) = nullptr;
  void (*narrow)(std::byte* out, const std::byte* in, size_t count) = nullptr;

  // On accumulators; `out` may be an input. The last two are set for premul_sum and average only.
  void (*combine)(std::byte* out, const std::byte* a, const std::byte* b, size_t count) = nullptr;
  void (*multiply)(std::byte* out, const std::byte* in, double factor, size_t count) = nullptr;
  void (*divide)(std::byte* out, const std::byte* in, int divisor, size_t count) = nullptr;
};

// For the best instruction set of this processor. The reduction must have a meaning for the type.
Kernels select_kernels(DType type, Reduction reduction);

const char* instruction_set();

}  // namespace gradkeel::cpu
