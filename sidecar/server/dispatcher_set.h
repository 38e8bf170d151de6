// A rank's open regions, each with its Dispatcher. The rank opens one for each group that it uses at the same
// time as another, and closes one in which a call has failed with its group.
//
// Only the rank's session calls it. Closing never waits: other ranks' dispatchers may still be writing to the
// region, and keep it mapped for as long. Destroying the set waits for every thread.
#pragma once

#include <list>
#include <map>
#include <memory>

#include "sidecar/server/dispatcher.h"

namespace gradkeel {

class DispatcherSet {
 public:
  // The first region is opened at once, with the number 0. Throws ThreadError.
  DispatcherSet(int rank, std::shared_ptr<Region> first, GroupTable& groups, Failure& failure);

  // Throws Error if there are too many or the number is not the highest yet, and ThreadError.
  std::shared_ptr<Region> open(uint64_t number);
  void close(uint64_t number);

  void release(const GroupRelease& release) { held_.release(release); }

  // Whether the rank has begun an operation that others may wait on.
  bool has_operation_in_flight() const;

 private:
  const std::shared_ptr<Region> first_;
  HeldGroups held_;
  const Dispatcher::Context context_;
  uint64_t last_number_ = 0;
  std::list<std::unique_ptr<Dispatcher>> closing_;
  std::map<uint64_t, std::unique_ptr<Dispatcher>> open_;  // by their regions' numbers
};

}  // namespace gradkeel
