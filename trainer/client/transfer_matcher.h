// Pairs a rank's receives with the sends that have been offered to it.
//
// A receive takes the earliest offer that fits it, and an offer the earliest receive. Each takes a time that
// grows with the logarithm of how many are unmatched. Transfers calls it, under its lock.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <tuple>
#include <vector>

#include "common/ipc/messages.h"
#include "trainer/client/work.h"

namespace gradkeel::client {

class TransferMatcher {
 public:
  // Each returns what it matches, or else keeps its argument.
  std::optional<TransferMessage> add_receive(const std::shared_ptr<Work>& receive);
  std::shared_ptr<Work> add_offer(const TransferMessage& offer);

  // Takes out the unmatched receives for which `is_wanted` is true.
  std::vector<std::shared_ptr<Work>> take_receives(const std::function<bool(const Work&)>& is_wanted);

 private:
  // A group, a tag, a source that may be GRADKEEL_ANY_SOURCE, and the order of arrival.
  using Key = std::tuple<uint64_t, int, int, uint64_t>;

  uint64_t arrivals_ = 0;
  std::map<Key, std::shared_ptr<Work>> receives_;
  std::map<Key, TransferMessage> offers_;  // each twice: under its source, and under any source
};

}  // namespace gradkeel::client
