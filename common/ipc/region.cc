#include "common/ipc/region.h"

#include <sys/stat.h>

#include <set>

namespace gradkeel {

// What all of a rank's regions have in common.
struct Region::OfRank {
  BufferTable buffers;
  std::mutex mutex;
  std::set<int> files;
};

Region::Region(int world_size) : Region(world_size, sealed_file(size_for(world_size))) {}

Region::Region(int world_size, Fd file) : Region(world_size, std::move(file), std::make_shared<OfRank>()) {}

Region::Region(int world_size, Fd file, std::shared_ptr<OfRank> of_rank)
    : world_size_(world_size),
      file_(std::move(file)),
      pages_(file_, size_for(world_size)),
      of_rank_(std::move(of_rank)) {
  const std::scoped_lock lock(of_rank_->mutex);
  of_rank_->files.insert(fd());
}

Region::~Region() {
  const std::scoped_lock lock(of_rank_->mutex);
  of_rank_->files.erase(fd());
}

std::shared_ptr<Region> Region::make_another() const {
  const auto world_size = static_cast<int>(world_size_);
  return std::shared_ptr<Region>(new Region(world_size, sealed_file(size_for(world_size)), of_rank_));
}

BufferTable& Region::buffers() const { return of_rank_->buffers; }

CallLog Region::call_log() const {
  return {control(), pages_.data() + call_log_offset(world_size_), static_cast<int>(world_size_)};
}

uint64_t Region::resident_bytes() const {
  const std::scoped_lock lock(of_rank_->mutex);
  uint64_t bytes = 0;
  for (const int file : of_rank_->files) {
    struct stat status{};
    if (::fstat(file, &status) == 0) bytes += status.st_blocks * 512;
  }
  return bytes;
}

}  // namespace gradkeel
