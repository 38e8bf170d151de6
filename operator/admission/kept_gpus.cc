#include "operator/admission/kept_gpus.h"

#include <algorithm>

namespace gradkeel::control {
namespace {

int group_of(const PlannedJob& job, int entry) {
  return static_cast<int>(std::ranges::find(job.groups(), entry, &PodGroup::entry) - job.groups().begin());
}

// Takes the node out of `known`, so that it is not counted again.
void count_placed(GpuPool& pool, PlannedJob& job, const PlacedPod& pod, GpuUse* known) {
  const int group = group_of(job, pod.entry);
  const PodGroup& wanted = job.groups()[group];
  const bool is_surrendered = job.input->last.admission.surrendered.contains(pod.name);
  if (is_surrendered) job.admission.surrendered.insert(pod.name);
  const std::optional<int> node = pool.cluster.find(pod.node);
  if (!node) {
    if (!is_surrendered) ++job.off_cluster[group];
    return;
  }
  const bool leaves = is_surrendered || job.admission.state == Admission::State::kPreempted ||
                      (job.admission.state == Admission::State::kWaiting && job.input->may_make_pods);
  PoolUse use{.kind = leaves ? PoolUse::Kind::kLeaving : PoolUse::Kind::kPlaced,
              .job = &job,
              .node_number = *node,
              .group = group};
  use.node = pod.node;
  use.holder = job.input->holder;
  use.pod = pod.name;
  use.gpus = known == nullptr || !wanted.named.empty() ? wanted.named : known->gpus;
  use.unnamed = std::max(wanted.gpus - static_cast<int>(use.gpus.size()), 0);
  use.is_unidentified = use.gpus.empty() && !pod.has_ended && job.allocation() == GpuAllocation::kDra;
  if (known != nullptr) known->node.clear();
  pool.add(std::move(use));
}

// Counts the GPUs of one of the job's own ending pods for its successor.
bool reuse(GpuPool& pool, PlannedJob& job, int group, std::optional<int> node) {
  const PodGroup& wanted = job.groups()[group];
  for (PoolUse* use : job.uses) {
    if (use->kind != PoolUse::Kind::kLeaving || use->group >= 0 || use->count() != wanted.gpus ||
        use->node_number != node.value_or(use->node_number))
      continue;
    if (wanted.named.empty() ? !std::ranges::binary_search(*job.nodes[group], use->node_number) ||
                                   std::ranges::count(wanted.unhealthy, use->node, &NodeOrGpu::node) > 0
                             : !shares_gpu(use->gpus, wanted.named))
      continue;
    use->group = group;
    pool.change(*use, PoolUse::Kind::kReused);
    return true;
  }
  return false;
}

// For as long as it may make a pod, its named GPUs are nobody else's, even on a node that takes no pods.
void keep_named_gpus(GpuPool& pool, PlannedJob& job) {
  const std::vector<int> missing = job.missing_pods();
  for (int group = 0; group < std::ssize(missing); ++group) {
    const PodGroup& wanted = job.groups()[group];
    const std::optional<int> node = pool.cluster.find(wanted.node);
    if (wanted.named.empty() || missing[group] == 0 || !node || reuse(pool, job, group, node)) continue;
    const bool is_taken = std::ranges::any_of(pool.node(*node).uses, [&](const PoolUse* use) {
      return use->kind != PoolUse::Kind::kVoid && shares_gpu(use->gpus, wanted.named);
    });
    pool.take(job, {group, *node});
    if (is_taken) pool.change(*job.uses.back(), PoolUse::Kind::kLeaving);
  }
}

}  // namespace

void count_uses(GpuPool& pool, std::vector<PlannedJob>& jobs, std::vector<GpuUse> uses) {
  std::map<std::pair<std::string_view, std::string_view>, GpuUse*> by_pod;
  for (GpuUse& use : uses) {
    if (!use.is_foreign) by_pod[{use.holder.job_uid, use.pod}] = &use;
  }
  std::map<std::string_view, PlannedJob*> by_uid;
  for (PlannedJob& job : jobs) {
    by_uid[job.input->holder.job_uid] = &job;
    for (const PlacedPod& pod : job.input->placed) {
      const auto found = by_pod.find({job.input->holder.job_uid, pod.name});
      count_placed(pool, job, pod, found == by_pod.end() ? nullptr : found->second);
    }
  }
  for (const GpuUse& use : uses) {
    const std::optional<int> node = pool.cluster.find(use.node);
    if (!node) continue;
    const auto job = by_uid.find(use.holder.job_uid);
    const bool has_job = !use.is_foreign && job != by_uid.end();
    pool.add({use, use.is_foreign ? PoolUse::Kind::kForeign : PoolUse::Kind::kLeaving,
              has_job ? job->second : nullptr, *node});
  }
}

void keep_own_nodes(GpuPool& pool, PlannedJob& job) {
  if (job.input->may_make_pods || job.admission.state == Admission::State::kAdmitted)
    keep_named_gpus(pool, job);
  if (job.admission.state != Admission::State::kAdmitted) return give_back_unplaced(pool, job);
  std::multiset<std::pair<int, std::string_view>> placed;
  for (const PlacedPod& pod : job.input->placed) {
    if (!job.admission.surrendered.contains(pod.name)) placed.emplace(pod.entry, pod.node);
  }
  std::vector<int> pods = job.admitted_pods();
  std::vector<int> before(pods.size());
  for (const auto& [entry, node] : job.input->last.nodes) ++before[group_of(job, entry)];
  for (const auto& [entry, name] : job.input->last.nodes) {
    if (const auto same = placed.find({entry, name}); same != placed.end()) {
      placed.erase(same);
      continue;
    }
    const int group = group_of(job, entry);
    const PodGroup& wanted = job.groups()[group];
    const std::optional<int> node = pool.cluster.find(name);
    const int most = job.input->surplus_is_stuck ? wanted.min_pods : std::min(before[group], wanted.max_pods);
    if (!wanted.named.empty() || pods[group] >= most || !node ||
        !std::ranges::binary_search(*job.nodes[group], *node))
      continue;
    if (!reuse(pool, job, group, node)) {
      if (pool.room(job, group, *node, GpuPool::View::kFree) < wanted.gpus) continue;
      pool.take(job, {group, *node});
    }
    ++pods[group];
  }
  for (int group = 0; group < std::ssize(pods); ++group) {
    const PodGroup& wanted = job.groups()[group];
    while (wanted.named.empty() && pods[group] < wanted.min_pods && reuse(pool, job, group, std::nullopt))
      ++pods[group];
  }
}

void give_back_unplaced(GpuPool& pool, PlannedJob& job) {
  for (PoolUse* use : job.uses) {
    if (!use->is_unplaced()) continue;
    pool.change(*use, use->kind == PoolUse::Kind::kReused || !use->gpus.empty() ? PoolUse::Kind::kLeaving
                                                                                : PoolUse::Kind::kVoid);
  }
}

}  // namespace gradkeel::control
