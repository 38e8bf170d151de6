#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "sidecar/client/gradkeel.h"

namespace gradkeel::client {

// The caller's memory as one run of bytes, whatever its strides.
class View {
 public:
  // Throws InvalidInput if the description is impossible.
  explicit View(const gradkeel_buffer& buffer);

  uint64_t bytes() const { return bytes_; }
  View slice(uint64_t offset, uint64_t bytes) const;

  // Null if there are gaps.
  std::byte* contiguous_data() const { return outer_.empty() ? data_ + start_ : nullptr; }

  // Whether a stride of 0 gives several items one address, as in an expanded tensor.
  bool repeats_items() const;

  void read(uint64_t offset, size_t length, std::byte* into) const;
  void write(uint64_t offset, size_t length, const std::byte* from) const;

 private:
  struct Dimension {
    uint64_t size;
    int64_t stride;
  };

  void for_each_run(uint64_t offset, size_t length, const auto& visit) const;

  std::byte* data_;
  uint64_t start_ = 0;
  uint64_t bytes_;
  uint64_t run_;                  // bytes that lie together
  std::vector<Dimension> outer_;  // how the runs lie, innermost first
};

}  // namespace gradkeel::client
