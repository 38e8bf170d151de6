// The executor of a fused copy: a large collective that the ranks of one pod carry out among themselves,
// reducing as they copy, once their calls agree. It runs on one thread at a time, as all executors do, and
// meets the other ranks in the staging buffers of the group's memory.
//
// In every step a rank
//   stages  a piece for each rank that needs one from it,
//   takes   the pieces staged for it: it reduces them with its own, or copies them out,
//   drains  the results of an all-reduce or a reduce, of which each rank makes an equal share.
//
// Where data flows both ways, a rank writes to memory that it was the last to read. Between cores that share
// no cache, as on an AMD EPYC, writing to memory that the other core has read and left unchanged makes the
// collective up to 5 times as slow.
#pragma once

#include <optional>

#include "trainer/client/executor.h"
#include "trainer/client/pod_call.h"

namespace gradkeel::client {

class FusedCopyExecutor final : public Executor {
 public:
  FusedCopyExecutor(const PodCall& call, CallControl& calls);
  bool advance(Deadline deadline) override;

 private:
  using Counter = std::atomic<uint64_t> MemberState::*;

  // The bytes of a view that one step moves for one part.
  struct Range {
    uint64_t offset;
    size_t length;
  };

  bool shares_out_sums() const { return call_.op == Op::kAllReduce || call_.op == Op::kReduce; }
  uint64_t finished() const { return shares_out_sums() ? drained_ : taken_; }
  bool others_reached(Counter counter, uint64_t steps) const;
  bool may_stage() const;
  bool may_take() const;
  bool may_drain() const;
  void publish(Counter counter, uint64_t& steps, uint64_t reached) const;

  Range range_of(const View& view, size_t part, uint64_t step) const;
  std::byte* piece(size_t from, size_t to, uint64_t step) const;
  void stage_terms(uint64_t step) const;
  void reduce(uint64_t step) const;
  void drain(uint64_t step) const;
  void stage_parts(uint64_t step) const;
  void copy_out(uint64_t step) const;
  void write_output(const View& output, Range range, const std::byte* source) const;

  const PodCall& call_;
  CallControl& calls_;
  const uint64_t part_bytes_;  // the largest of any rank
  const size_t piece_bytes_;
  const uint64_t steps_;
  const uint64_t first_step_;  // the group's counters go on from call to call
  const bool bypasses_cache_;
  std::optional<cpu::Reducer> reducer_;

  uint64_t staged_ = 0;
  uint64_t taken_ = 0;
  uint64_t drained_ = 0;
};

}  // namespace gradkeel::client
