#include "sidecar/protocol/bell.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

namespace gradkeel {

void Bell::ring() {
  rings_.fetch_add(1);
  if (sleepers_.load() != 0) ::syscall(SYS_futex, &rings_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void Bell::sleep(uint32_t seen, Deadline deadline) {
  // The other process can write to this memory too, so a wake-up may be lost: never sleep for long.
  const int milliseconds = poll_timeout(std::min(deadline, Clock::now() + 1s));
  const timespec timeout{milliseconds / 1000, (milliseconds % 1000) * 1'000'000L};
  sleepers_.fetch_add(1);
  ::syscall(SYS_futex, &rings_, FUTEX_WAIT, seen, &timeout, nullptr, 0);
  sleepers_.fetch_sub(1);
}

}  // namespace gradkeel
