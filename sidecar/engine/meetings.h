#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "sidecar/backend/collective.h"
#include "sidecar/telemetry/metrics.h"
#include "sidecar/transport/transport.h"

namespace gradkeel {

// Brings together the calls that this pod's ranks make on one group.
//
// A group is known by its members alone. Each rank runs its collectives in one order, so the next call
// of every member is the same collective or else a mistake, which the agreement round then names.
class Meetings {
 public:
  struct Seat {
    std::shared_ptr<Collective> collective;
    int turn = 0;
  };

  Meetings(const Membership& membership, const placement::Rules& rules, Transport& transport,
           const Failure& failure, Metrics& metrics);

  // Waits for the group's other ranks, here and in other pods. Throws if they disagree or do not come.
  // `generation` counts the processes that have been this rank.
  Seat attend(Participant participant, const std::vector<int>& members, int generation);

  // That process has gone, so ranks of its generation wait for it in vain.
  void depart(int rank, int generation);

 private:
  struct Meeting {
    std::vector<Participant> arrived;
    std::shared_ptr<Collective> collective;
    std::atomic<bool> agreed = false;
  };
  struct GroupState {
    std::shared_ptr<const Group> group;
    uint64_t collectives = 0;
    std::shared_ptr<Meeting> open;
  };

  void conclude(Meeting& meeting, Collective::Terms terms);
  void await(const GroupState& state, const Meeting& meeting, const Participant& own, int generation);
  static std::vector<int> absent(const GroupState& state, const Meeting& meeting);
  void record(const Collective& collective);

  const Membership& membership_;
  const placement::Rules& rules_;
  Transport& transport_;
  const Failure& failure_;
  Metrics& metrics_;

  std::mutex mutex_;
  std::map<std::vector<int>, GroupState> groups_;
  std::map<int, int> departed_generation_;
  std::atomic<uint64_t> departures_ = 0;
};

}  // namespace gradkeel
