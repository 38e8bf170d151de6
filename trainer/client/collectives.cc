#include "trainer/client/collectives.h"

#include <sys/stat.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "common/os/thread.h"

namespace gradkeel::client {
namespace {

constexpr auto kLongWait = 200ms;

}  // namespace

Collectives::Collectives(Job job)
    : job_(std::move(job)), on_failure_(job_.failure.token(), [this] { interrupt_all(); }) {
  const std::scoped_lock lock(mutex_);
  add_queue();
  queues_.front().runner = std::make_unique<CallRunner>(job_.region, job_.log);
}

void Collectives::add_queue() {
  Queue& queue = queues_.emplace_back();
  try {
    queue.thread = start_thread("to run collectives", [this, &queue](const std::stop_token& stop) {
      run_in_background(queue, stop);
    });
  } catch (const ThreadError&) {
    queues_.pop_back();
    throw;
  }
}

void Collectives::submit(std::shared_ptr<Work> work, bool will_wait) {
  Group& group = *work->group;
  GroupState& state = *group.state;
  const std::scoped_lock lock(mutex_);
  job_.log.clear_blocked();
  if (work->on_gpu()) state.uses_gpu.store(true);
  if (state.uses_gpu) work->group_memory.reset();  // the sidecar keeps all such a group's calls in order
  work->queue = choose_queue(*work);
  if (!group.is_independent.load()) work->ordered_thread = std::this_thread::get_id();
  if (queues_.size() > 1) find_calls_to_follow(*work);

  work->signature.sequence = group.collectives++;
  work->number = state.calls++;
  work->order = calls_++;
  work->is_queued = true;
  ++state.queued;
  state.queue = work->queue;
  Queue& queue = queues_[work->queue];
  queue.works.push_back(std::move(work));
  if (!will_wait) queue.needs_thread.notify_one();
}

size_t Collectives::choose_queue(const Work& work) {
  const GroupState& state = *work.group->state;
  if (state.uses_gpu) return 0;
  if (state.queued > 0) return state.queue;
  const size_t first = job_.has_gpu ? 1 : 0;
  for (size_t index = first; index < queues_.size(); ++index) {
    if (queues_[index].works.empty()) return index;
  }
  if (queues_.size() == kMaxRegions) return first + calls_ % (kMaxRegions - first);
  add_queue();
  return queues_.size() - 1;
}

// In each other queue, the latest call that is of the same group, that the same thread has asked to keep in
// order, or that conflicts over memory.
void Collectives::find_calls_to_follow(Work& work) {
  const auto must_go_first = [&](const std::shared_ptr<Work>& earlier) {
    return earlier->group->id == work.group->id ||
           (work.ordered_thread != std::thread::id() && earlier->ordered_thread == work.ordered_thread) ||
           earlier->footprint.conflicts_with(work.footprint);
  };
  for (size_t index = 0; index < queues_.size(); ++index) {
    if (index == work.queue) continue;
    Queue& other = queues_[index];
    const auto latest = std::find_if(other.works.rbegin(), other.works.rend(), must_go_first);
    if (latest == other.works.rend()) continue;
    work.follows.emplace_back(*latest)->has_followers = true;
    other.needs_thread.notify_one();  // whoever promised to wait for that call may wait for this one first
  }
}

bool Collectives::must_fail(const Work& work) const {
  return job_.failure.is_set() || (work.group->state->has_failed.load() && !is_on_gpu_queue(work));
}

// The queue must not be empty.
bool Collectives::may_start(const Queue& queue) const {
  const Work& oldest = *queue.works.front();
  return std::ranges::none_of(oldest.follows, &Work::is_queued) || must_fail(oldest);
}

void Collectives::wait(const Work& work, Deadline deadline) {
  const std::function<bool()> done = [&] { return !work.is_queued; };
  Lock lock(mutex_);
  Queue& queue = queues_[work.queue];
  run_until(lock, queue, done, deadline == kNever ? Clock::now() + kLongWait : deadline);
  if (deadline == kNever && !done()) {
    long_waits_.push_back(&work);
    while (!done()) {
      if (has_only_waiting_threads()) note_blocked(long_waits_);
      run_until(lock, queue, done, Clock::now() + kLongWait);
    }
    long_waits_.erase(std::ranges::find(long_waits_, &work));
  }
  if (!queue.works.empty() && !queue.is_running) queue.needs_thread.notify_one();
}

// Whether each thread of the process is in a long wait, or is a queue's or the Client's own. The folder has a
// link for each thread, and two more.
bool Collectives::has_only_waiting_threads() const {
  struct stat status{};
  return ::stat("/proc/self/task", &status) == 0 &&
         status.st_nlink - 2 == long_waits_.size() + queues_.size() + 1;
}

void Collectives::drain() {
  Lock lock(mutex_);
  // Calls may follow those of a queue that this thread has yet to come to.
  for (Queue& queue : queues_) wake(queue);
  for (size_t index = 0; index < queues_.size(); ++index) {  // NOLINT(modernize-loop-convert): it may grow
    Queue& queue = queues_[index];
    run_until(lock, queue, [&] { return queue.works.empty(); }, kNever);
  }
}

// While `done` is false the queue is not empty.
void Collectives::run_until(Lock& lock, Queue& queue, const std::function<bool()>& done, Deadline deadline) {
  while (!done() && Clock::now() < deadline) {
    if (queue.is_running || !may_start(queue)) {
      queue.changed.wait_until(lock, deadline);
    } else {
      run_oldest(lock, queue, deadline);
    }
  }
}

void Collectives::run_in_background(Queue& queue, const std::stop_token& stop) {
  const auto has_work = [&] { return !queue.works.empty() && !queue.is_running && may_start(queue); };
  Lock lock(mutex_);
  while (queue.needs_thread.wait(lock, stop, has_work)) run_oldest(lock, queue, kNever);
}

// Takes the oldest collective as far as it gets by the deadline.
void Collectives::run_oldest(Lock& lock, Queue& queue, Deadline deadline) {
  const std::shared_ptr<Work> work = queue.works.front();
  queue.is_running = true;
  const bool is_logged = queue.runner && queue.runner->is_logged();
  if (!is_logged && !must_fail(*work) && (!queue.runner || queue.runner->is_interrupted()))
    replace_runner(lock, queue);
  Work::State state = Work::State::kFailed;
  if (queue.runner && (is_logged || !must_fail(*work))) {
    CallRunner& runner = *queue.runner;
    lock.unlock();
    state = runner.advance(*work, deadline);
    lock.lock();
  }
  queue.is_running = false;
  if (state != Work::State::kPending) finish_oldest(queue, state);
  queue.changed.notify_all();
}

// If it leaves the queue without a runner, the job has failed.
void Collectives::replace_runner(Lock& lock, Queue& queue) {
  const std::unique_ptr<CallRunner> old = std::move(queue.runner);
  std::unique_ptr<CallRunner> runner;
  lock.unlock();
  try {
    if (old) job_.request({Request::Kind::kCloseRegion, old->region_number()});
    const std::scoped_lock in_order(opening_mutex_);
    lock.lock();
    const uint64_t number = ++last_region_;
    lock.unlock();
    runner = std::make_unique<CallRunner>(job_.region, number,
                                          job_.request({Request::Kind::kOpenRegion, number}).attachment);
  } catch (const Error& error) {
    job_.fail(error.what());
  }
  lock.lock();
  queue.runner = std::move(runner);
}

void Collectives::finish_oldest(Queue& queue, Work::State state) {
  Work& work = *queue.works.front();
  job_.log.clear_blocked();  // before the log shows the end
  if (queue.runner) queue.runner->finish(work, state);
  work.input_copy = {};
  work.group_memory.reset();
  work.follows.clear();
  work.is_queued = false;
  --work.group->state->queued;
  const bool has_followers = work.has_followers;
  if (!work.on_gpu()) work.state.store(state);  // work on a GPU ends at its event instead
  queue.works.pop_front();
  if (!has_followers) return;
  for (Queue& other : queues_) wake(other);
}

void Collectives::wake(Queue& queue) {
  if (queue.works.empty()) return;
  queue.needs_thread.notify_one();
  queue.changed.notify_all();
}

// Calls that are further back fail when their turn comes, so a group's calls always end in order.
void Collectives::fail_group(uint64_t id) {
  const std::scoped_lock lock(mutex_);
  for (Queue& queue : queues_) {
    if (queue.works.empty() || queue.works.front()->group->id != id || is_on_gpu_queue(*queue.works.front()))
      continue;
    if (queue.runner) queue.runner->interrupt();
    wake(queue);
  }
}

void Collectives::interrupt_all() {
  const std::scoped_lock lock(mutex_);
  for (Queue& queue : queues_) {
    if (queue.runner) queue.runner->interrupt();
    wake(queue);
  }
}

void Collectives::set_blocked(std::span<const Work* const> awaited) {
  const std::scoped_lock lock(mutex_);
  note_blocked(awaited);
}

// The monitor must know of every call whose end could free the process. So the oldest call of each queue must
// have started, unless it follows one that is unfinished.
void Collectives::note_blocked(std::span<const Work* const> awaited) {
  const auto is_unfinished = [](const Work* work) { return work->is_queued && !work->on_gpu(); };
  const auto is_known = [this](const Queue& queue) {
    return queue.works.empty() || !may_start(queue) || (queue.runner && queue.runner->has_started());
  };
  if (!awaited.empty() && std::ranges::all_of(awaited, is_unfinished) &&
      std::ranges::all_of(queues_, is_known)) {
    job_.log.set_blocked(last_region_);
  } else {
    job_.log.clear_blocked();
  }
}

}  // namespace gradkeel::client
