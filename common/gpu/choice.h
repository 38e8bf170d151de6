#pragma once

#include <string>
#include <vector>

#include "common/gpu/inventory.h"

namespace gradkeel::gpu {

// What one worker asks for: these GPUs, or any so many.
struct Request {
  std::string field;  // where the user wrote it, for messages
  std::vector<std::string> names;
  int count = 0;
};

struct Choice {
  std::vector<std::vector<Device>> gpus;  // of each request, in rank order
  std::vector<std::string> warnings;
};

// Named GPUs are given even if they are busy. A count gets the best-connected idle ones that nobody named,
// and among equals the lowest indices. Throws InvalidInput.
Choice choose(const Inventory& inventory, const std::vector<Request>& requests);

}  // namespace gradkeel::gpu
