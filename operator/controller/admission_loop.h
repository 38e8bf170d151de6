// The admission thread. It plans again whenever it is told of a change, once for any number of them, and
// queues the jobs whose admission has changed. Jobs that have only a new place or message to store are queued
// a few at a time and while the reconcile threads are idle, so they neither delay a job whose turn has come
// nor flood the API server. Any thread may call it.
#pragma once

#include <condition_variable>
#include <thread>

#include "operator/admission/job_queue.h"
#include "operator/kube/work_queue.h"

namespace gradkeel::control {

class AdmissionLoop {
 public:
  // Calls JobQueue::replan() with the cluster's present state, and returns what that does.
  using Replan = std::function<std::vector<std::string>()>;

  AdmissionLoop(JobQueue& jobs, kube::WorkQueue& queue, Replan replan);

  // It takes only a lock of its own, so a cache may call it.
  void note_change();

 private:
  void run(const std::stop_token& stop);

  JobQueue& jobs_;
  kube::WorkQueue& queue_;
  const Replan replan_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  bool is_due_ = false;
  std::jthread thread_;
};

}  // namespace gradkeel::control
