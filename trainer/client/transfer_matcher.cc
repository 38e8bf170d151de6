#include "trainer/client/transfer_matcher.h"

namespace gradkeel::client {
namespace {

// The earliest entry with this group, tag and source, or the end.
auto earliest_in(auto& entries, uint64_t group, int tag, int source) {
  const auto found = entries.lower_bound({group, tag, source, 0});
  if (found == entries.end()) return found;
  const auto& [its_group, its_tag, its_source, arrival] = found->first;
  return its_group == group && its_tag == tag && its_source == source ? found : entries.end();
}

uint64_t arrival_of(const auto& entry) { return std::get<3>(entry->first); }

}  // namespace

std::optional<TransferMessage> TransferMatcher::add_receive(const std::shared_ptr<Work>& receive) {
  const Group& group = *receive->group;
  const int source = receive->peer == GRADKEEL_ANY_SOURCE ? receive->peer : group.members[receive->peer];
  const auto found = earliest_in(offers_, group.id, receive->tag, source);
  if (found == offers_.end()) {
    receives_.emplace(Key{group.id, receive->tag, source, arrivals_++}, receive);
    return std::nullopt;
  }
  const TransferMessage offer = found->second;
  const uint64_t arrival = arrival_of(found);
  offers_.erase({offer.group, offer.tag, offer.from, arrival});
  offers_.erase({offer.group, offer.tag, GRADKEEL_ANY_SOURCE, arrival});
  return offer;
}

std::shared_ptr<Work> TransferMatcher::add_offer(const TransferMessage& offer) {
  auto found = earliest_in(receives_, offer.group, offer.tag, offer.from);
  const auto from_any = earliest_in(receives_, offer.group, offer.tag, GRADKEEL_ANY_SOURCE);
  if (from_any != receives_.end() && (found == receives_.end() || arrival_of(from_any) < arrival_of(found)))
    found = from_any;
  if (found != receives_.end()) return std::move(receives_.extract(found).mapped());
  const uint64_t arrival = arrivals_++;
  offers_.emplace(Key{offer.group, offer.tag, offer.from, arrival}, offer);
  offers_.emplace(Key{offer.group, offer.tag, GRADKEEL_ANY_SOURCE, arrival}, offer);
  return nullptr;
}

std::vector<std::shared_ptr<Work>> TransferMatcher::take_receives(
    const std::function<bool(const Work&)>& is_wanted) {
  std::vector<std::shared_ptr<Work>> taken;
  for (auto next = receives_.begin(); next != receives_.end();) {
    if (!is_wanted(*next->second)) {
      ++next;
      continue;
    }
    taken.push_back(std::move(next->second));
    next = receives_.erase(next);
  }
  return taken;
}

}  // namespace gradkeel::client
