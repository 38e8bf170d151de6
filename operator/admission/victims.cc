#include "operator/admission/victims.h"

#include <algorithm>
#include <ranges>

namespace gradkeel::control {
namespace {

// Finding the fewest victims is a covering problem, so the search ends after looking at this many nodes. What
// it has by then still has no victim that could be spared.
constexpr int64_t kSearchBudget = 200'000;

// A whole job, or one pod of an elastic job.
struct Victim {
  PlannedJob* job = nullptr;
  std::vector<PoolUse*> uses;
  int gpus = 0;  // on nodes that the preempting job can use
  bool is_chosen = false;
};

class VictimSearch {
 public:
  VictimSearch(const PlannedJob& job, const std::vector<int>& pods, GpuPool& pool)
      : job_(job), pods_(pods), pool_(pool) {}

  bool can_use(int node) const {
    return std::ranges::any_of(job_.nodes,
                               [&](const auto* nodes) { return std::ranges::binary_search(*nodes, node); });
  }

  bool fits() {
    for (const auto* nodes : job_.nodes) budget_ -= std::ssize(*nodes) + 16;
    return pool_.fit(job_, pods_, GpuPool::View::kSoon).has_value();
  }

  void choose(Victim& victim, bool is_chosen) {
    if (std::exchange(victim.is_chosen, is_chosen) == is_chosen) return;
    for (PoolUse* use : victim.uses) pool_.try_as_victim(*use, is_chosen);
  }

  void choose_all(std::vector<Victim>& victims, bool are_chosen) {
    for (Victim& victim : victims) choose(victim, are_chosen);
  }

  void spare_if_possible(Victim& victim) {
    choose(victim, false);
    if (!fits()) choose(victim, true);
  }

  // Of `victims`, which are all chosen and suffice, leaves as few chosen as will do, and of those the first.
  void keep_fewest(std::vector<Victim>& victims) {
    std::vector<Victim*> chosen;
    for (Victim& victim : victims | std::views::reverse) chosen.push_back(&victim);
    std::ranges::stable_sort(chosen, {}, &Victim::gpus);
    for (Victim* victim : chosen) spare_if_possible(*victim);
    std::erase_if(chosen, [](const Victim* victim) { return !victim->is_chosen; });
    choose_all(victims, false);
    budget_ = kSearchBudget;
    for (size_t count = 1; count <= chosen.size(); ++count) {
      if (choose_some(victims, 0, count)) return;
    }
    for (Victim* victim : chosen) choose(*victim, true);
  }

 private:
  bool choose_some(std::vector<Victim>& victims, size_t from, size_t count) {
    if (count == 0) return fits();
    for (size_t next = from; next + count <= victims.size() && budget_ > 0; ++next) {
      choose(victims[next], true);
      if (choose_some(victims, next + 1, count - 1)) return true;
      choose(victims[next], false);
    }
    return false;
  }

  const PlannedJob& job_;
  const std::vector<int>& pods_;
  GpuPool& pool_;
  int64_t budget_ = 0;
};

// An entry's last pods go first, so that the others keep their ranks.
void list_victims(PlannedJob& job, const VictimSearch& search, std::vector<Victim>& jobs,
                  std::vector<Victim>& surplus) {
  Victim whole{&job};
  std::vector<int> pods = job.admitted_pods();
  for (PoolUse* use : job.uses | std::views::reverse) {
    if (use->kind == PoolUse::Kind::kVoid || use->kind == PoolUse::Kind::kLeaving) continue;
    whole.uses.push_back(use);
    if (!search.can_use(use->node_number)) continue;
    whole.gpus += use->count();
    if (pods[use->group]-- > job.groups()[use->group].min_pods)
      surplus.push_back({&job, {use}, use->count()});
  }
  if (whole.gpus > 0) jobs.push_back(std::move(whole));
}

}  // namespace

bool preempt_for(const PlannedJob& job, const std::vector<int>& pods, const std::vector<PlannedJob*>& line,
                 GpuPool& pool) {
  VictimSearch search(job, pods, pool);
  std::vector<PlannedJob*> lower;
  for (PlannedJob* other : line | std::views::reverse) {
    if (other->admission.state == Admission::State::kAdmitted && other->input->request->is_ordered &&
        other->input->priority < job.input->priority)
      lower.push_back(other);
  }
  if (lower.empty()) return false;
  std::ranges::stable_sort(lower, {}, [](const PlannedJob* other) { return other->input->priority; });
  std::vector<Victim> jobs;
  std::vector<Victim> surplus;
  for (PlannedJob* other : lower) list_victims(*other, search, jobs, surplus);

  // One priority after another, so that no job is preempted while lower ones would do.
  search.choose_all(surplus, true);
  size_t taken = 0;
  bool fits = search.fits();
  while (!fits && taken < jobs.size()) {
    const int priority = jobs[taken].job->input->priority;
    for (; taken < jobs.size() && jobs[taken].job->input->priority == priority; ++taken)
      search.choose(jobs[taken], true);
    fits = search.fits();
  }
  if (fits) {
    jobs.resize(taken);
    search.keep_fewest(jobs);
    for (Victim& pod : surplus | std::views::reverse) search.spare_if_possible(pod);
    for (const Victim& victim : jobs) {
      if (!victim.is_chosen) continue;
      victim.job->admission.state = Admission::State::kPreempted;
      victim.job->admission.message = "preempted by " +
                                      name_for(job.input->holder, namespace_of(victim.job->input->holder)) +
                                      ", which has a higher priority";
      for (PoolUse* use : victim.uses) pool.change(*use, PoolUse::Kind::kLeaving);
    }
    for (const Victim& pod : surplus) {
      if (!pod.is_chosen) continue;
      PoolUse& use = *pod.uses.front();
      if (use.kind == PoolUse::Kind::kPlaced) pod.job->admission.surrendered.insert(use.pod);
      pool.change(use, PoolUse::Kind::kLeaving);
    }
  }
  search.choose_all(jobs, false);
  search.choose_all(surplus, false);
  return fits;
}

}  // namespace gradkeel::control
