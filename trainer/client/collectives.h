// The queues of a rank's collectives. Each runs its calls one at a time through a region of its own, and
// waits for no other queue, so that groups are independent.
//
// Any thread may submit and wait. A thread that waits runs its call's queue itself, which saves a thread
// switch; when none does, that queue's background thread runs it. One lock guards all queues, and is never
// held while a call runs or an answer from the sidecar is awaited.
//
// What holds:
// - A group's calls start in the order submitted, and each only after the one before has left its queue.
// - A group with no unfinished call takes the first empty queue. So a program that uses one group at a time
//   has one queue. Groups share one only when kMaxRegions are in use.
// - A GPU rank's first queue is for the groups that have used the GPU, and only for those: the device needs
//   one order. Only a failure of the job interrupts it.
// - A call may have to follow calls in other queues. Those were submitted earlier, so this makes no cycle.
// - At most one thread runs a queue at a time, and only that thread replaces its runner.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <thread>

#include "common/ipc/messages.h"
#include "trainer/client/call_runner.h"

namespace gradkeel::client {

class Collectives {
 public:
  // What it needs of the Client. The functions may be called from any thread.
  struct Job {
    const Region& region;  // the first
    CallLogWriter& log;    // in it
    const Failure& failure;
    bool has_gpu = false;
    std::function<Message(const Request&)> request;
    std::function<void(const std::string& reason)> fail;  // must set `failure`
  };

  // Throws ThreadError, and so does submit().
  explicit Collectives(Job job);

  // With `will_wait` no background thread is woken, since the caller is about to run the queue.
  void submit(std::shared_ptr<Work> work, bool will_wait);
  void wait(const Work& work, Deadline deadline);

  // Fails the calls of a group that has been marked as failed.
  void fail_group(uint64_t id);

  // Says that the process can do nothing until one of these calls ends, or with none that it can. The monitor
  // is told only if they are all unfinished, and the next submission or the end of any call takes it back.
  void set_blocked(std::span<const Work* const> awaited);

  // Waits for all that has been submitted.
  void drain();

 private:
  struct Queue {
    std::deque<std::shared_ptr<Work>> works;
    bool is_running = false;
    std::condition_variable_any needs_thread;  // its oldest call may start, and no thread is running it
    std::condition_variable changed;           // for the threads that wait for its calls
    std::unique_ptr<CallRunner> runner;        // null until it is first needed
    std::jthread thread;
  };
  using Lock = std::unique_lock<std::mutex>;

  void add_queue();
  size_t choose_queue(const Work& work);
  void find_calls_to_follow(Work& work);
  bool is_on_gpu_queue(const Work& work) const { return job_.has_gpu && work.queue == 0; }
  bool must_fail(const Work& work) const;
  bool may_start(const Queue& queue) const;
  void run_until(Lock& lock, Queue& queue, const std::function<bool()>& done, Deadline deadline);
  void run_in_background(Queue& queue, const std::stop_token& stop);
  void run_oldest(Lock& lock, Queue& queue, Deadline deadline);
  void replace_runner(Lock& lock, Queue& queue);
  void finish_oldest(Queue& queue, Work::State state);
  void wake(Queue& queue);
  void interrupt_all();
  void note_blocked(std::span<const Work* const> awaited);
  bool has_only_waiting_threads() const;

  const Job job_;

  std::mutex mutex_;
  uint64_t calls_ = 0;
  uint64_t last_region_ = 0;
  std::vector<const Work*> long_waits_;  // one for each thread that is in a long wait with no deadline
  std::deque<Queue> queues_;

  std::mutex opening_mutex_;  // regions are opened in the order of their numbers
  std::stop_callback<std::function<void()>> on_failure_;
};

}  // namespace gradkeel::client
