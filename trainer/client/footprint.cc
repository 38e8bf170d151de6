#include "trainer/client/footprint.h"

#include <algorithm>

namespace gradkeel::client {

Footprint::Footprint(const std::vector<View>& inputs, const std::vector<View>& outputs) {
  ranges_.reserve(inputs.size() + outputs.size());
  for (const auto* side : {&inputs, &outputs}) {
    const bool is_written = side == &outputs;
    for (const View& part : *side) {
      part.list_bounds([this, is_written](uintptr_t begin, uintptr_t end) {
        ranges_.push_back({begin, end, is_written});
      });
    }
  }
  std::ranges::sort(ranges_, {}, &Range::begin);
}

// It passes over both in the order of their addresses, and notes how far the ranges of each have reached.
bool Footprint::conflicts_with(const Footprint& other) const {
  struct Side {
    std::vector<Range>::const_iterator next;
    std::vector<Range>::const_iterator end;
    uintptr_t used_to = 0;
    uintptr_t written_to = 0;
  };
  Side ours{ranges_.begin(), ranges_.end()};
  Side theirs{other.ranges_.begin(), other.ranges_.end()};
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
