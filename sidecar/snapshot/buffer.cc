#include "sidecar/snapshot/buffer.h"

#include <fcntl.h>

#include "common/error/error.h"
#include "common/text/text.h"
#include "common/text/units.h"

namespace gradkeel::snapshot {
namespace {

constexpr uint64_t kMebibyte = uint64_t{1} << 20;

}  // namespace

// Page tables take 1/512 of what is mapped, in the sidecar and again in a rank.
std::vector<MemoryRoom> rooms_for_snapshots(std::vector<MemoryRoom> rooms) {
  for (MemoryRoom& room : rooms) room.free -= std::min(room.free, 32 * kMebibyte + room.limit / 256);
  return rooms;
}

// Steps shrink with the room, so 32 threads that all take one at once stay within the margin.
uint64_t next_step(const std::vector<MemoryRoom>& rooms, uint64_t missing) {
  const auto least = std::ranges::min_element(rooms, {}, &MemoryRoom::free);
  if (missing > least->free) {
    throw Error(cat(describe_bytes(missing - least->free), " of memory is lacking ",
                    least == rooms.begin() ? "on the machine, which has " : "under the sidecar's limit of ",
                    describe_bytes(least->limit)));
  }
  return std::min(missing, std::clamp<uint64_t>(least->free / 64 / kMebibyte, 1, 64) * kMebibyte);
}

Buffer::Buffer(uint64_t capacity)
    : capacity_(capacity), file_(sealed_file(capacity)), pages_(file_, capacity) {}

void Buffer::allocate(const ReadRooms& read_rooms, const std::function<void()>& before_step) {
  while (allocated_ < capacity_) {
    before_step();
    const std::scoped_lock lock(mutex_);
    if (is_released_) throw Error("a later save has begun");
    if (allocated_ == capacity_) return;
    const uint64_t step = next_step(rooms_for_snapshots(read_rooms()), capacity_ - allocated_);
    if (::fallocate(file_.get(), 0, static_cast<off_t>(allocated_), static_cast<off_t>(step)) == 0) {
      allocated_ += step;
    } else if (errno != EINTR) {
      throw_errno("the kernel gives no more memory");
    }
  }
}

void Buffer::release() {
  const std::scoped_lock lock(mutex_);
  is_released_ = true;
  allocated_ = 0;
  ::fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, static_cast<off_t>(capacity_));
}

}  // namespace gradkeel::snapshot
