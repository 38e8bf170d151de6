// A process's running totals of its collectives, for the metrics of calls that the sidecar does not carry
// out.
//
// They lie in memory that the process shares with its sidecar, and start as all zeros. So the metrics stay
// exact however far the sidecar falls behind the call log. The sidecar takes what they have risen by.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <utility>
#include <vector>

#include "common/ipc/call.h"
#include "common/os/clock.h"

namespace gradkeel {

// The upper bounds of the buckets of gradkeel_collective_duration_seconds. One more bucket holds the rest.
inline constexpr std::array<std::chrono::microseconds, 14> kDurationBuckets{
    25us, 100us, 250us, 1ms, 2500us, 10ms, 25ms, 100ms, 250ms, 1s, 2500ms, 10s, 60s, 600s};

// Of one operation.
struct SharedTotals {
  std::atomic<uint64_t>& bucket_of(Clock::duration duration) {
    return finished[std::ranges::lower_bound(kDurationBuckets, duration) - kDurationBuckets.begin()];
  }

  std::atomic<uint64_t> bytes;
  alignas(64) std::atomic<uint64_t> nanoseconds;
  std::array<std::atomic<uint64_t>, kDurationBuckets.size() + 1> finished;
};

// What a rank has added to the collective series of one operation.
struct CallTotals {
  int rank = 0;
  Op op{};
  uint64_t bytes = 0;
  uint64_t nanoseconds = 0;
  std::array<uint64_t, kDurationBuckets.size() + 1> finished{};  // by their duration

  bool operator==(const CallTotals&) const = default;
};

// Returns how much a counter has risen, and remembers where it stands.
inline uint64_t rise_of(const std::atomic<uint64_t>& counter, uint64_t& before) {
  const uint64_t now = std::max(counter.load(), before);
  return now - std::exchange(before, now);
}

// Follows one process's totals, on one thread at a time.
class TotalsReader {
 public:
  // An entry for each operation whose totals have risen since the last reading.
  std::vector<CallTotals> read(int rank, const std::array<SharedTotals, kOpCount>& totals);

 private:
  std::array<CallTotals, kOpCount> before_;
};

}  // namespace gradkeel
