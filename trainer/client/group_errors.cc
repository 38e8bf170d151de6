#include "trainer/client/group_errors.h"

#include "common/text/text.h"

namespace gradkeel::client {
namespace {

// A loop that skips a batch at any exception would go on for ever, and never train. So a program that calls
// nothing but failed groups, this often and for this long, is stopped.
constexpr int kMostRefusals = 10;
constexpr auto kTimeForRefusals = 5s;

}  // namespace

void GroupErrors::throw_error(const Group& group) {
  {
    const std::scoped_lock lock(mutex_);
    told_thread_ = std::this_thread::get_id();
    has_news_.store(true);
    tell_launcher(group.id);
  }
  throw Error(cat(groups_.cause_of(group).text,
                  "\nAfter a timeout this group cannot be used again, but the other groups can"));
}

void GroupErrors::refuse(const Group& group) {
  std::unique_lock lock(mutex_);
  if (refusals_ == 0) first_refusal_ = Clock::now();
  refusals_ = std::min(refusals_ + 1, kMostRefusals);
  const bool must_stop = refusals_ == kMostRefusals && Clock::now() - first_refusal_ >= kTimeForRefusals;
  lock.unlock();
  if (must_stop) channel_.send(MessageType::kStop, groups_.cause_of(group).to_string(), -1, false);
  throw_error(group);
}

void GroupErrors::note_other_call() {
  const std::scoped_lock lock(mutex_);
  refusals_ = 0;
  if (told_thread_ == std::this_thread::get_id()) {
    told_thread_ = {};
    tell_launcher(0);
  }
  has_news_.store(told_thread_ != std::thread::id());
}

void GroupErrors::tell_launcher(uint64_t group) const try {
  request_({Request::Kind::kGroupError, group});
} catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  // The whole job has failed, and the launcher has heard why.
}

}  // namespace gradkeel::client
