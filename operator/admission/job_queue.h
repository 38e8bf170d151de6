// The unfinished GPU jobs, with the latest plan for each. Reconcile threads report a job's state and get its
// admission, and the admission thread plans again. Any thread may call it. It reads no clock.
//
// An admission is entered here before it is written to the job's status, so it counts even while that write
// is in flight or its answer is lost. It ends only once the status says so. A new operator plans nothing
// until every job has been reported, and takes those whose status says so as admitted.
#pragma once

#include <deque>
#include <functional>
#include <mutex>

#include "operator/admission/plan.h"

namespace gradkeel::control {

struct PriorityClass {
  std::string name;
  int value = 0;
  bool may_preempt = true;
  bool is_default = false;

  bool operator==(const PriorityClass&) const = default;
};

PriorityClass summarize_priority_class(const Json& object);

struct JobReport {
  QueuedJob job;            // may_make_pods says whether its stored status is admitted
  std::string source;       // changes whenever its request may have
  bool is_refused = false;  // an admitted pod has been turned down, or is not to be made yet
};

class JobQueue {
 public:
  // `on_change` is called, under the queue's lock, whenever a new plan is due.
  explicit JobQueue(std::function<void()> on_change) : on_change_(std::move(on_change)) {}

  // For the jobs that exist at the start. Nothing is planned until each has been seen.
  void expect(const std::string& key);
  // For each new job, in the order of the watch. Several threads report jobs, so one could overtake another.
  // Therefore no job with a later sequence is planned until this one has been seen.
  void note_arrival(const std::string& key, const std::string& uid, int64_t version);
  void note_seen(const std::string& key);

  // The version that the job arrived with, which the operator's own writes do not change.
  std::optional<int64_t> arrival_of(const std::string& key) const;

  // The last that was reported with this `source`, or null.
  std::shared_ptr<const GpuRequest> known_request(const std::string& key, const std::string& source) const;

  // Empty until the job has been planned. An admission that the report outdates delays the job's pods.
  std::optional<Admission> update(JobReport report);
  void remove(const std::string& key);

  // Returns the keys of the jobs that must act on the new plan. `uses` is called under the lock: a job's pods
  // appear there before its admission ends, so its GPUs never look free in between.
  std::vector<std::string> replan(const Cluster& cluster, const std::vector<PriorityClass>& classes,
                                  const std::function<std::vector<GpuUse>()>& uses, Time now);

  // Jobs that have only their message or place to store. The first list is of those that have none yet or are
  // near the front.
  std::vector<std::string> take_outdated(size_t prompt, size_t others);
  bool has_outdated() const;
  void outdate_waiting_jobs();

  // Whether a plan could change with the time alone.
  bool depends_on_time() const;

 private:
  struct Entry : JobReport {
    bool is_planned = false;
    bool awaits_plan = false;
    bool is_listed = false;  // among the outdated
    std::optional<Time> unplaced_since;
  };

  struct Arrival {
    std::string uid;  // a job may be deleted and made again before it is reconciled
    int64_t version = 0;
  };

  void list_outdated(Entry& entry, bool is_prompt);

  const std::function<void()> on_change_;
  mutable std::mutex mutex_;
  std::map<std::string, Entry> entries_;
  std::set<std::string> expected_;
  std::map<std::string, Arrival> arrivals_;
  std::set<std::string> unseen_;   // among the arrivals
  bool waits_for_unseen_ = false;  // the last plan left out a job because of them
  std::deque<std::string> prompt_;
  std::deque<std::string> outdated_;
  bool depends_on_time_ = false;
};

}  // namespace gradkeel::control
