#include "sidecar/backend/cpu/compression.h"

#include <algorithm>
#include <array>

#include "common/arithmetic/kernels.h"

namespace gradkeel::cpu {
namespace {

// bfloat16 tensors are summed in float32 too, so their kernels have all that is needed.
const Kernels& bfloat16_kernels() {
  static const Kernels kernels = instruction_sets().front().select(DType::kBFloat16, Reduction::kSum);
  return kernels;
}

}  // namespace

bool is_compressed(const GroupCall& call) {
  const Signature& signature = call.signature();
  const Reduction how = signature.reduction;
  return call.compression == Compression::kBfloat16 && call.group->pods.size() > 1 && reduces(signature.op) &&
         signature.type == DType::kFloat32 &&
         (how == Reduction::kSum || how == Reduction::kPremulSum || how == Reduction::kAverage);
}

void compress(std::byte* compressed, const std::byte* values, size_t bytes) {
  bfloat16_kernels().narrow(compressed, values, bytes / sizeof(float));
}

void expand(std::byte* values, const std::byte* compressed, size_t bytes) {
  bfloat16_kernels().widen(values, compressed, bytes / sizeof(float));
}

void add_compressed(std::byte* values, const std::byte* compressed, size_t bytes) {
  alignas(64) std::array<std::byte, 4096> tile{};
  for (size_t done = 0; done < bytes; done += tile.size()) {
    const size_t length = std::min(tile.size(), bytes - done);
    expand(tile.data(), compressed + compressed_size(done), length);
    bfloat16_kernels().combine(values + done, values + done, tile.data(), length / sizeof(float));
  }
}

}  // namespace gradkeel::cpu
