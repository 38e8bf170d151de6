#include "trainer/client/group_memories.h"

#include <algorithm>
#include <cerrno>

#include "common/error/limit_behind.h"
#include "common/os/limits.h"
#include "common/text/text.h"

namespace gradkeel::client {

GroupMemories::GroupMemories(const Welcome& welcome, const Channel& channel, Requester request,
                             std::function<const placement::Rules&()> rules)
    : first_rank_(welcome.first_rank),
      ranks_in_pod_(welcome.ranks_in_pod),
      policy_(WaitPolicy::choose(ranks_in_pod_, allowed_cpus(), usable_cpus())),
      channel_(channel),
      request_(std::move(request)),
      rules_(std::move(rules)) {}

void GroupMemories::prepare(Work& work) const {
  Group& group = *work.group;
  if (group.state->uses_gpu.load()) return;
  const std::scoped_lock lock(group.memory_mutex);
  if (!group.memory) {
    const bool is_local = is_within_pod(group);
    const auto may_own = [&](int rank) { return rules_().may_own(rank); };
    group.has_owners = is_local && std::ranges::any_of(group.members, may_own) &&
                       !std::ranges::all_of(group.members, may_own);
    group.memory = is_local ? map(group) : nullptr;
  }
  work.group_memory = *group.memory;
  work.has_owners = group.has_owners;
}

bool GroupMemories::is_within_pod(const Group& group) const {
  const auto is_local = [this](int rank) {
    return rank >= first_rank_ && rank < first_rank_ + ranks_in_pod_;
  };
  return group.size() <= GroupMemory::kMostRanks && std::ranges::all_of(group.members, is_local);
}

// The hold is kept even without a file, so that every rank gets the same answer.
std::shared_ptr<const GroupMemory> GroupMemories::map(const Group& group) const {
  const Message answer =
      request_({Request::Kind::kHoldGroupMemory, group.id, GroupMemory::size_for(group.size())});
  const Fd& file = answer.attachment;
  // The kernel drops a descriptor for which the process has no room.
  if (!file && decode<uint64_t>(answer.body) != 0)
    throw Error(cat("cannot receive a group's shared memory", limit_behind(EMFILE)));
  return {file ? new GroupMemory(file, group.size(), policy_) : nullptr,
          [this, id = group.id](const GroupMemory* memory) {
            delete memory;
            channel_.send(MessageType::kReleaseGroupMemory, bytes_of(id));
          }};
}

}  // namespace gradkeel::client
