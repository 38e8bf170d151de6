#include "trainer/client/group_registry.h"

#include "common/text/text.h"

namespace gradkeel::client {

std::shared_ptr<Group> GroupRegistry::create(std::string_view name, std::vector<int> members,
                                             Milliseconds timeout) {
  auto group = std::make_unique<Group>(name, std::move(members), rank_, world_size_, timeout);
  std::unique_lock lock(mutex_);
  group->state = &states_[group->id];
  lock.unlock();
  return {group.release(), [this](Group* ended) {
            end_use(*ended);
            delete ended;
          }};
}

void GroupRegistry::begin_use(Group& group) {
  if (group.in_use.load()) return;
  const std::scoped_lock lock(mutex_);
  if (!group.in_use.exchange(true)) ++group.state->handles_in_use;
}

// The message is sent outside the lock, which the receiving thread must always be able to take.
void GroupRegistry::end_use(Group& group) {
  std::unique_lock lock(group.memory_mutex);
  group.memory.reset();
  lock = std::unique_lock(mutex_);
  if (!group.in_use.exchange(false) || --group.state->handles_in_use > 0) return;
  const GroupRelease release{group.id, group.collectives.load()};
  lock.unlock();
  channel_.send(MessageType::kReleaseGroup, bytes_of(release));
}

void GroupRegistry::fail(uint64_t id, const Cause& cause) {
  const std::scoped_lock lock(mutex_);
  causes_.try_emplace(id, cause);
  states_[id].has_failed.store(true);
}

Cause GroupRegistry::cause_of(const Group& group) {
  const std::scoped_lock lock(mutex_);
  return causes_.at(group.id);
}

}  // namespace gradkeel::client
