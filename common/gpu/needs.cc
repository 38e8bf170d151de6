#include "common/gpu/needs.h"

#include <algorithm>

#include "common/text/text.h"

namespace gradkeel::gpu {

Needs find_needs(Inventory inventory, const std::vector<Request>& requests) {
  for (Card& card : inventory.cards) {
    card.memory.used = 0;
    card.processes.clear();
    card.runs.clear();
  }
  const Choice choice = choose(inventory, requests);
  Needs needs;
  for (size_t i = 0; i < requests.size(); ++i) {
    needs.others += requests[i].count;
    if (requests[i].count > 0) continue;
    for (const Device& device : choice.gpus[i]) needs.named.push_back(device.uuid);
  }
  for (const Card& card : inventory.cards) {
    const bool is_named = std::ranges::count(needs.named, card.device.uuid) > 0;
    if (is_named || (needs.others > 0 && why_not_idle(inventory, card).empty()))
      needs.usable.push_back(card.device.uuid);
  }
  return needs;
}

// A GPU that has broken meanwhile is left for choose() to refuse, unless another may take its place.
std::string why_not_yet(const Inventory& inventory, const Needs& needs) {
  std::string busy_named;
  std::string busy_others;
  int idle_others = 0;
  for (const Card& card : inventory.cards) {
    if (std::ranges::count(needs.usable, card.device.uuid) == 0 || !card.device.fault.empty()) continue;
    const bool is_named = std::ranges::count(needs.named, card.device.uuid) > 0;
    if (const std::string why = why_busy(card); !why.empty()) {
      (is_named ? busy_named : busy_others) += cat("\n  ", describe(card.device), ' ', why);
    } else if (!is_named) {
      ++idle_others;
    }
  }
  return idle_others < needs.others ? busy_named + busy_others : busy_named;
}

}  // namespace gradkeel::gpu
