#include "operator/admission/plan.h"

#include <algorithm>
#include <ranges>

#include "common/text/text.h"
#include "operator/admission/autoscaler_pods.h"
#include "operator/admission/kept_gpus.h"
#include "operator/admission/pending_pods.h"
#include "operator/admission/victims.h"
#include "operator/admission/wait_messages.h"

namespace gradkeel::control {
namespace {

// A pod that has just got a node is in use there before its job reports it. It then looks like one that is
// ending, and is still counted elsewhere, so victims that were chosen now might not help.
bool may_have_unreported_pod(const PlannedJob& job) {
  const auto has = [&](PoolUse::Kind kind) {
    return std::ranges::any_of(job.uses, [&](const PoolUse* use) { return use->kind == kind; });
  };
  return job.is_being_placed && job.admission.surrendered.empty() && has(PoolUse::Kind::kCounted) &&
         has(PoolUse::Kind::kLeaving);
}

class Planner {
  using State = Admission::State;
  using View = GpuPool::View;
  using Kind = PoolUse::Kind;
  using Wait = PlannedJob::Wait;

 public:
  Planner(const Cluster& cluster, const std::vector<const QueuedJob*>& jobs)
      : cluster_(cluster), pool_(cluster) {
    jobs_.reserve(jobs.size());
    for (const QueuedJob* input : jobs) {
      PlannedJob& job = jobs_.emplace_back(PlannedJob{input});
      for (const PodGroup& group : job.groups())
        job.nodes.push_back(&cluster.nodes_for(group.filter, job.allocation()));
      job.off_cluster.resize(job.groups().size());
      job.is_being_placed = input->is_being_placed;
      for (const auto& [name, gpus] : input->last.freed) {
        if (const std::optional<int> node = cluster.find(name)) pool_.note_freed(*node, gpus);
      }
      job.admission = {.state = input->last.admission.state, .priority = input->priority};
      if (job.admission.state == State::kPreempted) job.admission.message = input->last.admission.message;
    }
    form_line();
  }

  std::vector<JobPlan> run(std::vector<GpuUse> uses) {
    count_uses(pool_, jobs_, std::move(uses));
    for (PlannedJob* job : line_) keep_own_nodes(pool_, *job);
    for (PlannedJob* job : line_) find_other_nodes(*job);
    for (PlannedJob* job : line_) {
      if (job->is_being_placed) add_pending(*job, job->unplaced(), being_placed_);
      is_placement_unclear_ = is_placement_unclear_ || may_have_unreported_pod(*job);
    }
    for (PlannedJob* job : line_) {
      if (job->admission.state != State::kPreempted) consider(*job);
      exclude_reserved_nodes(*job);
    }
    for (PlannedJob* job : line_) grow(*job);
    show_to_autoscaler(line_, pool_, waiting_ > 0);
    WaitMessages messages(pool_);
    std::vector<JobPlan> plans;
    plans.reserve(jobs_.size());
    for (PlannedJob& job : jobs_) plans.push_back(finish(job, messages));
    return plans;
  }

 private:
  // By priority, and then by age. A job that was admitted in vain lets those by that waited at the time.
  void form_line() {
    std::vector<PlannedJob*> refused;
    for (PlannedJob& job : jobs_) line_.push_back(&job);
    std::ranges::sort(line_, {}, [](const PlannedJob* job) {
      const QueuedJob& input = *job->input;
      return std::tuple(-int64_t{input.priority}, input.created, input.sequence,
                        std::string_view(input.holder.key));
    });
    std::ranges::copy_if(line_, std::back_inserter(refused),
                         [](const PlannedJob* job) { return job->input->gives_way; });
    std::ranges::stable_sort(refused, {}, [](const PlannedJob* job) { return job->input->refused_time; });
    for (PlannedJob* job : refused) {
      const auto own = std::ranges::find(line_, job);
      std::stable_partition(own, line_.end(), [&](const PlannedJob* other) {
        const QueuedJob& input = *other->input;
        return other != job && other->admission.state == State::kWaiting &&
               (input.gives_way ? *input.refused_time : input.created) <= job->input->refused_time;
      });
    }
  }

  // For pods whose GPUs have gone, as with a drained node. If there are none, the job is in line again.
  void find_other_nodes(PlannedJob& job) {
    if (job.admission.state != State::kAdmitted) return;
    const std::vector<int> missing = job.missing_pods();
    if (total_of(missing) == 0) return;
    std::optional<std::vector<Slot>> slots = pool_.fit(job, missing, View::kNow);
    const bool counts_only =
        std::ranges::all_of(job.groups(), [](const PodGroup& each) { return each.named.empty(); });
    if (!slots && counts_only) slots = pool_.fit(job, missing, View::kSoon);
    if (slots) return take(job, *slots);
    if (job.input->keeps_pods) return;
    job.admission.state = State::kWaiting;
    give_back_unplaced(pool_, job);
    for (PoolUse* use : job.uses) {
      if (use->kind == Kind::kPlaced) pool_.change(*use, Kind::kLeaving);
    }
  }

  void take(PlannedJob& job, const std::vector<Slot>& slots) {
    for (const Slot& slot : slots) {
      pool_.take(job, slot);
      for (PoolUse* use : pool_.node(slot.node).uses) {
        if (pool_.free(slot.node, job.allocation()) + pool_.node(slot.node).leaving >= 0) break;
        if (use->kind != Kind::kForeign || use->priority.value_or(INT_MAX) >= job.input->priority) continue;
        pool_.change(*use, Kind::kLeaving);
        evicting_.insert(&job);
      }
    }
  }

  bool has_reserved_gpus(const PlannedJob& job, int group, size_t pods, int node) const {
    return pool_.must_keep_off(job, group, static_cast<int>(pods), node) ||
           !pool_.named_by_others(job, node).empty();
  }

  // The scheduler may put the pods of jobs that were just admitted elsewhere than they were counted.
  bool must_let_others_settle(const PlannedJob& job, const std::vector<Slot>& slots) const {
    PendingShapes own;
    add_pending(job, slots, own);
    PendingShapes all;
    for (const auto& [shape, pending] : being_placed_) {
      for (const Slot& slot : slots) {
        if (!job.groups()[slot.group].named.empty() && std::ranges::binary_search(*shape.first, slot.node))
          return true;
      }
      if (std::ranges::any_of(own, [&](const auto& each) { return overlap(each.first, shape); }))
        all[shape] = pending;
    }
    if (all.empty()) return false;
    // Pods that may go anywhere could take the only nodes that are left to the others.
    const auto is_reserved = [&](int node) { return has_reserved_gpus(job, 0, slots.size(), node); };
    if (job.groups().size() > 1 || std::ranges::any_of(*job.nodes[0], is_reserved) ||
        std::ranges::any_of(all, [](const auto& each) { return each.second.exclude_nodes; }))
      return true;
    add_pending(job, slots, all);
    return !fit_anyhow(pool_, all, own);
  }

  void admit(PlannedJob& job, const std::vector<Slot>& slots) {
    job.admission.state = State::kAdmitted;
    job.is_being_placed = job.is_being_placed || !slots.empty();
    take(job, slots);
    add_pending(job, slots, being_placed_);
  }

  void consider(PlannedJob& job) {
    const bool is_admitted = job.admission.state == State::kAdmitted;
    const std::vector<int> missing = job.missing_pods();
    // Also a job that was thought too large, if the scheduler has found nodes for it all the same.
    if (total_of(missing) == 0) return admit(job, {});
    if (job.input->lacks_class && !is_admitted) {
      job.admission.state = State::kUnknownClass;
      job.admission.message =
          cat("spec.template.spec.priorityClassName: there is no PriorityClass ",
              job.input->request->priority_class, "; create it, or suspend the job and name another");
      return;
    }
    if (!is_admitted) job.admission.state = State::kWaiting;
    std::optional<std::vector<Slot>> slots = pool_.fit(job, missing, View::kNow);
    if (!slots && pool_.has_evictable_pods()) slots = fit_by_eviction(job, missing);
    if (slots && !must_let_others_settle(job, *slots)) return admit(job, *slots);
    if (!slots && !can_hold(job, missing)) {
      if (!is_admitted) job.admission.state = State::kTooLarge;
      return;
    }
    job.wait = slots || pool_.fit(job, missing, View::kFree) ? Wait::kAhead : Wait::kHeld;
    if (!job.input->request->is_ordered) return;
    job.admission.position = ++positions_;
    if (!slots) slots = pool_.fit(job, missing, View::kSoon);
    const bool preempts =
        !slots && job.input->may_preempt && !is_placement_unclear_ && preempt_for(job, missing, line_, pool_);
    if (preempts) slots = pool_.fit(job, missing, View::kSoon);
    if (slots && (preempts || !job.input->last.freed.empty())) {
      for (const Slot& slot : *slots) job.freed[cluster_.name(slot.node)] += job.groups()[slot.group].gpus;
    }
    if (slots && job.wait == Wait::kHeld) job.wait = Wait::kEnding;
    if (!slots) slots = pool_.fit(job, missing, View::kAfterLine);
    if (!slots) slots = pool_.fit_some(job, missing, View::kIdle);
    // The first in line waits for the nodes where it lacks least, so that must never grow.
    pool_.promise(job, *slots, waiting_++ == 0 && pool_.has_choice(job, missing));
  }

  std::optional<std::vector<Slot>> fit_by_eviction(const PlannedJob& job,
                                                   const std::vector<int>& pods) const {
    // Otherwise it would only be a way around the nodes that the job must keep off.
    if (pool_.fit(job, pods, View::kFree)) return std::nullopt;
    return pool_.fit(job, pods, View::kEvicting);
  }

  // Nothing says when foreign pods end, so a job that needs their GPUs holds up no other.
  bool can_hold(PlannedJob& job, const std::vector<int>& missing) {
    const std::vector<Slot> idle = pool_.fit_some(job, missing, View::kIdle);
    if (std::ssize(idle) == total_of(missing)) return true;
    const std::vector<Slot> empty = pool_.fit_some(job, missing, View::kEmpty);
    job.wait = std::ssize(empty) == total_of(missing) ? Wait::kForeign : Wait::kTooSmall;
    if (job.wait == Wait::kForeign && job.input->request->is_ordered) job.admission.position = ++positions_;
    job.never_fit = missing;
    for (const Slot& slot : job.wait == Wait::kForeign ? idle : empty) --job.never_fit[slot.group];
    return false;
  }

  // Called at the job's place in the line, so that later waiting jobs do not narrow the scheduler's choice.
  void exclude_reserved_nodes(PlannedJob& job) {
    const std::vector<Slot> slots = job.unplaced();
    if (slots.empty()) return;
    PendingShapes own;
    add_pending(job, slots, own);
    // Its small pods could take the only nodes that its large ones fit on. And the scheduler could
    // preempt other pods for it than the foreign ones that were counted on.
    const bool is_confined = evicting_.contains(&job) || (own.size() > 1 && !fit_anyhow(pool_, own, {}));
    std::vector<std::multiset<int>> counted(job.groups().size());
    for (const Slot& slot : slots) counted[slot.group].insert(slot.node);
    for (int group = 0; group < std::ssize(counted); ++group) {
      const PodGroup& wanted = job.groups()[group];
      if (counted[group].empty() || !wanted.named.empty()) continue;
      Admission::Pods& entry = job.admission.entries[wanted.entry];
      std::set<std::string> excluded;
      for (const int node : *job.nodes[group]) {
        if (counted[group].contains(node)) {
          entry.counted_nodes.insert(cluster_.name(node));
          for (std::string& uuid : pool_.named_by_others(job, node))
            entry.reserved_gpus.insert(std::move(uuid));
        } else if (is_confined || has_reserved_gpus(job, group, counted[group].size(), node)) {
          excluded.insert(cluster_.name(node));
        }
      }
      entry.reserved_nodes = render::ExcludedNodes(std::move(excluded));
      const auto pending = being_placed_.find({job.nodes[group], wanted.gpus});
      if (entry.excludes_any() && job.is_being_placed && pending != being_placed_.end())
        pending->second.exclude_nodes = true;
    }
  }

  // An elastic job gets what is left once every waiting job has been considered.
  void grow(PlannedJob& job) {
    if (job.admission.state != State::kAdmitted || job.wait) return;
    std::vector<int> more = job.admitted_pods();
    for (size_t group = 0; group < more.size(); ++group)
      more[group] = std::max(job.groups()[group].max_pods - more[group], 0);
    if (total_of(more) == 0) return;
    std::vector<Slot> slots;
    // With many pods it may have to keep off a node that has room for one, so each is tried alone too.
    for (const int most : {INT_MAX, 1}) {
      std::vector<int> tried = more;
      for (int& pods : tried) pods = std::min(pods, most);
      if (slots.empty()) slots = pool_.fit_some(job, tried, View::kNow);
    }
    if (!slots.empty() && must_let_others_settle(job, slots)) slots.clear();
    if (!slots.empty()) {
      admit(job, slots);
      exclude_reserved_nodes(job);
    }
    if (std::ssize(slots) < total_of(more))
      job.wait = pool_.fit_some(job, more, View::kFree).empty() ? Wait::kHeld : Wait::kAhead;
  }

  // The scheduler would preempt a single pod of lower priority for one that has to wait for an ending pod.
  bool would_be_too_early(const PlannedJob& job) const {
    if (job.allocation() != GpuAllocation::kDevicePlugin || !job.input->may_preempt ||
        evicting_.contains(&job))
      return false;
    const auto is_early = [&](const PoolUse* use) {
      return use->kind == Kind::kReused ||
             (use->kind == Kind::kCounted && pool_.free(use->node_number, job.allocation()) < 0);
    };
    return std::ranges::any_of(job.uses, is_early) &&
           std::ranges::any_of(jobs_, [&](const PlannedJob& other) {
             return other.input->priority < job.input->priority && !other.input->placed.empty();
           });
  }

  JobPlan finish(PlannedJob& job, WaitMessages& messages) const {
    JobPlan result{.admission = job.admission, .freed = job.freed};
    Admission& admission = result.admission;
    if (admission.state == State::kPreempted)
      return {{.state = admission.state, .priority = admission.priority, .message = admission.message}};
    if (job.wait) admission.message = messages.of(job);
    const std::vector<int> pods = job.admitted_pods();
    for (size_t group = 0; group < pods.size(); ++group)
      admission.entries[job.groups()[group].entry].admitted = pods[group];
    if (admission.state != State::kAdmitted) return result;
    for (const PoolUse* use : job.uses) {
      if (use->is_admitted()) result.nodes.emplace_back(job.groups()[use->group].entry, use->node);
    }
    for (const Slot& slot : job.unplaced()) {
      const int entry = job.groups()[slot.group].entry;
      if (admission.entries[entry].excludes_any() || job.input->last.excluding_entries.contains(entry))
        result.excluding_entries.insert(entry);
    }
    admission.delays_pods = would_be_too_early(job);
    admission.others_wait = waiting_ > (admission.position > 0 ? 1 : 0) && !job.unplaced().empty();
    return result;
  }

  const Cluster& cluster_;
  GpuPool pool_;
  std::vector<PlannedJob> jobs_;
  std::vector<PlannedJob*> line_;  // all of them, admitted or not
  PendingShapes being_placed_;
  std::set<const PlannedJob*> evicting_;
  bool is_placement_unclear_ = false;
  int positions_ = 0;
  int waiting_ = 0;  // those of them that GPUs are kept for
};

}  // namespace

std::vector<JobPlan> plan(const Cluster& cluster, std::vector<GpuUse> uses,
                          const std::vector<const QueuedJob*>& jobs) {
  return Planner(cluster, jobs).run(std::move(uses));
}

}  // namespace gradkeel::control
