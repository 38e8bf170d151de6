#include "operator/admission/gpu_pool.h"

#include <algorithm>
#include <numeric>

namespace gradkeel::control {
namespace {

using UseKind = PoolUse::Kind;

bool has_gpu(const std::vector<Gpu>& gpus, const Gpu& gpu) {
  return std::ranges::any_of(gpus, [&](const Gpu& each) { return each.is(gpu); });
}

bool is_going(const PoolUse& use) { return use.kind == UseKind::kLeaving || use.preempting > 0; }

bool is_named(const PoolUse& use) { return !use.job->groups()[use.group].named.empty(); }

bool is_awaited(const GpuPool::Node& node, const Gpu& gpu) {
  return std::ranges::any_of(node.awaited, [&](const Holding& each) { return has_gpu(each.gpus, gpu); });
}

const PoolUse* user_of(const GpuPool::Node& node, const Gpu& gpu) {
  const auto found = std::ranges::find_if(
      node.uses, [&](const PoolUse* use) { return use->kind != UseKind::kVoid && has_gpu(use->gpus, gpu); });
  return found == node.uses.end() ? nullptr : *found;
}

}  // namespace

bool shares_gpu(const std::vector<Gpu>& some, const std::vector<Gpu>& others) {
  return std::ranges::any_of(some, [&](const Gpu& gpu) { return has_gpu(others, gpu); });
}

int total_of(const std::vector<int>& counts) { return std::reduce(counts.begin(), counts.end()); }

std::vector<int> PlannedJob::admitted_pods() const {
  std::vector<int> pods = off_cluster;
  for (const PoolUse* use : uses) {
    if (use->is_admitted()) ++pods[use->group];
  }
  return pods;
}

std::vector<int> PlannedJob::missing_pods() const {
  std::vector<int> pods = admitted_pods();
  for (size_t group = 0; group < pods.size(); ++group)
    pods[group] = std::max(groups()[group].min_pods - pods[group], 0);
  return pods;
}

std::vector<Slot> PlannedJob::unplaced() const {
  std::vector<Slot> slots;
  for (const PoolUse* use : uses) {
    if (use->is_unplaced()) slots.push_back({use->group, use->node_number});
  }
  return slots;
}

int GpuPool::free(int node, GpuAllocation allocation) const {
  return cluster.capacity(node, allocation) - nodes_[node].used;
}

PoolUse& GpuPool::add(PoolUse use) {
  PoolUse& added = uses_.emplace_back(std::move(use));
  nodes_[added.node_number].uses.push_back(&added);
  if (added.job != nullptr) added.job->uses.push_back(&added);
  has_evictable_pods_ = has_evictable_pods_ || added.priority;
  recount(added.node_number);
  return added;
}

void GpuPool::change(PoolUse& use, UseKind kind) {
  use.kind = kind;
  recount(use.node_number);
}

void GpuPool::try_as_victim(PoolUse& use, bool is_victim) {
  use.preempting += is_victim ? 1 : -1;
  recount(use.node_number);
}

void GpuPool::recount(int node) {
  Node& own = nodes_[node];
  own.used = own.leaving = own.foreign = own.held_back = own.awaited_idle = own.awaited_leaving = 0;
  for (const PoolUse* use : own.uses) {
    if (use->kind == UseKind::kVoid) continue;
    own.used += use->count();
    if (is_going(*use)) own.leaving += use->count();
    if (use->kind == UseKind::kForeign) own.foreign += use->count();
    if (use->is_unplaced() && !is_named(*use) &&
        (use->kind == UseKind::kReused || !use->job->is_being_placed))
      own.held_back += use->count();
  }
  for (const Holding& awaited : own.awaited) {
    for (const Gpu& gpu : awaited.gpus) {
      const PoolUse* user = user_of(own, gpu);
      if (user == nullptr) ++own.awaited_idle;
      if (user != nullptr && is_going(*user)) ++own.awaited_leaving;
    }
  }
}

// The scheduler preempts only for the device plugin's GPUs.
int GpuPool::evictable(const PlannedJob& job, int node) const {
  if (nodes_[node].foreign == 0 || !job.input->may_preempt ||
      job.allocation() != GpuAllocation::kDevicePlugin)
    return 0;
  int gpus = 0;
  for (const PoolUse* use : nodes_[node].uses) {
    if (use->kind == UseKind::kForeign && use->priority.value_or(INT_MAX) < job.input->priority)
      gpus += use->count();
  }
  return gpus;
}

int GpuPool::room(const PlannedJob& job, int group, int node, View view) const {
  const Node& own = nodes_[node];
  int capacity = cluster.capacity(node, job.allocation());
  for (const NodeOrGpu& bad : job.groups()[group].unhealthy) {
    if (bad.node != cluster.name(node)) continue;
    const PoolUse* user = user_of(own, {std::nullopt, bad.gpu});
    if (user == nullptr || view >= View::kAfterLine || (view == View::kSoon && is_going(*user))) --capacity;
  }
  if (view == View::kFree) return capacity - own.used;
  const int unclaimed = capacity - own.used - own.awaited_idle;
  const int spare = std::min(unclaimed, own.allowance);
  if (view == View::kNow) return spare;
  if (view <= View::kSoon) {
    const int leaving = view == View::kSoon ? own.leaving - own.awaited_leaving : 0;
    return std::max(spare, unclaimed + leaving + evictable(job, node) - own.promised);
  }
  if (!job.uses.empty()) {
    for (const PoolUse* use : own.uses) capacity -= use->job == &job && use->is_admitted() ? use->count() : 0;
  }
  if (view == View::kEmpty) return capacity;
  return capacity - own.foreign + evictable(job, node) - (view == View::kAfterLine ? own.promised : 0);
}

bool GpuPool::has_named(const PlannedJob& job, int group, int node, View view) const {
  const Node& own = nodes_[node];
  const std::vector<Gpu>& named = job.groups()[group].named;
  const auto is_in_the_way = [&](const PoolUse* use) {
    if (use->kind == UseKind::kVoid || view == View::kEmpty) return false;
    if (view <= View::kEvicting && use->is_unidentified) return true;
    if (!shares_gpu(use->gpus, named)) return false;
    return view >= View::kAfterLine ? use->kind == UseKind::kForeign : view != View::kSoon || !is_going(*use);
  };
  const bool heeds_line = view >= View::kNow && view <= View::kSoon;
  return std::ranges::none_of(own.uses, is_in_the_way) &&
         (!heeds_line || std::ranges::none_of(named, [&](const Gpu& gpu) { return is_awaited(own, gpu); }));
}

std::vector<std::string> GpuPool::named_by_others(const PlannedJob& job, int node) const {
  std::vector<std::string> uuids;
  if (job.allocation() != GpuAllocation::kDra) return uuids;
  const auto add_all = [&](const Holding& holding) {
    if (holding.holder == job.input->holder) return;
    for (const Gpu& gpu : holding.gpus) uuids.push_back(gpu.uuid);
  };
  std::ranges::for_each(nodes_[node].awaited, add_all);
  for (const PoolUse* use : nodes_[node].uses) {
    if (use->is_unplaced() && is_named(*use)) add_all(*use);
  }
  return uuids;
}

bool GpuPool::must_keep_off(const PlannedJob& job, int group, int pods, int node) const {
  const Node& own = nodes_[node];
  const PodGroup& wanted = job.groups()[group];
  const int spare = std::max(room(job, group, node, View::kNow), 0) / wanted.gpus;
  const int excluded = job.allocation() == GpuAllocation::kDra ? own.awaited_idle : 0;  // by the claims
  const int open = (room(job, group, node, View::kFree) + own.held_back - excluded) / wanted.gpus;
  if (spare == 0 && own.first_waiter != nullptr) return true;  // GPUs may come free there at any moment
  return std::min({pods, open, wanted.one_per_node ? 1 : INT_MAX}) > spare;
}

// Whether an earlier waiting job would still keep it off once the leaving GPUs are free.
bool GpuPool::will_keep_off(const PlannedJob& job, int group, int pods, int node) const {
  const Node& own = nodes_[node];
  if (own.first_waiter == nullptr) return false;
  const PodGroup& wanted = job.groups()[group];
  const int excluded = job.allocation() == GpuAllocation::kDra ? own.awaited_idle + own.awaited_leaving : 0;
  const int open = (room(job, group, node, View::kFree) + own.leaving - excluded) / wanted.gpus;
  return std::min({pods, open, wanted.one_per_node ? 1 : INT_MAX}) >
         room(job, group, node, View::kSoon) / wanted.gpus;
}

// The groups with the least choice go first. A job that can start takes the fullest nodes, unless it
// `spreads`. One that must wait takes those on which it lacks the fewest GPUs.
std::vector<Slot> GpuPool::fit_in_order(const PlannedJob& job, const std::vector<int>& pods, View view,
                                        bool spreads) const {
  std::vector<int> order(pods.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int group) {
    return std::tuple(job.nodes[group]->size(), job.groups()[group].named.empty(), -job.groups()[group].gpus);
  });
  std::vector<Slot> slots;
  std::map<int, int> taken;  // by node, for the groups so far
  std::set<int> occupied;    // by pods that exclude one another
  for (const PoolUse* use : job.uses) {
    if (use->is_admitted() && job.groups()[use->group].one_per_node) occupied.insert(use->node_number);
  }
  std::vector<std::pair<int, int>> offers;  // a cost and a node, for each pod that the node has room for
  for (const int group : order) {
    const PodGroup& wanted = job.groups()[group];
    if (pods[group] == 0) continue;
    offers.clear();
    for (const int node : *job.nodes[group]) {
      const int before = taken.contains(node) ? taken[node] : 0;
      const int left = room(job, group, node, view) - before;
      if (left < wanted.gpus || (wanted.one_per_node && occupied.contains(node))) continue;
      if (!wanted.named.empty() ? !has_named(job, group, node, view)
          : view == View::kNow  ? must_keep_off(job, group, pods[group], node)
                                : view == View::kSoon && will_keep_off(job, group, pods[group], node))
        continue;
      // GPUs that a later job has freed must not draw a job that cannot start, or that one would preempt
      // again.
      const int at_hand = view > View::kSoon
                              ? std::max(room(job, group, node, View::kSoon) - nodes_[node].freed, 0)
                              : room(job, group, node, View::kNow);
      for (int pod = 1; pod <= std::min(wanted.one_per_node ? 1 : pods[group], left / wanted.gpus); ++pod) {
        const int shortfall = std::max(before + pod * wanted.gpus - at_hand, 0);
        offers.emplace_back(spreads ? pod * wanted.gpus - left : view <= View::kNow ? left : shortfall, node);
      }
    }
    const auto end = offers.begin() + std::min<int64_t>(pods[group], std::ssize(offers));
    std::partial_sort(offers.begin(), end, offers.end());
    for (auto offer = offers.begin(); offer != end; ++offer) {
      slots.push_back({group, offer->second});
      taken[offer->second] += wanted.gpus;
      if (wanted.one_per_node) occupied.insert(offer->second);
    }
  }
  return slots;
}

std::vector<Slot> GpuPool::fit_some(const PlannedJob& job, const std::vector<int>& pods, View view) const {
  std::vector<Slot> slots = fit_in_order(job, pods, view, false);
  if (pods.size() == 1 || std::ssize(slots) == total_of(pods)) return slots;
  std::vector<Slot> spread = fit_in_order(job, pods, view, true);
  return spread.size() > slots.size() ? spread : slots;
}

std::optional<std::vector<Slot>> GpuPool::fit(const PlannedJob& job, const std::vector<int>& pods,
                                              View view) const {
  std::vector<Slot> slots = fit_some(job, pods, view);
  if (std::ssize(slots) < total_of(pods)) return std::nullopt;
  return slots;
}

bool GpuPool::has_choice(const PlannedJob& job, const std::vector<int>& pods) const {
  for (size_t group = 0; group < pods.size(); ++group) {
    if (pods[group] == 0 || !job.groups()[group].node.empty()) continue;
    std::vector<int> more = pods;
    ++more[group];
    if (pods.size() > 1 || fit(job, more, View::kIdle)) return true;
  }
  return false;
}

void GpuPool::take(PlannedJob& job, Slot slot) {
  const PodGroup& group = job.groups()[slot.group];
  PoolUse use{.kind = UseKind::kCounted, .job = &job, .node_number = slot.node, .group = slot.group};
  use.node = cluster.name(slot.node);
  use.gpus = group.named;
  use.unnamed = group.named.empty() ? group.gpus : 0;
  use.holder = job.input->holder;
  nodes_[slot.node].allowance -= group.gpus;
  add(std::move(use));
}

// How many free GPUs others can take, so that `needed` are still free as early as they would have been, in
// whatever order the node's pods end.
int GpuPool::slack(int node, int free_now, int needed) const {
  if (free_now <= 0 || free_now >= needed) return std::max(free_now - needed, 0);
  std::set<int> sums{free_now};  // what can be free at one time, while that is too few
  int least = INT_MAX;
  for (const PoolUse* use : nodes_[node].uses) {
    if (use->kind == UseKind::kVoid) continue;
    for (const int sum : std::set(sums)) {
      if (sum + use->count() < needed) {
        sums.insert(sum + use->count());
      } else {
        least = std::min(least, sum + use->count() - needed);
      }
    }
  }
  return least == INT_MAX ? 0 : std::min(least, free_now);
}

void GpuPool::promise(const PlannedJob& job, const std::vector<Slot>& slots, bool strictly) {
  std::map<int, int> needed;
  for (const Slot& slot : slots) {
    const PodGroup& group = job.groups()[slot.group];
    Node& own = nodes_[slot.node];
    if (own.first_waiter == nullptr) own.first_waiter = &job;
    if (group.named.empty()) needed[slot.node] += group.gpus;
    Holding awaited{{cluster.name(slot.node), group.named}, job.input->holder};
    std::erase_if(awaited.gpus, [&](const Gpu& gpu) { return is_awaited(own, gpu); });
    if (awaited.gpus.empty()) continue;
    own.awaited.push_back(std::move(awaited));
    recount(slot.node);
  }
  for (const auto& [node, gpus] : needed) {
    Node& own = nodes_[node];
    // Where it cannot run beside the earlier waiting jobs, it needs the same GPUs after them.
    const int lasting = cluster.capacity(node, job.allocation()) - own.foreign + evictable(job, node);
    const int together = own.promised + gpus <= lasting ? own.promised + gpus : gpus;
    own.promised = std::max(own.promised, together);
    const int free_now = free(node, job.allocation()) - own.awaited_idle;
    if (own.allowance > 0)
      own.allowance = std::min(own.allowance,
                               strictly ? std::max(free_now - together, 0) : slack(node, free_now, together));
  }
}

}  // namespace gradkeel::control
