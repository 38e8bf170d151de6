#include "trainer/client/footprint.h"

#include <algorithm>
#include <utility>

namespace gradkeel::client {

Footprint::Footprint(const std::vector<View>& inputs, const std::vector<View>& outputs) {
  for (const auto* side : {&inputs, &outputs}) {
    const bool is_written = side == &outputs;
    for (const View& part : *side) {
      part.list_bounds([this, is_written](uintptr_t begin, uintptr_t end) { add({begin, end, is_written}); });
    }
  }
  if (!many_.empty()) {
    std::ranges::sort(many_, {}, &Range::begin);
  } else if (few_used_ == 2 && few_[1].begin < few_[0].begin) {
    std::swap(few_[0], few_[1]);
  }
}

void Footprint::add(const Range& range) {
  if (few_used_ < few_.size()) {
    few_[few_used_++] = range;
    return;
  }
  if (many_.empty()) many_.assign(few_.begin(), few_.end());
  many_.push_back(range);
}

std::span<const Footprint::Range> Footprint::ranges() const {
  if (many_.empty()) return {few_.data(), few_used_};
  return many_;
}

// It passes over both in the order of their addresses, and notes how far the ranges of each have reached.
bool Footprint::conflicts_with(const Footprint& other) const {
  struct Side {
    std::span<const Range>::iterator next;
    std::span<const Range>::iterator end;
    uintptr_t used_to = 0;
    uintptr_t written_to = 0;
  };
  Side ours{ranges().begin(), ranges().end()};
  Side theirs{other.ranges().begin(), other.ranges().end()};
  while (ours.next != ours.end || theirs.next != theirs.end) {
    const bool is_ours =
        theirs.next == theirs.end || (ours.next != ours.end && ours.next->begin < theirs.next->begin);
    Side& side = is_ours ? ours : theirs;
    const Side& opposite = is_ours ? theirs : ours;
    const Range& range = *side.next++;
    if (range.begin < (range.is_written ? opposite.used_to : opposite.written_to)) return true;
    side.used_to = std::max(side.used_to, range.end);
    if (range.is_written) side.written_to = std::max(side.written_to, range.end);
  }
  return false;
}

}  // namespace gradkeel::client
