// Closes a descriptor in the children of forks, such as a DataLoader's workers. If they held a rank's
// connection open, its sidecar would not see the rank die.
//
// The Client holds one for its socket. Any thread may make or destroy one, or fork.
#pragma once

namespace gradkeel::client {

class ForkGuard {
 public:
  explicit ForkGuard(int fd);
  ForkGuard(const ForkGuard&) = delete;
  ~ForkGuard();

  // Whether this is the child of a fork since the guard was made. It makes no system call.
  bool forked() const;

 private:
  int fd_;
  int forks_;
};

}  // namespace gradkeel::client
