// Keeps tagged messages from when they arrive until they are asked for, so a send never waits for its
// receive.
//
// Any thread may call it. Messages from one worker with one tag are taken in the order that they were put.
#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <optional>

#include "common/text/payload.h"
#include "sidecar/peer/messages/messages.h"

namespace gradkeel {

class Mailbox {
 public:
  void put(int worker, const Tag& tag, Payload payload) {
    {
      const std::scoped_lock lock(mutex_);
      messages_[{worker, tag}].push_back(std::move(payload));
    }
    changed_.notify_all();
  }

  // Waits for the message. Empty if the deadline came first, or if `will_never_come` returned true.
  std::optional<Payload> take(int worker, const Tag& tag, Deadline deadline, const auto& will_never_come) {
    std::unique_lock lock(mutex_);
    while (true) {
      if (const auto found = messages_.find({worker, tag}); found != messages_.end()) {
        Payload payload = std::move(found->second.front());
        found->second.pop_front();
        if (found->second.empty()) messages_.erase(found);
        return payload;
      }
      if (will_never_come() || Clock::now() >= deadline) return std::nullopt;
      changed_.wait_until(lock, deadline);
    }
  }

  // Has all who wait call their `will_never_come` again.
  void wake() {
    const std::scoped_lock lock(mutex_);
    changed_.notify_all();
  }

  // The same, and it forgets a group's messages.
  void drop(uint64_t group) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(messages_, [&](const auto& entry) { return entry.first.second.group == group; });
    changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::pair<int, Tag>, std::deque<Payload>> messages_;
};

}  // namespace gradkeel
