#include "trainer/client/fork_guard.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <mutex>
#include <set>

namespace gradkeel::client {
namespace {

std::atomic<int> forks = 0;  // that lie between the first process and this one

struct Guarded {
  std::mutex mutex;
  std::set<int> descriptors;
};

// Never destroyed: a fork may come while the program is ending.
Guarded& guarded_descriptors() {
  static Guarded* const kGuarded = [] {
    ::pthread_atfork([] { guarded_descriptors().mutex.lock(); }, [] { guarded_descriptors().mutex.unlock(); },
                     [] {
                       // A child never uses or releases its parent's client, so the numbers are free for it.
                       Guarded& guarded = guarded_descriptors();
                       for (const int fd : guarded.descriptors) ::close(fd);
                       guarded.descriptors.clear();
                       ++forks;
                       guarded.mutex.unlock();
                     });
    return new Guarded;
  }();
  return *kGuarded;
}

}  // namespace

ForkGuard::ForkGuard(int fd) : fd_(fd), forks_(forks.load()) {
  const std::scoped_lock lock(guarded_descriptors().mutex);
  guarded_descriptors().descriptors.insert(fd_);
}

bool ForkGuard::forked() const { return forks.load() != forks_; }

ForkGuard::~ForkGuard() {
  const std::scoped_lock lock(guarded_descriptors().mutex);
  guarded_descriptors().descriptors.erase(fd_);
}

}  // namespace gradkeel::client
