// The back-off between attempts. The operator, the sidecars and `gradkeel run` all use it, so that a crash
// loop slows down alike under every restart strategy. Any thread may call these.
#pragma once

#include <algorithm>

#include "common/os/clock.h"

namespace gradkeel {

inline constexpr std::chrono::seconds kFirstRestartDelay = 1s;
inline constexpr std::chrono::seconds kLongestRestartDelay = 5min;

// How long after a failed attempt *began* the next may begin. So a job that had been training restarts at
// once, and one that keeps failing as it starts is retried ever more slowly.
inline std::chrono::seconds restart_delay(int earlier_restarts,
                                          std::chrono::seconds first = kFirstRestartDelay) {
  return std::min(first * (1 << std::clamp(earlier_restarts, 0, 16)), kLongestRestartDelay);
}

// `first`, for the restarts that this process decides: GRADKEEL_BACKOFF_SECONDS, if it is set. Throws
// InvalidInput.
std::chrono::seconds first_restart_delay();

// "restart 2 of 3 (in place), in 4 s"
std::string restart_line(int failures, int limit, std::string_view how, Milliseconds delay);

}  // namespace gradkeel
