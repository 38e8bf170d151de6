// Gets each group that lies within this rank's pod its GroupMemory from the sidecar, at its first collective.
//
// Any thread may call it. The group and its unfinished calls keep the memory, and the sidecar is told when
// the last of them lets go. It must outlive them.
#pragma once

#include <functional>

#include "common/ipc/channel.h"
#include "common/placement/rules.h"
#include "trainer/client/work.h"

namespace gradkeel::client {

class GroupMemories {
 public:
  using Requester = std::function<Message(const Request&)>;

  GroupMemories(const Welcome& welcome, const Channel& channel, Requester request,
                std::function<const placement::Rules&()> rules);

  // For a collective in host memory: sets its `group_memory` and `has_owners`, unless the sidecar serves its
  // group.
  void prepare(Work& work) const;

 private:
  bool is_within_pod(const Group& group) const;
  std::shared_ptr<const GroupMemory> map(const Group& group) const;

  const int first_rank_;
  const int ranks_in_pod_;
  const WaitPolicy policy_;
  const Channel& channel_;
  const Requester request_;
  const std::function<const placement::Rules&()> rules_;
};

}  // namespace gradkeel::client
