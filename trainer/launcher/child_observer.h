// ChildObserver: hears what a launcher's children write, and when its ranks start and end. `gradkeel run`
// keeps its record with one. Children calls it on the only thread of its process. No call may throw.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>
#include <string_view>

namespace gradkeel {

struct Child;

// The `name` under which the launcher's own messages are passed to on_output().
inline constexpr const char* kLauncherName = "gradkeel";

class ChildObserver {
 public:
  virtual ~ChildObserver() = default;

  // Bytes that the child of that name has written to `fd`, which is 1 or 2. They are empty at the end.
  virtual void on_output(const std::string& name, int fd, std::string_view text) = 0;

  virtual void on_rank_start(const Child& rank, pid_t pid) = 0;

  // Of any child. The peak is the largest resident set of it and of the descendants that it has waited for.
  virtual void on_exit(pid_t pid, uint64_t peak_bytes) = 0;

  // After each wait for events, so at least once a second while ranks run.
  virtual void on_poll() = 0;
};

}  // namespace gradkeel
