// The memory that a collective reads and writes. Collectives of different groups run at the same time, unless
// one writes what the other uses.
//
// It does not change once made, so any thread may use it.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "trainer/client/view.h"

namespace gradkeel::client {

class Footprint {
 public:
  Footprint(const std::vector<View>& inputs, const std::vector<View>& outputs);
  Footprint() = default;

  // A strided view counts with all that lies between its first and last byte.
  bool conflicts_with(const Footprint& other) const;

 private:
  struct Range {
    uintptr_t begin;
    uintptr_t end;
    bool is_written;
  };

  void add(const Range& range);
  std::span<const Range> ranges() const;  // by `begin`

  // Most calls have one input and one output, and so allocate nothing.
  std::array<Range, 2> few_{};
  size_t few_used_ = 0;
  std::vector<Range> many_;  // all of them, if they are more
};

}  // namespace gradkeel::client
