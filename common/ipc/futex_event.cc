#include "common/ipc/futex_event.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

namespace gradkeel {
namespace {

// A yield to a busy thread, such as a data loader's, costs that thread's whole time slice, whereas a sleeper
// is woken ahead of it. So a thread whose yields keep being slow goes without for longer and longer.
constexpr auto kSlowYield = 1ms;
constexpr auto kBackoffMemory = 10ms;
constexpr auto kLongestBackoff = 256ms;

thread_local Milliseconds backoff{0};
thread_local Deadline backoff_ends;

}  // namespace

bool FutexEvent::yield(Deadline until) {
  const Clock::time_point start = Clock::now();
  if (start >= until || start < backoff_ends) return false;
  ::sched_yield();
  if (const Clock::time_point end = Clock::now(); end - start > kSlowYield) {
    backoff = start < backoff_ends + kBackoffMemory
                  ? std::clamp<Milliseconds>(4 * backoff, 1ms, kLongestBackoff)
                  : 0ms;
    backoff_ends = end + backoff;
  }
  return true;
}

void FutexEvent::notify() {
  notifications_.fetch_add(1);
  if (has_sleepers()) ::syscall(SYS_futex, &notifications_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void FutexEvent::sleep(uint32_t seen, Deadline deadline) {
  // The other process can write to this memory too, so a wake-up may be lost: never sleep for long.
  const int milliseconds = poll_timeout(std::min(deadline, Clock::now() + 1s));
  const timespec timeout{milliseconds / 1000, (milliseconds % 1000) * 1'000'000L};
  ::syscall(SYS_futex, &notifications_, FUTEX_WAIT, seen, &timeout, nullptr, 0);
}

}  // namespace gradkeel
