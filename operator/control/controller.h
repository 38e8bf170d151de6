#pragma once

#include <list>
#include <memory>
#include <thread>

#include "operator/control/allocator.h"
#include "operator/kube/events.h"
#include "operator/kube/watcher.h"
#include "operator/kube/work_queue.h"

namespace gradkeel::control {

// Watches TrainingJobs and their children, and applies what decide() says, until it is destroyed.
class Controller {
 public:
  Controller(kube::Client& client, const Json& sidecar_defaults, std::optional<GpuAllocation> allocation);

  bool synced() const;

 private:
  using Job = std::shared_ptr<const Json>;

  void work(const std::stop_token& stop);
  bool reconcile(const std::string& key);
  void observe(const Json& job, Observed& observed) const;
  std::optional<Refusal> create_children(const render::Blueprint& blueprint, const Decision& decision);
  template <typename T>
  void create(const kube::Resource& resource, const Json& object, const std::string& owner_uid,
              kube::Cache<T>& cache);
  void publish(const Json& job, const Status& status);
  void end_pods(const std::string& name_space, const Decision& decision);

  kube::Client& client_;
  const Json& sidecar_defaults_;
  kube::EventRecorder events_;
  kube::WorkQueue queue_;
  kube::Cache<Job> jobs_;
  kube::Cache<Child> services_;
  kube::Cache<Pod> pods_;
  Allocator allocator_;
  std::once_flag restored_;
  std::list<kube::Watcher> watchers_;
  std::vector<std::jthread> workers_;
};

}  // namespace gradkeel::control
