#include "trainer/client/group_memories.h"

#include <algorithm>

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

// A null pointer that the sidecar has answered with is owned too, so that the answer stays the same for all.
std::shared_ptr<const GroupMemory> GroupMemories::map(const Group& group) const {
  const Fd file =
      request_({Request::Kind::kHoldGroupMemory, group.id, GroupMemory::size_for(group.size())}).attachment;
  return {file ? new GroupMemory(file, group.size(), policy_) : nullptr,
          [this, id = group.id](const GroupMemory* memory) {
            delete memory;
            channel_.send(MessageType::kReleaseGroupMemory, bytes_of(id));
          }};
}

}  // namespace gradkeel::client
