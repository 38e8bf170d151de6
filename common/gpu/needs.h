// What a run that waits for GPUs needs, and whether it can have that yet. `gradkeel run --wait` calls these
// before choose(). They are pure functions, so any thread may.
#pragma once

#include "common/gpu/choice.h"

namespace gradkeel::gpu {

// GPUs are given by their UUIDs.
struct Needs {
  std::vector<std::string> named;
  int others = 0;
  std::vector<std::string> usable;  // the named ones, and all that could be among the others
};

// Throws InvalidInput, as choose() does, if the requests could not be met even with every GPU idle.
Needs find_needs(Inventory inventory, const std::vector<Request>& requests);

// A line for each GPU that is in the way, with its line break before it. Empty if the needs can be met now
// from idle GPUs.
std::string why_not_yet(const Inventory& inventory, const Needs& needs);

}  // namespace gradkeel::gpu
