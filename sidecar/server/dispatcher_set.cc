#include "sidecar/server/dispatcher_set.h"

#include <algorithm>

namespace gradkeel {

DispatcherSet::DispatcherSet(int rank, std::shared_ptr<Region> first, GroupTable& groups, Failure& failure)
    : first_(std::move(first)), held_(groups), context_{rank, groups, held_, failure} {
  open_[0] = std::make_unique<Dispatcher>(context_, first_, groups.has_gpus());
}

std::shared_ptr<Region> DispatcherSet::open(uint64_t number) {
  closing_.remove_if([](const auto& dispatcher) { return dispatcher->has_ended(); });
  if (number <= last_number_) throw Error("that region has been opened before");
  if (open_.size() >= kMaxRegions || closing_.size() > 2 * kMaxRegions)
    throw Error("it has too many regions");
  last_number_ = number;
  std::shared_ptr<Region> region = first_->make_another();
  open_.emplace(number, std::make_unique<Dispatcher>(context_, region, false));
  return region;
}

void DispatcherSet::close(uint64_t number) {
  const auto found = open_.find(number);
  if (found == open_.end()) throw Error("that region is not open");
  closing_.emplace_back(std::move(found->second))->stop();
  open_.erase(found);
}

bool DispatcherSet::has_operation_in_flight() const {
  const auto is_in_use = [](const Region& region) { return region.control().in_flight.load() != 0; };
  return is_in_use(*first_) ||
         std::ranges::any_of(open_, [&](const auto& entry) { return is_in_use(entry.second->region()); }) ||
         std::ranges::any_of(closing_, [&](const auto& closed) { return is_in_use(closed->region()); });
}

}  // namespace gradkeel
