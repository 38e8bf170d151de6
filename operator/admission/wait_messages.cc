#include "operator/admission/wait_messages.h"

#include "common/text/text.h"
#include "operator/layout/assign.h"

namespace gradkeel::control {
namespace {

constexpr size_t kNodesDescribed = 4;

std::string count_of(int count, std::string_view noun) {
  return cat(count, ' ', noun, count == 1 ? "" : "s");
}

std::string pods_with_gpus(int pods, const PodGroup& group) {
  return cat(count_of(pods, "pod"), " with ", count_of(group.gpus, "GPU"));
}

std::string why_too_small(const PlannedJob& job, const Cluster& cluster) {
  const std::vector<int> missing = job.missing_pods();
  const auto short_group = std::ranges::find_if(job.never_fit, [](int pods) { return pods > 0; });
  const auto number = short_group - job.never_fit.begin();
  const PodGroup& group = job.groups()[number];
  const api::Worker worker{.gpu_count = group.named.empty() ? group.gpus : 0, .node = group.node};
  if (auto why = why_no_node_fits(worker, job.allocation(), cluster.inventory())) return *std::move(why);
  std::vector<std::string> parts;
  if (group.node.empty()) {
    parts.push_back(cat("the cluster is too small: the job needs ", pods_with_gpus(missing[number], group),
                        group.one_per_node ? ", each on a node of its own" : "",
                        ", and the nodes that it may use hold ", missing[number] - *short_group));
  }
  for (int node = 0; node < cluster.size() && parts.size() <= kNodesDescribed; ++node) {
    if (group.node.empty() ? cluster.capacity(node, job.allocation()) < group.gpus
                           : cluster.name(node) != group.node)
      continue;
    if (!std::ranges::binary_search(*job.nodes[number], node)) {
      if (const std::string why = cluster.why_not(node, group.filter); !why.empty())
        parts.push_back(cat("node ", cluster.name(node), ' ', why));
    }
  }
  return parts.empty() ? cat("node ", group.node, " offers too few GPUs") : join(parts, "; ");
}

std::string why_waiting(const PlannedJob& job, const GpuPool& pool) {
  using Wait = PlannedJob::Wait;
  const std::string name_space = namespace_of(job.input->holder);
  std::vector<int> missing = job.missing_pods();
  if (total_of(missing) == 0) {  // it would only grow
    missing = job.admitted_pods();
    for (size_t group = 0; group < missing.size(); ++group)
      missing[group] = job.groups()[group].max_pods - missing[group];
  }
  std::vector<std::string> needs;
  std::vector<WorkerGpus> wanted;
  std::set<int> nodes;
  const Holder* ahead = nullptr;
  for (size_t number = 0; number < missing.size(); ++number) {
    const PodGroup& group = job.groups()[number];
    if (missing[number] <= 0) continue;
    if (group.named.empty()) needs.push_back(pods_with_gpus(missing[number], group));
    wanted.push_back({group.node, group.named});
    for (const int node : *job.nodes[number]) {
      const GpuPool::Node& own = pool.node(node);
      if (pool.cluster.capacity(node, job.allocation()) < group.gpus) continue;
      if ((job.wait == Wait::kForeign ? own.foreign : own.used) > 0 &&
          (nodes.size() < kNodesDescribed || !group.named.empty()))
        nodes.insert(node);
      for (const Holding& awaited : own.awaited) {
        if (ahead == nullptr && shares_gpu(awaited.gpus, group.named) && awaited.holder != job.input->holder)
          ahead = &awaited.holder;
      }
      if (ahead == nullptr && own.first_waiter != nullptr && own.first_waiter != &job &&
          own.first_waiter->admission.position <
              (job.admission.position > 0 ? job.admission.position : INT_MAX) &&
          pool.free(node, job.allocation()) >= group.gpus)
        ahead = &own.first_waiter->input->holder;
    }
  }
  if (job.wait == Wait::kAhead) {
    return ahead == nullptr ? "those that are free are kept for jobs whose pods have yet to be scheduled"
                            : cat("those that are free are kept for ", name_for(*ahead, name_space),
                                  ", which is ahead in line");
  }
  std::vector<Holding> holdings;
  for (const int node : nodes) {
    for (const PoolUse* use : pool.node(node).uses) {
      if (job.wait == Wait::kForeign ? use->kind == PoolUse::Kind::kForeign
                                     : use->kind != PoolUse::Kind::kVoid)
        holdings.push_back(static_cast<const Holding&>(*use));
    }
  }
  std::vector<std::string> parts;
  if (!needs.empty()) {
    parts.push_back(cat("the job needs ", join(needs, " and "),
                        job.wait == Wait::kEnding ? ", and has room once some pods have ended" : ""));
  }
  const GpuConflicts conflicts = find_conflicts(wanted, holdings, job.input->holder.job_uid);
  if (!conflicts.empty()) parts.push_back(describe_conflicts(conflicts, name_space));
  return parts.empty() ? "too few are free on its nodes" : join(parts, "; ");
}

}  // namespace

const std::string& WaitMessages::of(const PlannedJob& job) {
  // The message of a job that has GPUs, or that others wait behind, may leave the job itself out.
  const bool is_unique = !job.uses.empty() || job.wait == PlannedJob::Wait::kAhead;
  std::string key = cat(is_unique ? job.input->holder.key : namespace_of(job.input->holder), ' ',
                        static_cast<int>(*job.wait), ' ', static_cast<int>(job.allocation()));
  for (const PodGroup& group : job.groups()) {
    key += cat(' ', group.gpus, ' ', group.min_pods, group.one_per_node ? " alone " : " ", group.filter);
    for (const Gpu& gpu : group.named) key += cat(' ', gpu.name());
  }
  const auto [entry, is_new] = known_.try_emplace(std::move(key));
  if (is_new) {
    entry->second = job.wait == PlannedJob::Wait::kTooSmall ? why_too_small(job, pool_.cluster)
                                                            : "waiting for GPUs: " + why_waiting(job, pool_);
  }
  return entry->second;
}

}  // namespace gradkeel::control
