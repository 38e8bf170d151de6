// The arithmetic and the messages of one step of a collective in host memory, for every operation.
//
// A step turns the local ranks' inputs into their results, and every pod of the group must run the same one.
// It belongs to the dispatcher thread that started it. Different steps may run at the same time.
#pragma once

#include "sidecar/backend/collective.h"

namespace gradkeel::cpu {

// How the steps reach one rank's data. Steps are counted from the start of the call.
class RankData {
 public:
  virtual ~RankData() = default;

  // Whether the step's input may be read and its output written.
  virtual bool has_input(const Participant& rank, uint64_t step) const = 0;

  // The parts of a step lie collective.plan.piece() bytes apart.
  virtual std::byte* input(const Collective& collective, const Participant& rank, uint64_t step) const = 0;
  virtual std::byte* output(const Collective& collective, const Participant& rank, uint64_t step) const = 0;

  // It is called for one step after another, in order.
  virtual void publish_result(const Participant& rank, uint64_t step, bool is_last) const = 0;
};

using RankDataOf = const RankData& (*)(const Participant& rank);

// Once it is destroyed, none of the ranks' memory is written for it.
class Step {
 public:
  virtual ~Step() = default;

  // As in Schedule. Throws Error or GroupError if a message will never come.
  virtual bool advance(const std::function<void()>& wake) = 0;
  virtual bool can_advance() const = 0;
};

// Does the work that needs no other pod.
std::unique_ptr<Step> start_step(const Collective& collective, uint64_t step, RankDataOf data_of);

}  // namespace gradkeel::cpu
