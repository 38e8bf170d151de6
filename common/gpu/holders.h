#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "common/gpu/device.h"

namespace gradkeel::gpu {

enum class Owner : uint8_t { kUnknown, kTrainer, kSidecar };

// They add up to the memory in use.
struct Holders {
  uint64_t trainer = 0;
  uint64_t aggregation = 0;
  uint64_t sidecar = 0;
  uint64_t other = 0;

  bool operator==(const Holders&) const = default;
};

// Splits a GPU's used memory. `buffers` are the shared ones, which the driver charges to the sidecar's
// process. The sidecar knows their size, so they are attributed even where no process can be.
Holders split_by_holder(uint64_t used, uint64_t buffers, const std::vector<Process>& processes,
                        const std::function<Owner(int pid)>& owner_of);

}  // namespace gradkeel::gpu
