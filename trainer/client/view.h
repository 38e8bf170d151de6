// The caller's memory as one sequence of bytes, whatever its strides.
//
// A View owns no data and does not change once made, so any thread may use it. A "run" is a stretch of it
// that is contiguous in memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "trainer/client/gradkeel.h"

namespace gradkeel::client {

class View {
 public:
  // Throws InvalidInput if the description is impossible.
  explicit View(const gradkeel_buffer& buffer);
  View() = default;
  View(void* data, uint64_t bytes) : View(gradkeel_buffer{data, bytes}) {}

  // The concatenation of the parts.
  static View joined(std::vector<View> parts);

  uint64_t bytes() const { return bytes_; }
  View slice(uint64_t offset, uint64_t bytes) const;

  bool is_strided() const { return !outer_.empty(); }

  // Whether a stride of 0 gives several items one address, as in an expanded tensor.
  bool repeats_items() const;

  // Whether the two may share memory, other than by having the same start and layout. Neither may be joined.
  bool may_partly_overlap(const View& other) const;

  // Null unless the range is contiguous in memory, and not empty.
  std::byte* as_one_run(uint64_t offset, size_t length) const;

  void read(uint64_t offset, size_t length, std::byte* into) const;
  void write(uint64_t offset, size_t length, const std::byte* from) const;

  // For memory that only a GPU can copy. `done` is the bytes of the runs before.
  using Visitor = std::function<void(std::byte* run, size_t done, size_t bytes)>;
  void visit_runs(uint64_t offset, size_t length, const Visitor& visit) const;

  // Adds the ranges of addresses that it may touch, each as its first and the one past its last.
  void list_bounds(const std::function<void(uintptr_t, uintptr_t)>& add) const;

 private:
  struct Dimension {
    uint64_t size;
    int64_t stride;

    bool operator==(const Dimension&) const = default;
  };

  struct Parts;

  std::pair<uintptr_t, uintptr_t> bounds() const;
  void walk(uint64_t offset, size_t length, const auto& visit) const;
  void for_each_part(uint64_t offset, size_t length, size_t done, const auto& visit) const;
  void for_each_run(uint64_t offset, size_t length, const auto& visit) const;

  std::shared_ptr<const Parts> parts_;  // set in a joined view, which has no data of its own
  std::byte* data_ = nullptr;
  uint64_t start_ = 0;
  uint64_t bytes_ = 0;
  uint64_t run_ = 0;              // the bytes of one run
  std::vector<Dimension> outer_;  // how the runs lie, innermost first
};

}  // namespace gradkeel::client
