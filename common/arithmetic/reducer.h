// Reduces arrays in host memory element by element, with the kernels for one data type and one reduction.
//
// The CPU backend and the client use it. A Reducer does not change after it is made, so several
// threads may share one. Inputs are combined in the order given, so the same inputs always give the same
// bits.
#pragma once

#include <span>

#include "common/arithmetic/kernels.h"

namespace gradkeel::cpu {

// It works on one cache-sized tile at a time. `bytes` is always a size in the stored type, and
// `partial_bytes` a size in the accumulator type.
class Reducer {
 public:
  Reducer(DType type, Reduction reduction, int group_size,
          const InstructionSet& instructions = instruction_sets().front());

  // Whether `data` is aligned for the stored type.
  bool can_address(const std::byte* data) const {
    return reinterpret_cast<uintptr_t>(data) % kernels_.stored_bytes == 0;
  }

  // Reduces the inputs, and writes the result to every output. An output may be one of the inputs.
  void reduce(std::span<const Input> inputs, std::span<std::byte* const> outputs, size_t bytes) const;

  // The same reduction in stages, for when partial results are sent between pods: start() reduces the local
  // inputs, combine() adds another partial result, and finish() converts to the stored type. If
  // partial_size(bytes) == bytes, `partial` may be the same memory as an input or the output.
  size_t partial_size(size_t bytes) const {
    return bytes / kernels_.stored_bytes * kernels_.accumulator_bytes;
  }
  void start(std::span<const Input> inputs, std::byte* partial, size_t bytes) const;
  void combine(std::byte* partial, const std::byte* other, size_t partial_bytes) const;
  void finish(std::byte* partial, std::byte* output, size_t bytes) const;

 private:
  void start_tile(std::span<const Input> inputs, size_t offset, std::byte* partial, size_t count) const;

  Kernels kernels_;
  int group_size_;
};

}  // namespace gradkeel::cpu
