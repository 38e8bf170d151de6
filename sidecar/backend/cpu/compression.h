// `aggregation.compression: bfloat16`: which calls it applies to, and float32 values at half their size.
//
// These are pure functions, for any thread. A value is rounded to the nearest bfloat16, ties to even, and
// NaNs and infinities stay what they are. docs/collectives.md has the bound on the error.
#pragma once

#include <cstddef>

#include "sidecar/backend/collective.h"

namespace gradkeel::cpu {

// Every pod of the group gets the same answer.
bool is_compressed(const GroupCall& call);

// In all of these, `bytes` is the size of the values as float32.
constexpr size_t compressed_size(size_t bytes) { return bytes / 2; }
void compress(std::byte* compressed, const std::byte* values, size_t bytes);
void expand(std::byte* values, const std::byte* compressed, size_t bytes);

// The addition is in float32.
void add_compressed(std::byte* values, const std::byte* compressed, size_t bytes);

}  // namespace gradkeel::cpu
