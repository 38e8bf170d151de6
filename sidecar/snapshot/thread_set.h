// ThreadSet: threads that each serve one connection, and end with it.
//
// Any thread may start one. Those that have ended are joined at the next start, and the destructor asks the
// rest to stop and waits for them.
#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <mutex>
#include <thread>

namespace gradkeel::snapshot {

class ThreadSet {
 public:
  ThreadSet() = default;
  ThreadSet(const ThreadSet&) = delete;
  ~ThreadSet();

  using Body = std::function<void(const std::stop_token&)>;

  // An exception ends only that thread. Throws std::system_error if the system has no thread to give.
  void start(Body body);

  size_t running();

 private:
  struct Entry {
    std::atomic<bool> has_ended = false;
    std::jthread thread;
  };

  std::mutex mutex_;
  std::list<Entry> entries_;
};

}  // namespace gradkeel::snapshot
