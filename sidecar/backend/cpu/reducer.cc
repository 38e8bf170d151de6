#include "sidecar/backend/cpu/reducer.h"

#include <algorithm>
#include <array>
#include <utility>

namespace gradkeel::cpu {
namespace {

constexpr size_t kTileBytes = 4096;

struct alignas(64) Tile : std::array<std::byte, kTileBytes> {};

// Calls visit(offset, bytes) for each run of stored bytes whose accumulators fill a tile.
void for_each_tile(const Kernels& kernels, size_t bytes, const auto& visit) {
  const size_t stride = kTileBytes / kernels.accumulator_bytes * kernels.stored_bytes;
  for (size_t offset = 0; offset < bytes; offset += stride) visit(offset, std::min(stride, bytes - offset));
}

}  // namespace

Reducer::Reducer(DType type, Reduction reduction, int group_size)
    : kernels_(select_kernels(type, reduction)), group_size_(group_size) {}

void Reducer::start_tile(std::span<const Input> inputs, size_t offset, std::byte* partial,
                         size_t count) const {
  const auto load = [&](const Input& input, std::byte* spare) {
    const std::byte* values = input.data + offset;
    if (kernels_.widen != nullptr) kernels_.widen(spare, std::exchange(values, spare), count);
    if (kernels_.multiply != nullptr)
      kernels_.multiply(spare, std::exchange(values, spare), input.factor, count);
    return values;
  };
  Tile spare;
  const std::byte* so_far = load(inputs.front(), partial);
  for (const Input& input : inputs.subspan(1)) {
    kernels_.combine(partial, std::exchange(so_far, partial), load(input, spare.data()), count);
  }
  if (so_far != partial) std::copy_n(so_far, count * kernels_.accumulator_bytes, partial);
}

void Reducer::reduce(std::span<const Input> inputs, std::span<std::byte* const> outputs, size_t bytes) const {
  Tile partial;
  for_each_tile(kernels_, bytes, [&](size_t offset, size_t length) {
    start_tile(inputs, offset, partial.data(), length / kernels_.stored_bytes);
    finish(partial.data(), outputs.front() + offset, length);
    for (std::byte* output : outputs.subspan(1))
      std::copy_n(outputs.front() + offset, length, output + offset);
  });
}

void Reducer::start(std::span<const Input> inputs, std::byte* partial, size_t bytes) const {
  for_each_tile(kernels_, bytes, [&](size_t offset, size_t length) {
    start_tile(inputs, offset, partial + partial_size(offset), length / kernels_.stored_bytes);
  });
}

void Reducer::combine(std::byte* partial, const std::byte* other, size_t partial_bytes) const {
  kernels_.combine(partial, partial, other, partial_bytes / kernels_.accumulator_bytes);
}

void Reducer::finish(std::byte* partial, std::byte* output, size_t bytes) const {
  const size_t count = bytes / kernels_.stored_bytes;
  if (kernels_.divide != nullptr) kernels_.divide(partial, partial, group_size_, count);
  if (kernels_.narrow != nullptr) {
    kernels_.narrow(output, partial, count);
  } else {
    std::copy_n(partial, bytes, output);
  }
}

}  // namespace gradkeel::cpu
