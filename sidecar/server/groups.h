// The groups that this pod's ranks use, and the point where their calls for one collective come together.
//
// Dispatcher threads call join(). The last local rank to arrive compares the calls with the other pods', and
// makes the Collective. No data moves before that, so a mismatch leaves tensors unchanged. Most host calls
// of a group within the pod never come here: see trainer/client/pod_call.h.
//
// What holds:
// - A rank joins a group's next collective only after its last one there was agreed. So the next calls of all
//   members are either the same collective or a mistake, which the comparison then names.
// - Groups share nothing that a call waits for. The table's lock is never held during a wait.
// - Groups with the same members share their communicators. Only calls on GPUs touch those, and each rank
//   makes all of these through one dispatcher, so only one such call is being compared at a time.
//
// A group lasts as long as a local rank holds its handle. Pods let go at different times, so one may have
// freed its communicators while another has not. If the members then run another collective on GPUs, the
// comparison tells every pod, and all make new ones.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "sidecar/backend/backend.h"
#include "sidecar/peer/transport.h"
#include "sidecar/telemetry/metrics.h"

namespace gradkeel {

class GroupTable {
  struct MemberSet;
  struct PendingCall;

 public:
  // The local ranks that use a group share one of these.
  struct OpenGroup {
    OpenGroup(std::vector<int> ranks, std::shared_ptr<MemberSet> shared)
        : members(std::move(ranks)), set(std::move(shared)) {}

    const std::vector<int> members;
    const std::shared_ptr<MemberSet> set;
    std::shared_ptr<PendingCall> pending;      // under the table's lock; null until a rank arrives
    std::atomic<Clock::duration> last_wait{};  // of this pod's first rank to arrive, in the previous call
  };
  using Handle = std::shared_ptr<OpenGroup>;

  struct Joined {
    std::shared_ptr<Collective> collective;
    int thread_index = 0;  // for Executor::run
  };

  GroupTable(const Membership& membership, const placement::Rules& rules, const Backends& backends,
             Transport& transport, const Failure& failure, Metrics& metrics);

  bool has_gpus() const { return backends_.gpu != nullptr; }

  // Throws InvalidInput unless the members are distinct ranks of the world.
  Handle open(uint64_t id, const std::vector<int>& members);

  // Waits for the group's other ranks, here and in other pods. Throws Error if they disagree or the job
  // fails, and GroupError if the group does.
  Joined join(OpenGroup& open, Participant participant);

 private:
  struct PendingCall {
    std::vector<Participant> arrived;
    std::shared_ptr<Collective> collective;
    std::atomic<bool> agreed = false;
  };
  // This little outlives the groups, so that the other pods can be told what this one has freed.
  struct MemberSetState {
    std::weak_ptr<MemberSet> open;
    std::atomic<bool> has_communicators = false;   // the latest MemberSet has had a collective on GPUs
    std::atomic<bool> lost_communicators = false;  // and has gone, which the other pods have yet to hear
  };
  // What groups with the same members share.
  struct MemberSet {
    MemberSetState& state;
    const std::shared_ptr<const Group> for_host;
    std::shared_ptr<const Group> for_gpus;  // holds the communicators; null until it needs them
  };

  std::shared_ptr<const Group> make_group(const std::vector<int>& members) const;
  std::shared_ptr<MemberSet> open_set(uint64_t digest, const std::vector<int>& members);
  void agree_and_start(OpenGroup& open, PendingCall& pending, GroupCall call);
  void record_lateness(OpenGroup& open, const GroupCall& call, Clock::duration longest_last_wait);
  void record(const Collective& collective);

  const Membership& membership_;
  const placement::Rules& rules_;
  const Backends backends_;
  Transport& transport_;
  const Failure& failure_;
  Metrics& metrics_;

  std::mutex mutex_;
  std::map<uint64_t, MemberSetState> sets_;                                   // by the members' digest
  std::map<std::pair<uint64_t, uint64_t>, std::weak_ptr<OpenGroup>> groups_;  // by id and that digest
  size_t sweep_at_ = 1;  // the size of `groups_` at which those that have ended are erased
};

}  // namespace gradkeel
