// The memory that the ranks of a group within one pod share, and how they wait for each other in it.
//
// The thread that runs one of the group's collectives uses it. It starts as all zeros, and its counters only
// rise, so a rank that maps it again goes on where it was. It holds no offset and no length of data, so
// whatever one rank writes there, another stays within bounds. Pages cost nothing until they are used.
#pragma once

#include <array>
#include <atomic>

#include "common/error/failure.h"
#include "common/ipc/call.h"
#include "common/ipc/futex_event.h"
#include "common/ipc/shared_pages.h"

namespace gradkeel::client {

constexpr size_t kCacheLine = 64;

// How long a rank keeps its CPU while it waits for another, before it sleeps.
struct WaitPolicy {
  // `allowed` are the CPUs of the process's affinity, and `usable` as many of them as its quota pays for.
  static WaitPolicy choose(int ranks_in_pod, int allowed, int usable);

  int spins = 0;
  Clock::duration yield_for{};
  bool is_crowded = false;  // the pod's ranks outnumber the allowed CPUs, of which there are several
};

// A call, as a rank shows it to the others.
struct alignas(64) Announcement {
  std::atomic<uint64_t> number;  // among the rank's calls in this memory, from 1. It is written last
  Signature signature;
  Clock::time_point arrived;
  double factor;        // of a premul_sum
  int32_t cpu;          // that the rank is on, if ranks outnumber the CPUs
  uint16_t has_staged;  // all its input is in its eager buffer
  uint16_t is_shared;   // its data is in a buffer that the sidecar can reach

  // Of an all-to-all.
  alignas(64) uint64_t pairs;
  uint64_t largest_part;
};

// Only that rank writes it. No rank gets two calls ahead of another, so two announcements are enough.
struct MemberState {
  std::array<Announcement, 2> announcements;
  alignas(64) uint64_t calls;

  // Steps of fused copies.
  alignas(128) std::atomic<uint64_t> staged;
  alignas(128) std::atomic<uint64_t> taken;
};

class GroupMemory {
 public:
  static constexpr int kMostRanks = 256;  // beyond which a staging buffer's pieces are under 1 KiB
  static constexpr size_t kEagerBytes = size_t{128} << 10;
  static constexpr size_t kStagingBuffers = 4;
  static constexpr size_t kStagingBytes = size_t{256} << 10;

  static uint64_t size_for(size_t ranks) { return buffers_offset(ranks) + ranks * kBytesPerRank; }

  GroupMemory(const Fd& file, size_t ranks, WaitPolicy policy)
      : ranks_(ranks), policy_(policy), pages_(file, size_for(ranks)) {}

  bool is_crowded() const { return policy_.is_crowded; }

  // Ranks are named by their positions in the group.
  std::span<MemberState> members() const {
    return {reinterpret_cast<MemberState*>(pages_.data() + kMembersOffset), ranks_};
  }

  // Where a rank leaves the input of a small call. Two ranks swap their buffers with each call, so that each
  // writes where it last read: see fused_copy.h. More ranks have two each, and use them in turn.
  std::byte* eager_buffer(size_t rank, uint64_t call) const {
    return ranks_ == 2 ? buffers_of((rank + call) % 2) : buffers_of(rank) + call % 2 * kEagerBytes;
  }

  std::byte* staging_buffer(size_t rank, uint64_t step) const {
    return buffers_of(rank) + 2 * kEagerBytes + step % kStagingBuffers * kStagingBytes;
  }

  // False if the deadline or the interruption came first.
  bool wait(const auto& ready, const Failure& interruption, Deadline deadline) const {
    for (int spin = 0; spin < policy_.spins; ++spin) {
      if (ready()) return true;
      pause();
    }
    if (FutexEvent::yield_until(ready, policy_.yield_for)) return true;
    const std::stop_callback on_interruption(interruption.token(), [this] { event().notify(); });
    event().wait_asleep([&] { return ready() || interruption.is_set(); }, deadline);
    return ready();
  }

  // Call it after a store that others may wait for. `frees_them` says whether they can now go on.
  void wake_if(const auto& frees_them) const {
    if (event().has_sleepers() && frees_them()) event().notify();
  }

 private:
  static constexpr size_t kPage = 4096;
  static constexpr size_t kMembersOffset = alignof(MemberState);
  static constexpr size_t kBytesPerRank = 2 * kEagerBytes + kStagingBuffers * kStagingBytes;
  static_assert(sizeof(FutexEvent) <= kMembersOffset);

  static size_t buffers_offset(size_t ranks) {
    return (kMembersOffset + ranks * sizeof(MemberState) + kPage - 1) / kPage * kPage;
  }
  static void pause() {
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }

  FutexEvent& event() const { return *reinterpret_cast<FutexEvent*>(pages_.data()); }
  std::byte* buffers_of(size_t rank) const {
    return pages_.data() + buffers_offset(ranks_) + rank * kBytesPerRank;
  }

  const size_t ranks_;
  const WaitPolicy policy_;
  const SharedPages pages_;
};

}  // namespace gradkeel::client
