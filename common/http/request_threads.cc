#include "common/http/request_threads.h"

#include "common/os/thread.h"

namespace gradkeel::http {
namespace {

constexpr size_t kLastingThreads = 2;
constexpr size_t kMostThreads = 16;
constexpr size_t kMostWaitingRequests = 64;

}  // namespace

RequestThreads::RequestThreads() {
  while (threads_.size() < kLastingThreads) start(true);
}

bool RequestThreads::add(std::function<void()> request) {
  const std::scoped_lock lock(mutex_);
  if (requests_.size() >= kMostWaitingRequests) return false;
  requests_.push_back(std::move(request));
  added_.notify_one();
  threads_.remove_if([](const Thread& each) { return each.has_ended; });
  try {
    if (requests_.size() > idle_ && threads_.size() < kMostThreads) start(false);
  } catch (const ThreadError&) {
    threads_.pop_back();
  }
  return true;
}

void RequestThreads::start(bool stays) {
  Thread& added = threads_.emplace_back();
  added.thread = start_thread("to answer HTTP requests", [this, stays, &added](const std::stop_token& stop) {
    serve(stop, stays, added.has_ended);
  });
}

void RequestThreads::serve(const std::stop_token& stop, bool stays, bool& has_ended) {
  std::unique_lock lock(mutex_);
  while (true) {
    if (stays) {
      ++idle_;
      added_.wait(lock, stop, [this] { return !requests_.empty(); });
      --idle_;
    }
    if (requests_.empty()) break;
    const std::function<void()> request = std::move(requests_.front());
    requests_.pop_front();
    lock.unlock();
    request();
    lock.lock();
  }
  has_ended = true;
}

}  // namespace gradkeel::http
