// Buffer: the memory of one part, in a sealed file that ranks map too. Also the rules for how much memory
// snapshots may take.
//
// Any thread may call it. The sidecar allocates every page itself, so its container is the one charged. It
// does so in steps and looks at the room before each, since other processes allocate meanwhile, and the
// kernel kills a process that takes too much rather than refuse it.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <span>

#include "common/ipc/shared_pages.h"
#include "common/os/limits.h"

namespace gradkeel::snapshot {

// The machine's room, and then that of each cgroup with a limit.
using ReadRooms = std::function<std::vector<MemoryRoom>()>;

// Takes from each room a margin for all else that must still fit in it.
std::vector<MemoryRoom> rooms_for_snapshots(std::vector<MemoryRoom> rooms);

// How many of the `missing` bytes to allocate before looking again. Throws Error, with the shortfall, unless
// all of them fit. `rooms` are as rooms_for_snapshots() gives them.
uint64_t next_step(const std::vector<MemoryRoom>& rooms, uint64_t missing);

class Buffer {
 public:
  // It costs no memory until it is allocated.
  explicit Buffer(uint64_t capacity);

  // Allocates the pages that it lacks, and calls `before_step` before each step. Throws Error.
  void allocate(const ReadRooms& read_rooms, const std::function<void()>& before_step);

  // Gives the pages back now, even if a rank still maps them. The destructor leaves such pages as they are,
  // so a process that reads a part while the sidecar stops still reads the right bytes.
  void release();

  // Held for each write by the sidecar, so that a writer that has lost the buffer cannot overlap the next.
  std::unique_lock<std::mutex> lock() { return std::unique_lock(mutex_); }

  const Fd& file() const { return file_; }
  std::span<std::byte> first(uint64_t bytes) const { return {pages_.data(), bytes}; }
  uint64_t allocated() const { return allocated_; }

 private:
  const uint64_t capacity_;
  const Fd file_;
  const SharedPages pages_;
  std::mutex mutex_;
  std::atomic<uint64_t> allocated_ = 0;  // written under the lock
  bool is_released_ = false;
};

}  // namespace gradkeel::snapshot
