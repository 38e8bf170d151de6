// The fixture for the tests of admission: a JobQueue in virtual time, with the test in the role of the jobs'
// reconciles and of a scheduler that puts each pod on any node that will take it. For the test's thread.
#pragma once

#include <random>

#include "operator/admission/job_queue.h"
#include "support/errors.h"
#include "support/inventory.h"

namespace gradkeel::control {

inline const std::string kLow = "priorityClassName: low";
inline const std::string kHigh = "priorityClassName: high";

class SimulatedLine {
 public:
  struct Job {
    JobReport report;
    Admission admission;
    int pods_made = 0;
    std::map<int, std::vector<render::PodExclusion>> pending;  // by entry
  };

  // Nodes a, b and so on, with four GPUs each.
  explicit SimulatedLine(GpuAllocation kind = GpuAllocation::kDevicePlugin, int node_count = 2, int seed = 0)
      : allocation(kind), random(seed) {
    for (int i = 0; i < node_count; ++i) add_node(std::string(1, static_cast<char>('a' + i)));
    restart_operator();
  }

  void add_node(const std::string& name, const std::string& patch = "{}") {
    Json& node = nodes_[name] =
        yaml(cat("{metadata: {name: ", name,
                 "}, status: {capacity: {nvidia.com/gpu: '4'}, allocatable: {nvidia.com/gpu: '4'}}}"));
    node.merge_patch(yaml(patch));
    std::vector<Node> summaries;
    std::vector<NodeTraits> traits;
    std::vector<Slice> slices;
    for (const auto& [each, object] : nodes_) {
      summaries.push_back(summarize_node(object));
      traits.push_back(summarize_traits(object));
      slices.push_back(summarize_slice(slice_json(each)));
    }
    cluster_.emplace(traits, take_inventory(summaries, slices));
  }

  // `name` may start with a namespace. `pod` holds fields of the template's spec.
  void submit(const std::string& name, const std::string& workers, const std::string& pod = "") {
    const char* strategy = workers.find("minReplicas") == std::string::npos ? "Recreate" : "InPlace";
    const std::string text =
        cat("{workers: [", workers, "], restartStrategy: ", strategy, ", template: {spec: {", pod, "}}}");
    static std::map<std::pair<GpuAllocation, std::string>, std::shared_ptr<const GpuRequest>> known;
    std::shared_ptr<const GpuRequest>& request = known[{allocation, text}];
    if (!request)
      request =
          std::make_shared<const GpuRequest>(request_of(assigned(text, allocation, cluster_->inventory())));
    jobs[name].report.job = {.holder = {name.find('/') == std::string::npos ? "team/" + name : name, name},
                             .request = request,
                             .created = now,
                             .sequence = ++sequence_};
  }

  // Its pods keep their GPUs until end_pods().
  void remove(const std::string& name) {
    queue_->remove(jobs.at(name).report.job.holder.key);
    jobs.erase(name);
  }

  void finish(const std::string& name) {
    remove(name);
    end_pods();
  }

  // Ends those that are no job's present pods.
  void end_pods() {
    std::erase_if(uses, [&](const GpuUse& use) {
      const auto job = jobs.find(use.holder.job_uid);
      return !use.is_foreign && (job == jobs.end() || std::ranges::count(job->second.report.job.placed,
                                                                         use.pod, &PlacedPod::name) == 0);
    });
  }

  // Only what the jobs' statuses and pods say is left.
  void restart_operator() {
    queue_.emplace([] {});
  }

  // Plans once, and lets each job store what it is told.
  void plan_once() {
    for (auto& [name, job] : jobs) queue_->update(job.report);
    queue_->replan(*cluster_, classes, [&] { return uses; }, now);
    for (auto& [name, job] : jobs) {
      job.admission = queue_->update(job.report).value();
      QueuedJob& stored = job.report.job;
      stored.may_make_pods = job.admission.state == Admission::State::kAdmitted;
      if (job.admission.state == Admission::State::kPreempted) preempted.push_back(name);
      std::erase_if(stored.placed, [&](const PlacedPod& pod) {
        return !stored.may_make_pods || job.admission.surrendered.contains(pod.name);
      });
      if (!stored.may_make_pods) job.pending.clear();
      if (!stored.may_make_pods || job.admission.delays_pods) continue;
      for (const auto& [entry, pods] : job.admission.entries) {
        job.pending[entry].resize(pods.admitted - std::ranges::count(stored.placed, entry, &PlacedPod::entry),
                                  {pods.reserved_nodes, false, pods.reserved_gpus});
      }
    }
  }

  // Places up to `most` admitted pods, in any order. Returns how many found no node.
  int schedule(size_t most = SIZE_MAX) {
    std::vector<std::pair<Job*, const PodGroup*>> pending;
    for (auto& [name, job] : jobs) {
      for (const PodGroup& group : job.report.job.request->groups)
        pending.insert(pending.end(), job.pending[group.entry].size(), {&job, &group});
    }
    std::ranges::shuffle(pending, random);
    pending.resize(std::min(pending.size(), most));
    return static_cast<int>(
        std::ranges::count_if(pending, [&](const auto& pod) { return !place(*pod.first, *pod.second); }));
  }

  // The jobs that have pods once nothing more happens, each with the number of them.
  std::string settle() {
    for (size_t round = 0; round < jobs.size() + 2; ++round) {
      plan_once();
      schedule();
    }
    std::vector<std::string> names;
    for (const auto& [name, job] : jobs) {
      if (!job.report.job.placed.empty()) names.push_back(cat(name, ':', job.report.job.placed.size()));
    }
    return join(names, " ");
  }

  const Admission& operator[](const std::string& name) const { return jobs.at(name).admission; }

  void add_foreign_pod(const std::string& key, const std::string& node, int gpus, int priority = 0) {
    uses.push_back({{{node}, {key, "", true}, gpus}, "", true, priority});
  }

  const Cluster& cluster() const { return *cluster_; }

  int free_on(const std::string& node) const {
    int free = 4;
    for (const GpuUse& use : uses) free -= use.node == node ? use.count() : 0;
    return free;
  }

  std::string describe() const {
    std::string text;
    for (const GpuUse& use : uses) text += cat(use.pod, " has ", use.count(), " on ", use.node, '\n');
    for (const auto& [name, job] : jobs) {
      text += cat(name, ", priority ", job.admission.priority, ':');
      for (const PodGroup& group : job.report.job.request->groups) {
        text += cat(' ', group.min_pods, '-', group.max_pods, " pods of ", group.gpus, ' ', group.node);
        for (const Gpu& gpu : group.named) text += cat(' ', gpu.name());
      }
      for (const auto& [entry, pods] : job.pending) {
        for (const render::PodExclusion& pod : pods) {
          std::vector excluded(pod.nodes.names().begin(), pod.nodes.names().end());
          excluded.insert(excluded.end(), pod.gpus.begin(), pod.gpus.end());
          text += cat(", pending off [", join(excluded, " "), ']');
        }
      }
      text += cat("; ", job.admission.message, '\n');
    }
    return text;
  }

  const GpuAllocation allocation;
  std::mt19937 random;
  Time now;
  std::vector<PriorityClass> classes{{"low", -10}, {"mid", 5}, {"high", 10}, {"polite", 10, false}};
  std::map<std::string, Job> jobs;
  std::vector<GpuUse> uses;
  std::vector<std::string> preempted;

 private:
  bool place(Job& job, const PodGroup& group) {
    std::vector<int> nodes = cluster_->nodes_for(group.filter, allocation);
    std::ranges::shuffle(nodes, random);
    for (const int number : nodes) {
      const std::string& node = cluster_->name(number);
      const render::PodExclusion& exclusion = job.pending[group.entry].back();
      if (exclusion.nodes.names().contains(node)) continue;
      std::vector<Gpu> free;
      for (const Gpu& gpu : cluster_->inventory().at(node).listed) {
        const auto has_it = [&](const std::vector<Gpu>& gpus) {
          return std::ranges::any_of(gpus, [&](const Gpu& each) { return each.is(gpu); });
        };
        if (std::ranges::none_of(uses,
                                 [&](const GpuUse& use) { return use.node == node && has_it(use.gpus); }) &&
            (group.named.empty() ? !exclusion.gpus.contains(gpu.uuid) : has_it(group.named)))
          free.push_back(gpu);
      }
      if (std::min<int64_t>(std::ssize(free), free_on(node)) < group.gpus) continue;
      std::ranges::shuffle(free, random);
      free.resize(allocation == GpuAllocation::kDevicePlugin ? 0 : group.gpus);
      const std::string pod = cat(job.report.job.holder.job_uid, '-', job.pods_made++);
      uses.push_back({{{node, free}, job.report.job.holder, free.empty() ? group.gpus : 0}, pod});
      job.report.job.placed.push_back({pod, group.entry, node});
      job.pending[group.entry].pop_back();
      return true;
    }
    return false;
  }

  std::map<std::string, Json> nodes_;
  std::optional<Cluster> cluster_;
  std::optional<JobQueue> queue_;
  int sequence_ = 0;
};

}  // namespace gradkeel::control
