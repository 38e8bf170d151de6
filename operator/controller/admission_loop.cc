#include "operator/controller/admission_loop.h"

#include "common/log/log.h"

namespace gradkeel::control {
namespace {

constexpr auto kReplanPeriod = 2s;
constexpr auto kStatusPeriod = 50ms;
constexpr size_t kPromptStatuses = 8;  // in each period
constexpr size_t kOtherStatuses = 1;

}  // namespace

AdmissionLoop::AdmissionLoop(JobQueue& jobs, kube::WorkQueue& queue, Replan replan)
    : jobs_(jobs),
      queue_(queue),
      replan_(std::move(replan)),
      thread_([this](const std::stop_token& stop) { run(stop); }) {}

void AdmissionLoop::note_change() {
  const std::scoped_lock lock(mutex_);
  is_due_ = true;
  changed_.notify_one();
}

void AdmissionLoop::run(const std::stop_token& stop) {
  Deadline next_plan = kNever;
  Deadline next_statuses = Clock::now();
  while (!stop.stop_requested()) {
    const Deadline until = std::min(next_plan, jobs_.has_outdated() ? next_statuses : kNever);
    std::unique_lock lock(mutex_);
    changed_.wait_until(lock, stop, until, [&] { return is_due_; });
    const bool is_due = std::exchange(is_due_, false);
    lock.unlock();
    const Clock::time_point began = Clock::now();
    if (is_due || began >= next_plan) {
      next_plan = began + kReplanPeriod;
      try {
        for (const std::string& key : replan_()) queue_.add(key);
        if (!jobs_.depends_on_time()) next_plan = kNever;
      } catch (const std::exception& error) {
        log::warning("admitting jobs: ", error.what());
      }
      // A plan holds the lock that reconcile threads need, so they get as much time again.
      sleep_for(stop, Clock::now() - began);
    }
    if (began < next_statuses) continue;
    next_statuses = began + kStatusPeriod;
    if (queue_.depth() > 0) continue;
    for (const std::string& key : jobs_.take_outdated(kPromptStatuses, kOtherStatuses)) queue_.add(key);
  }
}

}  // namespace gradkeel::control
