#pragma once

#include <vector>

#include "common/failure.h"
#include "sidecar/arithmetic/reducer.h"
#include "sidecar/client/work.h"
#include "sidecar/protocol/commons.h"
#include "sidecar/protocol/region.h"

namespace gradkeel::client {

// This rank's share of a collective that the ranks of one pod carry out among themselves, once the sidecar
// has compared their calls. Each rank has one part to finish. In every step it
//   stages  a piece of each other rank's part on its tray,
//   reduces its own piece, from its tensor and the others' trays to its tensor and its tray,
//   drains  the others' results from their trays.
// A reduce-scatter lacks the last phase, and an all-gather the first.
class FusedCopy {
 public:
  FusedCopy(const Work& work, Control& control, const Failure& failure);

  // False if the deadline or a failure came first. It can then be called again.
  bool advance(Deadline deadline);

  // Call it once the sidecar has ended the collective, when no other rank reads the desk any more.
  void clear_desk();

 private:
  using Counter = std::atomic<uint64_t> Desk::*;

  bool others_reached(Counter counter, uint64_t steps) const;
  bool tray_is_free(Counter readers, uint64_t step) const;
  bool may_stage() const;
  bool may_reduce() const;
  bool may_drain() const;
  void stage(uint64_t step) const;
  void reduce(uint64_t step);
  void offer(uint64_t step) const;
  void drain(uint64_t step) const;
  void announce(Counter counter, uint64_t steps) const;
  std::byte* piece(size_t holder, size_t part, uint64_t step) const;

  Control& control_;
  const Failure& failure_;
  const Op op_;
  const size_t own_;
  const Plan plan_;
  std::vector<Desk*> desks_;  // these three are by position
  std::vector<View> inputs_;
  std::vector<View> outputs_;
  uint64_t steps_ = 0;
  std::optional<cpu::Reducer> reducer_;
  std::vector<cpu::Input> terms_;

  uint64_t staged_ = 0;
  uint64_t reduced_ = 0;
  uint64_t drained_ = 0;
  std::stop_callback<std::function<void()>> on_failure_;
};

}  // namespace gradkeel::client
