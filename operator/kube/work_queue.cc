#include "operator/kube/work_queue.h"

namespace gradkeel::kube {

void WorkQueue::add(const std::string& key) {
  const std::scoped_lock lock(mutex_);
  enqueue(key);
}

void WorkQueue::enqueue(const std::string& key) {
  if (!wanted_.insert(key).second || taken_.contains(key)) return;
  ready_.push_back(key);
  changed_.notify_one();
}

std::optional<std::string> WorkQueue::take(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (!stop.stop_requested()) {
    Deadline next_retry = kNever;
    for (const Deadline now = Clock::now(); const auto& [key, due] : retries_) {
      if (due <= now)
        enqueue(key);
      else
        next_retry = std::min(next_retry, due);
    }
    if (!ready_.empty()) {
      std::string key = std::move(ready_.front());
      ready_.pop_front();
      wanted_.erase(key);
      retries_.erase(key);
      taken_.insert(key);
      return key;
    }
    changed_.wait_until(lock, stop, next_retry,
                        [&, seen = failures_] { return !ready_.empty() || failures_ != seen; });
  }
  return std::nullopt;
}

void WorkQueue::finish(const std::string& key, bool succeeded) {
  const std::scoped_lock lock(mutex_);
  taken_.erase(key);
  if (succeeded) {
    backoffs_.erase(key);
  } else {
    retries_[key] = Clock::now() + backoffs_.try_emplace(key, fresh_backoff_).first->second.next();
    ++failures_;
    changed_.notify_all();
  }
  if (wanted_.erase(key) != 0) enqueue(key);
}

}  // namespace gradkeel::kube
