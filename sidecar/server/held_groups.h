// The groups that one rank holds open in the sidecar, from its first call on each until it releases it.
//
// The rank's dispatchers and its session call it. Destroying it lets go of them all.
#pragma once

#include <map>
#include <mutex>

#include "sidecar/server/groups.h"

namespace gradkeel {

class HeldGroups {
 public:
  explicit HeldGroups(GroupTable& table) : table_(table) {}

  // Throws InvalidInput if the members are impossible, or are not those of the rank's earlier calls.
  GroupTable::Handle hold(const Signature& call, const std::vector<int>& members) {
    const std::scoped_lock lock(mutex_);
    Held& held = held_[call.group];
    if (!held.handle) held.handle = table_.open(call.group, members);
    if (held.handle->members != members) throw InvalidInput("its group has the id of another");
    held.last_call = call.sequence;
    return held.handle;
  }

  // The message may arrive after a later call, which has put the group in use again.
  void release(const GroupRelease& release) {
    const std::scoped_lock lock(mutex_);
    const auto held = held_.find(release.group);
    if (held != held_.end() && held->second.last_call < release.calls) held_.erase(held);
  }

 private:
  struct Held {
    GroupTable::Handle handle;
    uint64_t last_call = 0;
  };

  GroupTable& table_;
  std::mutex mutex_;
  std::map<uint64_t, Held> held_;  // by id
};

}  // namespace gradkeel
