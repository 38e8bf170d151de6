#pragma once

#include <vector>

#include "sidecar/backend/collective.h"

namespace gradkeel::cpu {

// Turns the inputs that a pod's ranks have staged for one step into their results. Every pod of the
// group must run the same step. `scratch` grows to a few slots at most.
void run_step(const Collective& collective, uint64_t step, std::vector<std::byte>& scratch);

}  // namespace gradkeel::cpu
