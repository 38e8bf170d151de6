// The groups of an attempt that have failed, each with its first cause. The other groups go on.
//
// The Transport adds to it, and any thread may read it. A group that has failed stays so for the attempt.
// Until the first does, asking takes no lock.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <optional>

#include "common/error/error.h"
#include "common/job/cause.h"

namespace gradkeel {

// Ends a collective whose group has failed. Unlike any other Error in a collective, it does not fail the job.
class GroupError : public Error {
 public:
  using Error::Error;
};

class GroupFailures {
 public:
  // False if the group had failed already.
  bool add(uint64_t group, const Cause& cause) {
    const std::scoped_lock lock(mutex_);
    has_any_.store(true);
    return causes_.try_emplace(group, cause).second;
  }

  bool has_failed(uint64_t group) const { return has_any_.load() && cause_of(group).has_value(); }

  void throw_if_failed(uint64_t group) const {
    if (has_failed(group)) throw GroupError(cause_of(group).value().text);
  }

  std::optional<Cause> cause_of(uint64_t group) const {
    const std::scoped_lock lock(mutex_);
    const auto found = causes_.find(group);
    return found == causes_.end() ? std::nullopt : std::optional(found->second);
  }

 private:
  std::atomic<bool> has_any_ = false;
  mutable std::mutex mutex_;
  std::map<uint64_t, Cause> causes_;
};

}  // namespace gradkeel
