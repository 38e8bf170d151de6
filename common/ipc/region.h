// The memory that one rank shares with its sidecar: counters, the posted call, the slots and the call log.
//
// The client and the sidecar's threads for that rank use it at once, and each counter says who writes it. The
// sidecar copies what the rank wrote before it checks it. The size does not depend on any tensor's.
//
// A region serves one collective at a time, so a rank opens a further one for each group that it uses at the
// same time as another. Only the first has its sends, its receives and its work on a GPU.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <memory>
#include <span>

#include "common/ipc/buffer_table.h"
#include "common/ipc/call.h"
#include "common/ipc/call_log.h"
#include "common/ipc/call_totals.h"
#include "common/ipc/futex_event.h"
#include "common/ipc/gpu_buffer.h"
#include "common/ipc/shared_pages.h"
#include "common/os/fd.h"

namespace gradkeel {

// A rank has at most so many regions open.
inline constexpr size_t kMaxRegions = 64;

// A call between pods that are far apart takes turns in more than kSlots slots, and at most in these. Their
// number is a multiple of kSlots. Its steps are marked as done in order, so they can share the counters.
inline constexpr size_t kMaxSlots = 64;

// A rank's call, as it posts it. The group's members and all-to-all's sizes lie beside it in the region.
struct PostedCall {
  Signature signature;
  uint64_t first_step = 0;  // steps are numbered on from call to call, so that no counter is ever reset
  int64_t timeout_ms = -1;
  double factor = 1;
  int32_t group_size = 0;
  BufferPlace place;       // of an all-reduce that the sidecar may do where the data lies
  uint64_t log_index = 0;  // the log also has the calls that the rank has not posted
  int64_t waited_ns = 0;   // for the other ranks, before it was posted
};

// Counters in host memory are all that passes between a rank and its sidecar during a collective.
struct Control : CallProgress {
  // Of a call's step that has just been done. A rank that is well ahead is woken for two results at once.
  bool next_step_will_notify(uint64_t first_step, uint64_t step) const {
    const uint64_t next = first_step + step + 1;
    return step % 2 == 0 && steps_staged > next + kSlots / 2 && steps_done[(step + 1) % kSlots] <= next;
  }

  FutexEvent for_sidecar;
  FutexEvent for_rank;

  // Written by the rank.
  PostedCall call;
  std::atomic<uint32_t> in_flight;  // operations that others may wait on; the sidecar ends those on a GPU

  // Written by the sidecar.
  alignas(64) std::atomic<uint64_t> agreed_steps;  // of the current call, before its first result
  std::atomic<uint64_t> agreed_slots;              // likewise
  std::atomic<uint64_t> last_agreed;  // 1 + the first step of the latest call on the host that all agreed on

  // For each slot on the GPU: 1 + the step whose result starts in it. The rank's streams wait on these.
  alignas(64) std::array<std::atomic<uint64_t>, kGpuSlots> gpu_slots_done;

  // In the first region, of the calls that the rank has carried out or compared without the sidecar.
  alignas(64) std::atomic<uint64_t> late_nanoseconds;
  std::array<SharedTotals, kOpCount> totals;
};

class Region {
 public:
  static constexpr size_t kPage = 4096;  // the first holds Control

  // The sidecar makes it, sealed against resizing, and the rank maps the descriptor that it is sent.
  explicit Region(int world_size);
  Region(int world_size, Fd file);
  ~Region();

  int fd() const { return file_.get(); }

  // These three are the sidecar's alone. The last two cover all the regions of this one's rank.
  std::shared_ptr<Region> make_another() const;
  BufferTable& buffers() const;
  uint64_t resident_bytes() const;

  Control& control() const { return *reinterpret_cast<Control*>(pages_.data()); }
  CallLog call_log() const;

  // Of the posted call, by position in its group. The sizes are those of an all-to-all's parts.
  std::span<uint64_t> send_bytes() const { return {table<uint64_t>(0), world_size_}; }
  std::span<uint64_t> recv_bytes() const { return {table<uint64_t>(1), world_size_}; }
  std::span<int32_t> members() const { return {table<int32_t>(2), world_size_}; }

  // Of a call that takes turns in so many slots. A slot takes no memory until it is first used.
  std::byte* input(uint64_t step, size_t slots = kSlots) const { return slot(step % slots); }
  std::byte* output(Op op, uint64_t step, size_t slots = kSlots) const {
    return works_in_place(op) ? input(step, slots) : slot(kMaxSlots + step % slots);
  }
  std::byte* send_slot(size_t index) const { return slot(2 * kMaxSlots + index % kTransferSlots); }
  std::byte* receive_slot(size_t index) const {
    return slot(2 * kMaxSlots + kTransferSlots + index % kTransferSlots);
  }

 private:
  struct OfRank;

  Region(int world_size, Fd file, std::shared_ptr<OfRank> of_rank);

  static constexpr size_t kTables = kPage + 2 * (kMaxSlots + kTransferSlots) * kSlotBytes;
  static_assert(sizeof(Control) <= kPage);

  static size_t call_log_offset(size_t world_size) { return kTables + 3 * sizeof(uint64_t) * world_size; }
  static size_t size_for(int world_size) {
    return call_log_offset(world_size) + CallLog::size_for(world_size);
  }

  std::byte* slot(size_t index) const { return pages_.data() + kPage + index * kSlotBytes; }
  template <typename T>
  T* table(size_t index) const {
    return reinterpret_cast<T*>(pages_.data() + kTables + index * sizeof(uint64_t) * world_size_);
  }

  size_t world_size_;
  Fd file_;
  SharedPages pages_;
  std::shared_ptr<OfRank> of_rank_;
};

}  // namespace gradkeel
