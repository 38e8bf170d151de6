// Lets a thread sleep until a value in shared memory may have changed, whichever process changes it.
//
// A rank and its sidecar wait for each other with it, from any thread. Change the value first, then call
// notify(), which makes a system call only if somebody is asleep.
#pragma once

#include <atomic>
#include <cstdint>

#include "common/os/clock.h"

namespace gradkeel {

class alignas(64) FutexEvent {
 public:
  void notify();

  // If the value was stored with sequential consistency, notify() is needed only when this is true.
  bool has_sleepers() const { return sleepers_.load() != 0; }

  // False if the deadline came first. It yields for a moment before it sleeps, since the answer is
  // often microseconds away and the thread that has it may need this very core.
  bool wait(const auto& ready, Deadline deadline) {
    return yield_until(ready, kYieldFor) || wait_asleep(ready, deadline);
  }

  // The first half of that. False if the time has passed, or yielding does not pay.
  static bool yield_until(const auto& ready, Clock::duration at_most) {
    if (ready()) return true;
    for (const Deadline until = Clock::now() + at_most; yield(until);) {
      if (ready()) return true;
    }
    return false;
  }

  // The second half, which leaves more of a crowded CPU to the others.
  bool wait_asleep(const auto& ready, Deadline deadline) {
    if (ready()) return true;
    const Sleeper sleeper(sleepers_);
    while (true) {
      const uint32_t seen = notifications_.load();
      if (ready()) return true;
      if (Clock::now() >= deadline) return false;
      sleep(seen, deadline);
    }
  }

 private:
  static constexpr auto kYieldFor = 50us;

  struct Sleeper {
    explicit Sleeper(std::atomic<uint32_t>& sleepers) : count(sleepers) { ++count; }
    Sleeper(const Sleeper&) = delete;
    ~Sleeper() { --count; }

    std::atomic<uint32_t>& count;
  };

  // False, without yielding, once that time has come or while yielding does not pay.
  static bool yield(Deadline until);

  void sleep(uint32_t seen, Deadline deadline);

  std::atomic<uint32_t> notifications_;
  std::atomic<uint32_t> sleepers_;
};

}  // namespace gradkeel
