#include "sidecar/server/group_files.h"

#include "common/error/error.h"
#include "common/ipc/shared_pages.h"

namespace gradkeel {

GroupFiles::Holder::~Holder() {
  for (const auto& [group, holds] : holds_) files_.release(group, holds);
}

Fd GroupFiles::Holder::hold(uint64_t group, uint64_t bytes) {
  Fd file = files_.hold(group, bytes);
  ++holds_[group];
  return file;
}

void GroupFiles::Holder::release(uint64_t group) {
  const auto held = holds_.find(group);
  if (held == holds_.end()) return;
  files_.release(group, 1);
  if (--held->second == 0) holds_.erase(held);
}

Fd GroupFiles::hold(uint64_t group, uint64_t bytes) {
  const std::scoped_lock lock(mutex_);
  auto found = entries_.find(group);
  if (found == entries_.end()) {
    found = entries_.emplace(group, Entry{open_files_ < kMostFiles ? sealed_file(bytes) : Fd(), bytes}).first;
    if (found->second.file) ++open_files_;
  }
  Entry& entry = found->second;
  if (entry.bytes != bytes) throw Error("the group has the id of another");
  Fd file = entry.file ? duplicate(entry.file.get()) : Fd();
  ++entry.holds;
  return file;
}

void GroupFiles::release(uint64_t group, size_t holds) {
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(group);
  found->second.holds -= holds;
  if (found->second.holds > 0) return;
  if (found->second.file) --open_files_;
  entries_.erase(found);
}

}  // namespace gradkeel
