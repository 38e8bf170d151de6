#include "trainer/client/view.h"

#include <algorithm>
#include <cstring>
#include <tuple>

#include "common/error/error.h"
#include "common/text/text.h"

namespace gradkeel::client {
namespace {

// A transposed tensor is copied an item at a time, and a call to memcpy for each would cost most of that.
inline void copy(std::byte* into, const std::byte* from, size_t bytes) {
  switch (bytes) {
    case 2:
      std::memcpy(into, from, 2);
      break;
    case 4:
      std::memcpy(into, from, 4);
      break;
    case 8:
      std::memcpy(into, from, 8);
      break;
    default:
      std::memcpy(into, from, bytes);
  }
}

}  // namespace

View::View(const gradkeel_buffer& buffer)
    : data_(static_cast<std::byte*>(buffer.data)), bytes_(buffer.bytes), run_(buffer.bytes) {
  if (bytes_ == 0) return;
  if (data_ == nullptr) throw InvalidInput(cat("a buffer of ", bytes_, " bytes has no data"));
  if (buffer.dims > 0 && (buffer.shape == nullptr || buffer.strides == nullptr)) {
    throw InvalidInput("a buffer with dimensions needs a shape and strides");
  }
  for (uint64_t dim = 0; dim < buffer.dims; ++dim) {
    if (buffer.shape[dim] <= 0 || run_ % buffer.shape[dim] != 0) {
      throw InvalidInput(cat("a buffer's shape does not divide its ", bytes_, " bytes"));
    }
    run_ /= buffer.shape[dim];
  }
  for (uint64_t dim = buffer.dims; dim-- > 0;) {
    const Dimension next{static_cast<uint64_t>(buffer.shape[dim]), buffer.strides[dim]};
    if (outer_.empty() && next.stride == static_cast<int64_t>(run_)) {
      run_ *= next.size;
    } else if (next.size > 1) {
      outer_.push_back(next);
    }
  }
}

struct View::Parts {
  std::vector<View> views;
  std::vector<uint64_t> ends;
};

View View::joined(std::vector<View> parts) {
  if (parts.size() == 1) return parts.front();
  View whole;
  std::vector<uint64_t> ends;
  ends.reserve(parts.size());
  for (const View& part : parts) ends.push_back(whole.bytes_ += part.bytes());
  whole.parts_ = std::make_shared<Parts>(std::move(parts), std::move(ends));
  return whole;
}

View View::slice(uint64_t offset, uint64_t bytes) const {
  View part = *this;
  part.start_ += offset;
  part.bytes_ = bytes;
  return part;
}

bool View::repeats_items() const { return std::ranges::count(outer_, 0, &Dimension::stride) > 0; }

// The range of addresses that it may touch. For a slice of a strided buffer, that of the whole buffer.
std::pair<uintptr_t, uintptr_t> View::bounds() const {
  auto low = reinterpret_cast<uintptr_t>(data_);
  if (!is_strided()) return {low + start_, low + start_ + bytes_};
  uintptr_t high = low + run_;
  for (const auto& [size, stride] : outer_) (stride < 0 ? low : high) += (size - 1) * stride;
  return {low, high};
}

void View::list_bounds(const std::function<void(uintptr_t, uintptr_t)>& add) const {
  if (bytes_ == 0) return;
  if (!parts_) return std::apply(add, bounds());
  for (const View& part : parts_->views) part.list_bounds(add);
}

bool View::may_partly_overlap(const View& other) const {
  const auto [low, high] = bounds();
  const auto [other_low, other_high] = other.bounds();
  if (std::max(low, other_low) >= std::min(high, other_high)) return false;
  if (!is_strided() && !other.is_strided()) return low != other_low;
  return data_ != other.data_ || start_ != other.start_ || run_ != other.run_ || outer_ != other.outer_;
}

void View::for_each_run(uint64_t offset, size_t length, const auto& visit) const {
  if (length == 0) return;
  offset += start_;
  if (outer_.empty()) return visit(data_ + offset, 0, length);

  std::vector<uint64_t> index(outer_.size());
  int64_t address = 0;
  uint64_t runs_before = offset / run_;
  for (size_t dim = 0; dim < outer_.size(); ++dim) {
    index[dim] = runs_before % outer_[dim].size;
    runs_before /= outer_[dim].size;
    address += static_cast<int64_t>(index[dim]) * outer_[dim].stride;
  }
  for (size_t done = 0, skip = offset % run_; done < length; skip = 0) {
    const size_t count = std::min<uint64_t>(run_ - skip, length - done);
    visit(data_ + address + skip, done, count);
    done += count;
    for (size_t dim = 0; dim < outer_.size(); ++dim) {
      address += outer_[dim].stride;
      if (++index[dim] < outer_[dim].size) break;
      address -= static_cast<int64_t>(index[dim]) * outer_[dim].stride;
      index[dim] = 0;
    }
  }
}

// Calls visit(view, offset, length, done) for each view with data of its own that the range touches.
void View::for_each_part(uint64_t offset, size_t length, size_t done, const auto& visit) const {
  if (!parts_) return visit(*this, offset, length, done);
  offset += start_;
  for (auto end = std::ranges::upper_bound(parts_->ends, offset); length > 0; ++end) {
    const View& part = parts_->views[end - parts_->ends.begin()];
    const size_t count = std::min<uint64_t>(length, *end - offset);
    part.for_each_part(part.bytes() - (*end - offset), count, done, visit);
    offset += count;
    done += count;
    length -= count;
  }
}

void View::walk(uint64_t offset, size_t length, const auto& visit) const {
  for_each_part(offset, length, 0, [&](const View& part, uint64_t start, size_t bytes, size_t before) {
    part.for_each_run(start, bytes,
                      [&](std::byte* run, size_t done, size_t count) { visit(run, before + done, count); });
  });
}

std::byte* View::as_one_run(uint64_t offset, size_t length) const {
  std::byte* found = nullptr;
  for_each_part(offset, length, 0, [&](const View& part, uint64_t start, size_t bytes, size_t /*before*/) {
    if (bytes > 0 && bytes == length && !part.is_strided()) found = part.data_ + part.start_ + start;
  });
  return found;
}

void View::read(uint64_t offset, size_t length, std::byte* into) const {
  walk(offset, length,
       [&](const std::byte* run, size_t done, size_t count) { copy(into + done, run, count); });
}

void View::write(uint64_t offset, size_t length, const std::byte* from) const {
  walk(offset, length, [&](std::byte* run, size_t done, size_t count) { copy(run, from + done, count); });
}

void View::visit_runs(uint64_t offset, size_t length, const Visitor& visit) const {
  walk(offset, length, visit);
}

}  // namespace gradkeel::client
