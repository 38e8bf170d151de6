#include "operator/controller/gpu_allocator.h"

#include <nlohmann/json.hpp>

#include "common/text/text.h"
#include "operator/decide/admission.h"
#include "operator/layout/assign.h"

namespace gradkeel::control {
namespace {

constexpr kube::Resource kNodes{"/api/v1", "nodes"};
constexpr kube::Resource kQuotas{"/api/v1", "resourcequotas"};
constexpr kube::Resource kClasses{"/apis/resource.k8s.io/v1", "deviceclasses", true};
constexpr kube::Resource kSlices{"/apis/resource.k8s.io/v1", "resourceslices", true};
constexpr kube::Resource kPriorityClasses{"/apis/scheduling.k8s.io/v1", "priorityclasses"};

// A pod that has not ended so long after its grace period may never end.
constexpr Seconds kOverdueAfter = 1min;
constexpr size_t kMostFiltersKept = 4096;

Time wall_time() { return std::chrono::floor<Seconds>(kube::WallClock::now()); }

std::string key_of(const api::TrainingJob& job) { return cat(job.name_space, '/', job.name); }

// Under auto, a job may have got DRA while no node offered GPUs at all, as when a pool was scaled to zero.
bool should_leave_dra(const render::ResolvedJob& resolved, const Observed& observed, const Cluster& cluster) {
  const std::optional<Assignment>& stored = observed.status.gpus;
  if (!stored || stored->allocation != GpuAllocation::kDra ||
      std::ranges::any_of(observed.pods, [](const Pod& pod) { return !pod.node.empty() && !pod.ended; }))
    return false;
  return std::get<GpuAllocation>(choose_allocation(resolved, cluster, {})) == GpuAllocation::kDevicePlugin;
}

}  // namespace

GpuAllocator::GpuAllocator(kube::Client& client, std::optional<GpuAllocation> configured,
                           const std::string& name_space, const kube::Cache<Pod>& pods,
                           kube::WorkQueue& queue)
    : configured_(configured),
      pods_(pods),
      queue_(queue),
      jobs_([this] { loop_.note_change(); }),
      nodes_([](const Json& node) { return WatchedNode{summarize_node(node), summarize_traits(node)}; },
             [this](const Node& node) {
               wake_jobs_on(node.name);
               if (!configured_ && node.plugin_gpus > 0) jobs_.outdate_waiting_jobs();
               note_cluster_change();
             }),
      priority_classes_(summarize_priority_class, [this](const PriorityClass&) { loop_.note_change(); }),
      foreign_pods_([this] { loop_.note_change(); }),
      classes_(summarize_child,
               [this](const Child&) {
                 jobs_.outdate_waiting_jobs();
                 note_cluster_change();
               }),
      quotas_(summarize_quota,
              [this](const GpuQuota& quota) {
                if (quota.limits_plugin_gpus || quota.limits_dra_gpus) jobs_.outdate_waiting_jobs();
                wake_waiting_jobs();
              }),
      slices_(summarize_slice,
              [this](const Slice& slice) {
                if (!slice.node.empty()) jobs_.outdate_waiting_jobs();
                note_cluster_change();
              }),
      claims_(summarize_claim,
              [this](const Claim& claim) {
                queue_.add(claim.owner_key);
                wake_waiting_jobs();
                loop_.note_change();
              }),
      discovery_([this](const std::string& key) {
        queue_.add(key);
        wake_waiting_jobs();
      }),
      loop_(jobs_, queue, [this] { return replan(); }) {
  watchers_.emplace_back(client, kNodes, "", nodes_);
  watchers_.emplace_back(client, kPriorityClasses, "", priority_classes_);
  if (configured.value_or(GpuAllocation::kDevicePlugin) == GpuAllocation::kDevicePlugin)
    watchers_.emplace_back(client, kube::kPods, cat('!', render::kJobLabel), foreign_pods_, name_space);
  if (configured.value_or(GpuAllocation::kDra) != GpuAllocation::kDra) return;
  if (!configured) watchers_.emplace_back(client, kQuotas, "", quotas_, name_space);
  watchers_.emplace_back(client, kClasses, "", classes_);
  watchers_.emplace_back(client, kSlices, "", slices_);
  watchers_.emplace_back(client, kClaims, "", claims_, name_space);
}

bool GpuAllocator::synced() const { return std::ranges::all_of(watchers_, &kube::Watcher::synced); }

void GpuAllocator::allocate(render::ResolvedJob& resolved, Time created, Observed& observed) {
  const api::TrainingJob& job = resolved.job;
  const std::string key = key_of(job);
  GpuObservation& gpus = observed.gpus;
  if (job.uses_gpus()) discovery_.keep_only(key, observed.pods);
  // Before anything is read, so that no change goes unnoticed.
  set_waiting(key, true);
  if (observed.status.has_gpus() && !configured_ && should_leave_dra(resolved, observed, *cluster())) {
    gpus.assignment = Assignment{GpuAllocation::kDevicePlugin};
    return jobs_.remove(key);
  }
  if (observed.status.has_gpus()) {
    gpus.assignment = observed.status.gpus;
  } else if (job.uses_gpus()) {
    find_assignment(resolved, observed);
  }
  const bool needs_admission = gpus.assignment && needs_reservation(job, observed.pods);
  set_foreign(key,
              !needs_admission && (gpus.assignment || std::ranges::any_of(observed.pods, &Pod::plugin_gpus)));
  if (needs_admission) {
    ask_for_admission(resolved, created, observed);
  } else {
    jobs_.remove(key);
    if (gpus.assignment) gpus.assignment->reserved = true;
  }
  if (job.uses_gpus() && !observed.status.has_gpus()) return set_waiting(key, !gpus.assignment);
  const PodsByWorker pods = by_worker(resolved, observed.pods);
  const auto unscheduled = std::ranges::find_if(pods, [](const Pod* pod) {
    return pod != nullptr && pod->node.empty() && pod->obstacle && !pod->gated;
  });
  if (unscheduled == pods.end() || gpus.wait_message) {
    set_waiting(key, false);
  } else {
    gpus.wait_message = explain_unscheduled(resolved, static_cast<int>(unscheduled - pods.begin()));
  }
  if (job.uses_gpus()) find_gpus(resolved, pods, observed);
}

void GpuAllocator::find_assignment(const render::ResolvedJob& resolved, Observed& observed) const {
  const bool has_class = classes_.find(cat('/', kGpuDriver)).has_value();
  std::optional<Assignment>& assignment = observed.gpus.assignment = observed.status.gpus;
  // The administrator may have changed the chart while the job waited.
  if (assignment && assignment->allocation != configured_.value_or(GpuAllocation::kDra)) assignment.reset();
  const std::shared_ptr<const Cluster> nodes = cluster();
  // Under auto, the nodes and quotas may have changed since. A new quota stops no job that has had pods.
  if (assignment && !configured_ && assignment->named.empty() &&
      (observed.status.attempt == 0 || should_leave_dra(resolved, observed, *nodes)))
    assignment.reset();
  const Inventory& listed = nodes->inventory();
  if (assignment) assignment = refreshed(*assignment, resolved.job, resolved.layout, listed);
  if (assignment) return;
  if (configured_ == GpuAllocation::kDra && !has_class) {
    observed.gpus.wait_message = cat("gpuAllocation is dra, but there is no DeviceClass ", kGpuDriver,
                                     "; it needs Kubernetes 1.34 and NVIDIA's DRA driver");
    return;
  }
  try {
    std::variant<GpuAllocation, std::string> choice = configured_.value_or(GpuAllocation::kDevicePlugin);
    if (!configured_ && has_class)
      choice = choose_allocation(resolved, *nodes, quotas_.with_prefix(resolved.job.name_space + '/'));
    if (const auto* why = std::get_if<std::string>(&choice)) {
      observed.gpus.wait_message = *why;
      return;
    }
    assignment = assign(resolved.job, resolved.layout, std::get<GpuAllocation>(choice), listed);
  } catch (const Json::exception& error) {
    observed.refusal = {
        true, cat("spec.template: a field is not of the type that a pod has there: ", error.what())};
  } catch (const InvalidInput& error) {
    observed.refusal = {true, error.what()};
  } catch (const NotListedYet& error) {
    observed.gpus.wait_message = error.what();
  }
}

void GpuAllocator::ask_for_admission(render::ResolvedJob& resolved, Time created, Observed& observed) {
  const Json& source = *resolved.job.source;
  GpuObservation& gpus = observed.gpus;
  gpus.sequence =
      jobs_.arrival_of(key_of(resolved.job)).value_or(static_cast<int64_t>(kube::version_of(source)));
  JobReport report = report_of(resolved, created, observed);
  // Rendering a pod for each entry costs more than the rest of a reconcile.
  gpus.assignment->reserved = false;
  report.source = cat(stable_hash(
      to_text({resolved.job.uid, at(source, {"metadata", "generation"}), at(source, {"metadata", "labels"}),
               at(source, {"status", "badNodes"}), write_assignment(*gpus.assignment)})));
  report.job.request = jobs_.known_request(report.job.holder.key, report.source);
  if (!report.job.request) {
    render::ResolvedJob assigned = resolved;
    if (!observed.status.has_gpus()) assigned.gpus = gpus.assignment;
    try {
      report.job.request = std::make_shared<const GpuRequest>(request_of(std::move(assigned)));
    } catch (const Json::exception& error) {
      observed.refusal = {
          true, cat("spec.template: a field is not of the type that a pod has there: ", error.what())};
      return;
    }
  }
  // The pods of a job that Kueue has admitted exist already, and wait behind their gate.
  const bool is_gated = !report.job.request->is_ordered;
  if (is_gated) report.job.may_make_pods = false;
  gpus.admission = jobs_.update(std::move(report));
  gpus.is_undecided = !gpus.admission;
  if (const std::optional<Admission> admission =
          is_gated ? std::exchange(gpus.admission, {}) : std::nullopt) {
    gpus.assignment->reserved = true;
    gpus.may_ungate = admission->state == Admission::State::kAdmitted && !admission->delays_pods;
    if (!admission->message.empty()) gpus.wait_message = admission->message;
  }
  if (!gpus.admission) return;
  gpus.assignment->reserved = allows_pods(*gpus.admission);
  if (!gpus.admission->message.empty()) gpus.wait_message = gpus.admission->message;
  if (observed.status.has_gpus())
    resolved.exclusions = exclusions_of(resolved, observed.pods, *gpus.admission);
}

std::vector<std::string> GpuAllocator::replan() {
  if (cluster()->filters_kept() > kMostFiltersKept) ++cluster_version_;
  const std::shared_ptr<const Cluster> nodes = cluster();
  return jobs_.replan(*nodes, priority_classes_.with_prefix(""), [&] { return in_use(*nodes); }, wall_time());
}

std::optional<std::string> GpuAllocator::explain_unscheduled(const render::ResolvedJob& resolved,
                                                             int worker) const {
  const api::Worker& requested = resolved.layout.workers[worker];
  const std::shared_ptr<const Cluster> nodes = cluster();
  const GpuAllocation allocation = resolved.allocation_of(worker).value_or(GpuAllocation::kDra);
  std::optional<std::string> why = why_no_node_fits(requested, allocation, nodes->inventory());
  if (why || !requested.uses_gpus()) return why;
  const WorkerGpus* named = resolved.named_gpus(worker);
  const std::vector<GpuUse> uses = in_use(*nodes);
  const GpuConflicts conflicts = find_conflicts({named == nullptr ? WorkerGpus{requested.node} : *named},
                                                {uses.begin(), uses.end()}, resolved.job.uid);
  if (conflicts.empty()) return std::nullopt;
  return describe_conflicts(conflicts, resolved.job.name_space);
}

void GpuAllocator::find_gpus(const render::ResolvedJob& resolved, const PodsByWorker& pods,
                             Observed& observed) {
  const RankMap& ranks = resolved.layout.ranks;
  const std::vector<RankStatus>& known = observed.status.ranks;
  const auto is_known = [&](const Pod& pod) {
    const auto rank = std::ranges::find(known, pod.name, &RankStatus::pod);
    return rank != known.end() && !rank->gpu.uuid.empty();
  };
  // In place, a pod without a node takes no ranks.
  const bool in_place = resolved.job.restarts_in_place;
  for (int worker = 0, seen = 0; worker < ranks.workers() && seen < kMaxRanksListed; ++worker) {
    const std::optional<GpuAllocation> allocation = resolved.allocation_of(worker);
    const Pod* pod = pods[worker];
    if (!in_place || (pod != nullptr && !pod->node.empty())) seen += ranks.ranks_of(worker);
    if (!allocation || pod == nullptr || pod->node.empty()) continue;
    if (allocation == GpuAllocation::kDra) {
      if (resolved.named_gpus(worker) != nullptr || is_known(*pod)) continue;
      const std::string& name = pod->generated_claim.empty() ? pod->name : pod->generated_claim;
      const Claim claim = claims_.find(cat(resolved.job.name_space, '/', name)).value_or(Claim{});
      // Ranks take them in PCI order, which only a listing with indices is sure to be in.
      if (std::vector<Gpu> gpus = holding_of(claim, *cluster()).gpus;
          std::ssize(gpus) == ranks.ranks_of(worker) && gpus.front().index) {
        observed.gpus.found[worker] = std::move(gpus);
        continue;
      }
    }
    discovery_.ask(*pod, in_place ? std::nullopt : std::optional(ranks.first_rank(worker)),
                   ranks.ranks_of(worker));
    observed.gpus.found[worker] = discovery_.answer(*pod);
  }
}

void GpuAllocator::release(const std::string& key) {
  set_waiting(key, false);
  discovery_.keep_only(key, {});
  set_foreign(key, false);
  jobs_.remove(key);
}

void GpuAllocator::note_change(const Pod& pod) {
  if (pod.held.gpus.empty() && pod.plugin_gpus == 0) return;
  wake_waiting_jobs();
  loop_.note_change();
}

void GpuAllocator::note_cluster_change() {
  ++cluster_version_;
  wake_waiting_jobs();
  loop_.note_change();
}

void GpuAllocator::set_foreign(const std::string& key, bool is_foreign) {
  const std::scoped_lock lock(mutex_);
  if (is_foreign ? foreign_.insert(key).second : foreign_.erase(key) > 0) loop_.note_change();
}

void GpuAllocator::set_waiting(const std::string& key, bool waiting) {
  const std::scoped_lock lock(mutex_);
  if (waiting) {
    waiting_.insert(key);
  } else {
    waiting_.erase(key);
  }
}

void GpuAllocator::wake_waiting_jobs() {
  const std::scoped_lock lock(mutex_);
  for (const std::string& key : waiting_) queue_.add(key);
}

void GpuAllocator::wake_jobs_on(const std::string& node) {
  pods_.for_each("", [&](const Pod& pod) {
    if (pod.node == node && !pod.ended) queue_.add(pod.owner_key);
  });
}

std::set<std::string> GpuAllocator::lost_nodes(const std::vector<Pod>& pods) const {
  std::set<std::string> lost;
  for (const Pod& pod : pods) {
    if (!pod.ended && !pod.node.empty() &&
        nodes_.find('/' + pod.node).value_or(WatchedNode{{.lost = true}}).lost)
      lost.insert(pod.node);
  }
  return lost;
}

// Only the admission thread asks it for a pod's nodes. Others read its inventory.
std::shared_ptr<const Cluster> GpuAllocator::cluster() const {
  const std::scoped_lock lock(cluster_mutex_);
  if (const uint64_t version = cluster_version_; !cluster_ || version != built_version_) {
    std::vector<Node> nodes;
    std::vector<NodeTraits> traits;
    nodes_.for_each("", [&](const WatchedNode& node) {
      nodes.push_back(static_cast<const Node&>(node));
      traits.push_back(node.traits);
    });
    cluster_ =
        std::make_shared<const Cluster>(std::move(traits), take_inventory(nodes, slices_.with_prefix("")));
    built_version_ = version;
  }
  return cluster_;
}

std::vector<GpuUse> GpuAllocator::in_use(const Cluster& nodes) const {
  std::unique_lock lock(mutex_);
  const std::set<std::string> foreign_jobs = foreign_;
  lock.unlock();
  const Time overdue = wall_time() - kOverdueAfter;
  std::vector<GpuUse> uses;
  std::map<std::string, GpuUse> users;  // by the key of a job's pod: all of a claim's use but its GPUs
  pods_.for_each("", [&](const Pod& pod) {
    // The pods of a job that was deleted without them have no owner, and still hold their GPUs.
    GpuUse use{{{}, {pod.owner_key, pod.owner_uid.empty() ? pod.uid : pod.owner_uid}}, pod.name};
    use.is_foreign =
        !pod.ended && (pod.deletion_deadline ? pod.deletion_deadline < overdue
                                             : pod.owner_uid.empty() || foreign_jobs.contains(pod.owner_key));
    if (pod.held.gpus.empty() && pod.plugin_gpus == 0) {
      users.emplace(cat(namespace_of(use.holder), '/', pod.name), std::move(use));
    } else if (!pod.ended && (!pod.node.empty() || !pod.held.gpus.empty())) {
      static_cast<WorkerGpus&>(use) =
          pod.held.gpus.empty() ? WorkerGpus{pod.node, discovery_.answer(pod)} : pod.held;
      use.unnamed = std::max(pod.plugin_gpus - static_cast<int>(use.gpus.size()), 0);
      uses.push_back(std::move(use));
    }
  });
  claims_.for_each("", [&](const Claim& claim) {
    if (claim.devices.empty()) return;
    GpuUse& use =
        uses.emplace_back(GpuUse{holding_of(claim, nodes), claim.pod.empty() ? claim.name : claim.pod});
    use.is_foreign = claim.owner_uid.empty() && claim.deletion_deadline.value_or(Time()) < overdue;
    if (const auto user = users.find(cat(namespace_of(use.holder), '/', use.pod)); user != users.end()) {
      use.holder = user->second.holder;
      use.is_foreign = user->second.is_foreign;
    }
  });
  for (const ForeignPod& pod : foreign_pods_.all()) {
    const bool stays = pod.deletion_deadline.value_or(Time()) < overdue;
    uses.push_back({{{pod.node}, {pod.key, "", true}, pod.gpus},
                    "",
                    stays,
                    pod.deletion_deadline ? std::nullopt : std::optional(pod.priority)});
  }
  return uses;
}

}  // namespace gradkeel::control
