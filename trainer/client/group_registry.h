// Makes a rank's groups, keeps why any of them has failed, and tells the sidecar when one is not in use any
// more, so that it can free its communicators.
//
// Any thread may call it. It must outlive its groups. A group is in use from its first collective until it is
// destroyed or end_use() is called, and a later collective puts it in use again.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "common/ipc/channel.h"
#include "common/job/cause.h"
#include "trainer/client/work.h"

namespace gradkeel::client {

class GroupRegistry {
 public:
  GroupRegistry(int rank, int world_size, const Channel& channel)
      : rank_(rank), world_size_(world_size), channel_(channel) {}

  // Throws InvalidInput unless `members` are distinct ranks of the world, and this rank is among them.
  std::shared_ptr<Group> create(std::string_view name, std::vector<int> members, Milliseconds timeout);

  void begin_use(Group& group);
  void end_use(Group& group);

  // The group need not have been made yet.
  void fail(uint64_t id, const Cause& cause);

  // Only for a group that has failed.
  Cause cause_of(const Group& group);

 private:
  const int rank_;
  const int world_size_;
  const Channel& channel_;
  std::mutex mutex_;
  std::map<uint64_t, GroupState> states_;  // these two by id
  std::map<uint64_t, Cause> causes_;
};

}  // namespace gradkeel::client
