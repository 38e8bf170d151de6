#include "trainer/client/pod_call.h"

#include <sched.h>

#include <algorithm>

#include "common/ipc/pair_digest.h"
#include "trainer/client/spread_ranks.h"

namespace gradkeel::client {
namespace {

// From this size on, the copies that the sidecar saves on shared buffers outweigh the way there and back.
constexpr uint64_t kLeastBytesInPlace = uint64_t{4} << 20;

}  // namespace

PodCall::PodCall(const Work& of, Scratch& kept)
    : work(of),
      memory(*of.group_memory),
      scratch(kept),
      op(of.signature.op),
      ranks(of.group->size()),
      own(of.group->position),
      root(of.signature.root),
      number(++memory.members()[own].calls) {}

void PodCall::announce(bool has_staged) {
  has_staged_ = has_staged;
  Announcement& call = memory.members()[own].announcements[number % 2];
  if (op == Op::kAllToAll) {
    uint64_t pairs = 0;
    for (size_t rank = 0; rank < ranks; ++rank) {
      pairs ^= pair_digest(own, rank, work.inputs[rank].bytes());
      pairs ^= pair_digest(rank, own, work.outputs[rank].bytes());
    }
    call.pairs = pairs;
    call.largest_part = largest_part(work);
  }
  call.signature = work.signature;
  call.arrived = work.started;
  call.factor = work.factor;
  call.cpu = memory.is_crowded() ? ::sched_getcpu() : -1;
  call.has_staged = has_staged ? 1 : 0;
  call.is_shared = work.place.buffer != 0 ? 1 : 0;
  call.number.store(number);
  memory.wake_if([this] { return all_have_come(); });
}

bool PodCall::all_have_come() const {
  for (size_t rank = 0; rank < ranks; ++rank) {
    if (rank != own && announcement_of(rank).number.load() != number) return false;
  }
  return true;
}

bool PodCall::await_others(const Failure& interruption, Deadline deadline) const {
  return memory.wait([this] { return all_have_come(); }, interruption, deadline);
}

PodCall::Path PodCall::choose_path() const {
  bool all_have_staged = has_staged_;
  bool all_are_shared = true;
  uint64_t pairs = 0;
  for (size_t rank = 0; rank < ranks; ++rank) {
    const Announcement& call = announcement_of(rank);
    if (call.signature != work.signature) return Path::kSidecar;
    all_have_staged &= call.has_staged != 0;
    all_are_shared &= call.is_shared != 0;
    if (op == Op::kAllToAll) pairs ^= call.pairs;
  }
  // Here every rank makes sums, which a placement with owners forbids.
  if (pairs != 0 || (op == Op::kAllReduce && work.has_owners)) return Path::kSidecar;
  if (all_have_staged) return Path::kEagerCopy;
  return all_are_shared && work.signature.bytes >= kLeastBytesInPlace ? Path::kSidecar : Path::kFusedCopy;
}

void PodCall::spread_out() const {
  if (!memory.is_crowded()) return;
  std::vector<int> cpus(ranks);
  for (size_t rank = 0; rank < ranks; ++rank) cpus[rank] = announcement_of(rank).cpu;
  spread_ranks(cpus, own);
}

Clock::duration PodCall::lateness() const {
  Clock::time_point first = work.started;
  for (size_t rank = 0; rank < ranks; ++rank) first = std::min(first, announcement_of(rank).arrived);
  return work.started - std::max(first, Clock::time_point());
}

const View* PodCall::input_for(size_t rank) const {
  switch (op) {
    case Op::kAllToAll:
      return &work.inputs[rank];
    case Op::kScatter:
      return own == root ? &work.inputs[rank] : nullptr;
    case Op::kAllGather:
      return &work.inputs.front();
    case Op::kBroadcast:
      return own == root ? &work.inputs.front() : nullptr;
    case Op::kGather:
      return rank == root ? &work.inputs.front() : nullptr;
    default:
      return nullptr;
  }
}

const View* PodCall::output_from(size_t rank) const {
  if (work.outputs.empty()) return nullptr;
  if (op == Op::kBroadcast || op == Op::kScatter) return rank == root ? &work.outputs.front() : nullptr;
  return &work.outputs[rank];
}

uint64_t largest_part(const Work& work) {
  uint64_t largest = work.signature.bytes;
  if (work.signature.op != Op::kAllToAll) return largest;
  for (const auto* side : {&work.inputs, &work.outputs}) {
    for (const View& part : *side) largest = std::max(largest, part.bytes());
  }
  return largest;
}

const std::byte* source_of_copy(const View& from, const View& to, uint64_t offset, size_t length,
                                Scratch& scratch) {
  if (length == 0) return nullptr;
  if (const std::byte* run = from.as_one_run(offset, length))
    return run == to.as_one_run(offset, length) ? nullptr : run;
  std::byte* const copy = scratch.bytes(length);
  from.read(offset, length, copy);
  return copy;
}

}  // namespace gradkeel::client
