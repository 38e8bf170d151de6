// What the program does with the error of a group that has failed. It may catch it and go on with other
// groups.
//
// Any thread may call it. The launcher is told of each such error, and again when the thread that got it goes
// on. So if the process then fails, the launcher knows whether that error was the cause.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <thread>

#include "common/ipc/channel.h"
#include "trainer/client/group_registry.h"

namespace gradkeel::client {

class GroupErrors {
 public:
  GroupErrors(GroupRegistry& groups, const Channel& channel, std::function<Message(const Request&)> request)
      : groups_(groups), channel_(channel), request_(std::move(request)) {}

  // Before each submission. Throws Error if the group has failed.
  void check(const Group& group) {
    if (group.state->has_failed.load()) refuse(group);
    if (has_news_.load()) note_other_call();
  }

  // For a group that has failed.
  [[noreturn]] void throw_error(const Group& group);

 private:
  [[noreturn]] void refuse(const Group& group);
  void note_other_call();
  void tell_launcher(uint64_t group) const;

  GroupRegistry& groups_;
  const Channel& channel_;
  const std::function<Message(const Request&)> request_;

  std::atomic<bool> has_news_ = false;  // either of the next two is set
  std::mutex mutex_;
  std::thread::id told_thread_;  // got the latest error, and has made no call on another group since
  int refusals_ = 0;             // since the last call on another group
  Clock::time_point first_refusal_;
};

}  // namespace gradkeel::client
