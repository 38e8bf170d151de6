// Memory that one step needs beside the ranks' own, until it ends.
//
// A Scratch is made, used and destroyed on one thread. That thread keeps up to 4 MiB for its later steps,
// since new pages cost more than the sums that are made in them.
#pragma once

#include <algorithm>
#include <vector>

#include "common/text/payload.h"

namespace gradkeel::cpu {

class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;

  ~Scratch() {
    if (taken_.empty()) return;
    size_t bytes = 0;
    for (const Payload& each : kept()) bytes += each.size();
    for (Payload& each : taken_) {
      bytes += each.size();
      if (bytes <= kMostKept) kept().push_back(std::move(each));
    }
  }

  // The memory is uninitialised.
  std::byte* take(size_t bytes) {
    Payload memory;
    if (!kept().empty()) {
      memory = std::move(kept().back());
      kept().pop_back();
    }
    if (memory.size() < bytes) memory = Payload(bytes);
    return taken_.emplace_back(std::move(memory)).data();
  }

 private:
  static constexpr size_t kMostKept = size_t{4} << 20;

  static std::vector<Payload>& kept() {
    thread_local std::vector<Payload> buffers;
    return buffers;
  }

  std::vector<Payload> taken_;
};

}  // namespace gradkeel::cpu
