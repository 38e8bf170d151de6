// Watches nodes, ResourceSlices, claims, PriorityClasses and foreign pods on threads of its own, and settles
// which job has which GPUs, by way of a JobQueue. It also knows which nodes are lost. Any reconcile thread
// may call it, but only one at a time for a given job. A job is queued again whenever its admission changes.
#pragma once

#include <list>
#include <set>

#include "operator/admission/allocation_choice.h"
#include "operator/controller/admission_loop.h"
#include "operator/controller/foreign_pods.h"
#include "operator/controller/gpu_discovery.h"
#include "operator/decide/decide.h"
#include "operator/kube/watcher.h"

namespace gradkeel::control {

inline constexpr kube::Resource kClaims{"/apis/resource.k8s.io/v1", "resourceclaims", true};

class GpuAllocator {
 public:
  // With no `configured` allocation, choose_allocation() picks one for each job. An empty namespace
  // is all.
  GpuAllocator(kube::Client& client, std::optional<GpuAllocation> configured, const std::string& name_space,
               const kube::Cache<Pod>& pods, kube::WorkQueue& queue);

  bool synced() const;

  // Every unfinished job is to be expected before the first allocate(). None is admitted until each has been
  // seen, which is once it has been passed to allocate() or release(), or has been found to be invalid.
  // A job that arrives later keeps only those after it waiting until it has been seen.
  void expect(const std::string& key) { jobs_.expect(key); }
  void note_arrival(const std::string& key, const std::string& uid, int64_t version) {
    jobs_.note_arrival(key, uid, version);
  }
  void note_seen(const std::string& key) { jobs_.note_seen(key); }

  // Fills in observed.gpus, or a refusal, and the nodes that the job's new pods must keep off.
  void allocate(render::ResolvedJob& resolved, Time created, Observed& observed);

  // The job under this key has finished or gone, or wants nothing for now. What its pods still hold stays
  // taken until they end.
  void release(const std::string& key);

  // The cache of pods may call it.
  void note_change(const Pod& pod);

  // The nodes, of pods that have not ended, that are gone or not ready.
  std::set<std::string> lost_nodes(const std::vector<Pod>& pods) const;

  kube::Cache<Claim>& claims() { return claims_; }

 private:
  struct WatchedNode : Node {
    NodeTraits traits;

    bool operator==(const WatchedNode&) const = default;
  };

  void note_cluster_change();
  std::shared_ptr<const Cluster> cluster() const;
  std::vector<GpuUse> in_use(const Cluster& nodes) const;
  std::vector<std::string> replan();
  void wake_jobs_on(const std::string& node);
  void wake_waiting_jobs();
  void set_waiting(const std::string& key, bool waiting);
  void set_foreign(const std::string& key, bool is_foreign);
  void find_assignment(const render::ResolvedJob& resolved, Observed& observed) const;
  void ask_for_admission(render::ResolvedJob& resolved, Time created, Observed& observed);
  std::optional<std::string> explain_unscheduled(const render::ResolvedJob& resolved, int worker) const;
  void find_gpus(const render::ResolvedJob& resolved, const PodsByWorker& pods, Observed& observed);

  const std::optional<GpuAllocation> configured_;
  const kube::Cache<Pod>& pods_;
  kube::WorkQueue& queue_;
  mutable std::mutex mutex_;       // of the next two
  std::set<std::string> waiting_;  // jobs that wait for something other than admission
  std::set<std::string> foreign_;  // jobs whose GPUs admission does not hand out
  std::atomic<uint64_t> cluster_version_ = 0;
  mutable std::mutex cluster_mutex_;
  mutable std::shared_ptr<const Cluster> cluster_;
  mutable uint64_t built_version_ = 0;
  JobQueue jobs_;
  kube::Cache<WatchedNode> nodes_;
  kube::Cache<PriorityClass> priority_classes_;
  ForeignPods foreign_pods_;
  kube::Cache<Child> classes_;
  kube::Cache<GpuQuota> quotas_;
  kube::Cache<Slice> slices_;
  kube::Cache<Claim> claims_;
  GpuDiscovery discovery_;
  AdmissionLoop loop_;
  std::list<kube::Watcher> watchers_;
};

}  // namespace gradkeel::control
