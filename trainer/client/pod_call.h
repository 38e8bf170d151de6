// One rank's side of a collective whose ranks are all in one pod. They show each other their calls in the
// group's memory, and each compares them all, so all choose the same data path. No output is written before.
//
// A CallRunner makes one for each such call, on the thread that runs it. The executors of the eager copy and
// of the fused copy then use it.
#pragma once

#include <algorithm>
#include <vector>

#include "common/arithmetic/reducer.h"
#include "trainer/client/work.h"

namespace gradkeel::client {

// What a runner keeps from call to call, so that none allocates.
struct Scratch {
  // Aligned for any type. What it held before is lost.
  std::byte* bytes(size_t count) {
    data.resize(std::max(data.size(), count / sizeof(uint64_t) + 1));
    return reinterpret_cast<std::byte*>(data.data());
  }

  std::vector<cpu::Input> terms;
  std::vector<std::byte*> targets;
  std::vector<uint64_t> data;  // for what the kernels cannot address where it lies
};

class PodCall {
 public:
  enum class Path : uint8_t { kEagerCopy, kFusedCopy, kSidecar };

  PodCall(const Work& of, Scratch& kept);

  // `has_staged` says that all its input is in its eager buffer.
  void announce(bool has_staged);

  // After a failure, so that a rank that comes late does not finish a call that this one has given up.
  void withdraw() const { memory.members()[own].announcements[number % 2].number.store(0); }

  // False if the deadline or the interruption came first.
  bool await_others(const Failure& interruption, Deadline deadline) const;

  // The rest is for when all have come. Calls that differ go to the sidecar, which then names the difference.
  Path choose_path() const;
  const Announcement& announcement_of(size_t rank) const {
    return memory.members()[rank].announcements[number % 2];
  }

  // Moves this thread to another CPU if its own has more than its share of the ranks.
  void spread_out() const;

  // How long after the first rank this one came.
  Clock::duration lateness() const;

  // In an operation that only moves data: what this rank has for another, and where it puts what that one has
  // for it. Null if the operation passes nothing that way.
  const View* input_for(size_t rank) const;
  const View* output_from(size_t rank) const;

  const Work& work;
  const GroupMemory& memory;
  Scratch& scratch;
  const Op op;
  const size_t ranks;
  const size_t own;  // positions in the group
  const size_t root;
  const uint64_t number;

 private:
  bool all_have_come() const;

  bool has_staged_ = false;
};

// Of this rank's parts.
uint64_t largest_part(const Work& work);

// For a copy between views that are the same memory or do not overlap: that range of `from`, in one run. Null
// if there is nothing to copy.
const std::byte* source_of_copy(const View& from, const View& to, uint64_t offset, size_t length,
                                Scratch& scratch);

}  // namespace gradkeel::client
