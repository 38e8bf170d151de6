// The files of shared memory in which the ranks of a group within this pod carry out its collectives.
//
// Sessions call it, each on its own thread. The sidecar makes a file and never maps it. A group's ranks all
// get the same answer for as long as any of them holds it, so either all of them use the file or none does.
#pragma once

#include <map>
#include <mutex>

#include "common/os/fd.h"

namespace gradkeel {

class GroupFiles {
 public:
  // Further groups get none, and go through the sidecar. That bounds both memory and descriptors.
  static constexpr size_t kMostFiles = 256;

  // What one rank holds. Destroying it lets go of all that.
  class Holder {
   public:
    explicit Holder(GroupFiles& files) : files_(files) {}
    Holder(const Holder&) = delete;
    ~Holder();

    // Returns the group's file, or no descriptor. Throws Error, and holds nothing more, if others have asked
    // for another size.
    Fd hold(uint64_t group, uint64_t bytes);

    // Undoes one hold().
    void release(uint64_t group);

   private:
    GroupFiles& files_;
    std::map<uint64_t, size_t> holds_;  // by group
  };

 private:
  struct Entry {
    Fd file;
    uint64_t bytes = 0;
    size_t holds = 0;
  };

  Fd hold(uint64_t group, uint64_t bytes);
  void release(uint64_t group, size_t holds);

  std::mutex mutex_;
  std::map<uint64_t, Entry> entries_;  // by group
  size_t open_files_ = 0;
};

}  // namespace gradkeel
