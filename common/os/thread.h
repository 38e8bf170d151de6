// Starts threads. Every long-lived thread of the sidecar, the client and the launcher is started here.
//
// Any thread may call it. A thread may not start, as when a container has reached its limit on processes.
// Whoever starts one must then report that as its own program's fault, or do without the thread.
#pragma once

#include <string_view>
#include <system_error>
#include <thread>
#include <utility>

#include "common/error/error.h"

namespace gradkeel {

class ThreadError : public Error {
 public:
  // `purpose` goes on from "cannot start a thread", as in "to read the network".
  ThreadError(std::string_view purpose, const std::system_error& error);
};

// `body` may take a std::stop_token. Throws ThreadError.
template <typename Body>
[[nodiscard]] std::jthread start_thread(std::string_view purpose, Body&& body) {
  try {
    return std::jthread(std::forward<Body>(body));
  } catch (const std::system_error& error) {
    throw ThreadError(purpose, error);
  }
}

}  // namespace gradkeel
