#include "operator/admission/autoscaler_pods.h"

#include <algorithm>

#include "operator/admission/pending_pods.h"

namespace gradkeel::control {
namespace {

// Of the jobs that are too large and ask for the same nodes, so many have pods for an autoscaler.
constexpr int kMostJobsShown = 16;

class AutoscalerPods {
  using State = Admission::State;

 public:
  AutoscalerPods(const GpuPool& pool, bool is_any_waiting)
      : cluster_(pool.cluster), pool_(pool), is_any_waiting_(is_any_waiting) {}

  void show(PlannedJob& job) {
    const bool is_too_large = job.admission.state == State::kTooLarge;
    if (!job.wait || (!is_too_large && job.admission.state != State::kAdmitted)) return;
    const std::vector<int> pods = job.admitted_pods();
    for (size_t number = 0; number < pods.size(); ++number) {
      const PodGroup& group = job.groups()[number];
      const PodShape shape{job.nodes[number], group.gpus};
      std::vector<int> nodes;
      std::ranges::copy_if(*shape.first, std::back_inserter(nodes),
                           [&](int node) { return cluster_.capacity(node, job.allocation()) >= group.gpus; });
      const bool is_open = leaves_nodes_open(job, nodes);
      Admission::Pods& entry = job.admission.entries[group.entry];
      if (!is_open) {
        const auto [known, is_new] = present_nodes_.try_emplace(shape);
        if (is_new) known->second = present_nodes_of(job, group, nodes);
        entry.present_nodes = known->second;
      }
      // No autoscaler adds a node of a given name.
      if (!group.named.empty() || (!group.node.empty() && !nodes.empty())) continue;
      if (!is_too_large) {
        entry.for_autoscaler = std::max(group.max_pods - pods[number], 0);
      } else if (++jobs_shown_[shape] <= kMostJobsShown) {
        entry.for_autoscaler = is_open ? std::max(group.min_pods - pods[number], 0) : job.never_fit[number];
      }
    }
  }

 private:
  // Karpenter ignores a pod that excludes nodes by name. So on its nodes none are excluded, while no other
  // job can lose by that.
  bool leaves_nodes_open(const PlannedJob& job, const std::vector<int>& nodes) const {
    return !is_any_waiting_ && std::ranges::all_of(nodes, [&](int node) {
      return cluster_.is_karpenters(node) &&
             std::ranges::none_of(pool_.node(node).uses, [&](const PoolUse* use) {
               return use->is_admitted() && use->job != &job &&
                      (use->is_unplaced() || use->job->input->priority < job.input->priority);
             });
    });
  }

  // Also those that take no pods just now, but where the scheduler could preempt some once they do.
  render::ExcludedNodes present_nodes_of(const PlannedJob& job, const PodGroup& group,
                                         const std::vector<int>& accepting) const {
    std::set<std::string> names;
    for (const int node : accepting) names.insert(cluster_.name(node));
    for (int node = 0; node < cluster_.size(); ++node) {
      if (group.node.empty() && cluster_.is_away(node) && pool_.node(node).used > 0 &&
          cluster_.capacity(node, job.allocation()) >= group.gpus)
        names.insert(cluster_.name(node));
    }
    return render::ExcludedNodes(std::move(names));
  }

  const Cluster& cluster_;
  const GpuPool& pool_;
  const bool is_any_waiting_;
  std::map<PodShape, render::ExcludedNodes> present_nodes_;
  std::map<PodShape, int> jobs_shown_;
};

}  // namespace

void show_to_autoscaler(const std::vector<PlannedJob*>& line, const GpuPool& pool, bool is_any_waiting) {
  AutoscalerPods pods(pool, is_any_waiting);
  for (PlannedJob* job : line) pods.show(*job);
}

}  // namespace gradkeel::control
