// The reconcile loop. Watcher threads fill the caches and queue the keys of jobs. Eight reconcile threads
// take keys, gather a job's state, call decide() and apply the result; no two work on one job at a time. A
// new status is stored before any pod is stopped or deleted. The main thread makes a Controller once it holds
// the lease, and destroying it joins every thread.
#pragma once

#include <list>
#include <memory>
#include <thread>

#include "operator/admission/host_ports.h"
#include "operator/admission/retry_order.h"
#include "operator/controller/children.h"
#include "operator/controller/gpu_allocator.h"
#include "operator/controller/metrics.h"
#include "operator/controller/pod_events.h"
#include "operator/controller/sidecar_questions.h"
#include "operator/controller/spec_warnings.h"
#include "operator/kube/events.h"
#include "operator/kube/watcher.h"
#include "operator/kube/work_queue.h"

namespace gradkeel::control {

class Controller {
 public:
  Controller(kube::Client& client, const Settings& settings, kube::WorkQueue& queue, Metrics& metrics);

  bool synced() const;

 private:
  // Kept as JSON text, which takes a tenth of the memory of parsed JSON.
  struct StoredJob {
    std::string key;
    std::string uid;
    std::string text;
    int64_t version = 0;
    bool is_new = false;  // no operator has given it a phase yet
  };

  struct Outcome {
    bool blocked = false;  // to be tried again after a pause
    std::optional<Time> next_reconcile;
  };

  static StoredJob summarize_job(const Json& object);

  void work(const std::stop_token& stop);
  void restore(const Json& job);
  Outcome reconcile(const std::string& key);
  std::unique_ptr<render::ResolvedJob> prepare(const std::shared_ptr<const Json>& job, Observed& observed);
  void poll_sidecars(const std::string& key, Observed& observed);
  void release(const std::string& key);
  void store_status(const Json& job, const Status& before, const Decision& decision);
  void record_event(const Json& job, kube::EventType type, std::string_view reason,
                    const std::string& message);

  kube::Client& client_;
  const Settings& settings_;
  kube::WorkQueue& queue_;
  Metrics& metrics_;
  kube::EventRecorder events_;
  SpecWarnings spec_warnings_;
  kube::Cache<StoredJob> jobs_;
  kube::Cache<Child> services_;
  kube::Cache<Pod> pods_;
  GpuAllocator allocator_;
  Children children_;
  RetryOrder retry_order_;
  HostPorts ports_;
  PodEvents pod_events_;
  SidecarPoller<TrainingObservation> training_;
  SidecarPoller<CoordinatorObservation> coordinators_;
  std::once_flag restored_;
  std::list<kube::Watcher> watchers_;  // the last is the pods'
  std::vector<std::jthread> workers_;
};

}  // namespace gradkeel::control
