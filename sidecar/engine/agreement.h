#pragma once

#include <span>
#include <string>

#include "sidecar/backend/collective.h"

namespace gradkeel {

// The round in which the calls of all a group's ranks are compared, before any data moves. Returns the
// bytes of the largest part that any rank passes. Throws in every pod if the calls differ.
uint64_t agree(const Collective::Terms& terms, Exchange& exchange);

struct RankCall {
  int rank = 0;
  Signature signature;
};

// Says which ranks called what.
std::string describe_disagreement(std::span<const RankCall> calls);

}  // namespace gradkeel
