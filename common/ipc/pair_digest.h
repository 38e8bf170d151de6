// How an all-to-all's sizes are compared without sending them all. A pure function, for any thread.
#pragma once

#include <array>

#include "common/text/text.h"

namespace gradkeel {

// Sender and receiver each make this of the bytes that pass between them. So the exclusive or of all ranks'
// digests is 0 if every pair agrees.
inline uint64_t pair_digest(uint64_t from, uint64_t to, uint64_t bytes) {
  return stable_hash(bytes_of(std::array{from, to, bytes}));
}

}  // namespace gradkeel
