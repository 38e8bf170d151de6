#include "trainer/client/gpu_transfer_queue.h"

#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "common/cuda/poll_backoff.h"
#include "common/os/thread.h"

namespace gradkeel::client {

GpuTransferQueue::GpuTransferQueue(std::function<bool(const Work&)> is_ready, std::function<void(Item)> start)
    : is_ready_(std::move(is_ready)), start_(std::move(start)) {}

void GpuTransferQueue::submit(Item work) {
  const std::scoped_lock lock(mutex_);
  if (waiting_.empty() && is_ready_(*work)) return start_(std::move(work));
  if (!thread_.joinable())
    thread_ = start_thread("for sends and receives on the GPU",
                           [this](const std::stop_token& stop) { poll(stop); });
  waiting_.push_back(std::move(work));
  submitted_.notify_one();
}

void GpuTransferQueue::flush() {
  const std::scoped_lock lock(mutex_);
  for (Item& work : std::exchange(waiting_, {})) start_(std::move(work));
}

bool GpuTransferQueue::start_ready() {
  const size_t before = waiting_.size();
  std::map<std::tuple<Op, uint64_t, int>, std::set<int>>
      held_back;  // their peers, by operation, group and tag
  for (auto next = waiting_.begin(); next != waiting_.end();) {
    const Work& work = **next;
    std::set<int>& peers = held_back[{work.signature.op, work.group->id, work.tag}];
    const bool may_match_same_message = peers.contains(work.peer) || peers.contains(GRADKEEL_ANY_SOURCE) ||
                                        (work.peer == GRADKEEL_ANY_SOURCE && !peers.empty());
    if (may_match_same_message || !is_ready_(work)) {
      peers.insert(work.peer);
      ++next;
    } else {
      start_(std::move(*next));
      next = waiting_.erase(next);
    }
  }
  return waiting_.size() < before;
}

void GpuTransferQueue::poll(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (submitted_.wait(lock, stop, [this] { return !waiting_.empty(); }) && !stop.stop_requested()) {
    for (const cuda::PollBackoff backoff; !waiting_.empty() && !start_ready() && !stop.stop_requested();) {
      lock.unlock();
      backoff.pause();
      lock.lock();
    }
  }
}

}  // namespace gradkeel::client
