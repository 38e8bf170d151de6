// The working state of one plan(), for this folder alone and on its thread: each node's GPUs, who has them
// and who waits for them, and whether a job's pods fit.
#pragma once

#include <climits>
#include <deque>

#include "operator/admission/plan.h"

namespace gradkeel::control {

// One pod of a job's group, on a node.
struct Slot {
  int group = 0;
  int node = 0;
};

struct PlannedJob;

struct PoolUse : GpuUse {
  enum class Kind : uint8_t {
    kForeign,
    kPlaced,
    kLeaving,
    kCounted,  // for an admitted pod that has no node yet
    kReused,   // likewise, and an earlier pod of its job has yet to leave them
    kVoid,
  };

  bool is_admitted() const { return kind == Kind::kPlaced || is_unplaced(); }
  bool is_unplaced() const { return kind == Kind::kCounted || kind == Kind::kReused; }

  Kind kind{};
  PlannedJob* job = nullptr;
  int node_number = 0;
  int group = -1;
  int preempting = 0;            // how many of the victims that are being tried have it
  bool is_unidentified = false;  // a pod has GPUs, and its claim has yet to say which
};

struct PlannedJob {
  // Why it lacks GPUs.
  enum class Wait : uint8_t { kHeld, kEnding, kAhead, kForeign, kTooSmall };

  const std::vector<PodGroup>& groups() const { return input->request->groups; }
  GpuAllocation allocation() const { return input->request->allocation; }
  std::vector<int> admitted_pods() const;  // by group
  std::vector<int> missing_pods() const;   // by group, up to its minimum
  std::vector<Slot> unplaced() const;

  const QueuedJob* input = nullptr;
  std::vector<const std::vector<int>*> nodes;  // by group: those that accept its pods
  std::vector<PoolUse*> uses;
  std::vector<int> off_cluster;  // by group: placed pods whose node is not known
  Admission admission;
  std::optional<Wait> wait;
  std::vector<int> never_fit;  // by group: pods that the cluster cannot hold
  std::map<std::string, int> freed;
  bool is_being_placed = false;
};

int total_of(const std::vector<int>& counts);

class GpuPool {
 public:
  // Which GPUs a job may count on.
  enum class View : uint8_t {
    kFree,       // all that are free, whoever waits for them
    kNow,        // those of them that no earlier job needs, wherever the scheduler puts the pods
    kEvicting,   // and those of foreign pods that the scheduler will preempt
    kSoon,       // and those of pods that are ending, or are being tried as victims
    kAfterLine,  // all that foreign pods and earlier waiting jobs leave
    kIdle,       // all that foreign pods leave
    kEmpty,      // all
  };

  struct Node {
    std::vector<PoolUse*> uses;
    std::vector<Holding> awaited;  // named GPUs that waiting jobs need
    const PlannedJob* first_waiter = nullptr;
    int used = 0;
    int leaving = 0;
    int foreign = 0;
    int freed = 0;      // by preemption, for a job that has yet to take them
    int held_back = 0;  // counted for pods that will not take them in a moment, and do not name them
    int awaited_idle = 0;
    int awaited_leaving = 0;
    int promised = 0;             // to waiting jobs that count their GPUs
    int allowance = INT_MAX / 2;  // the most that later jobs may take without delaying those
  };

  explicit GpuPool(const Cluster& nodes) : cluster(nodes), nodes_(nodes.size()) {}

  const Node& node(int number) const { return nodes_[number]; }
  int free(int node, GpuAllocation allocation) const;

  bool has_evictable_pods() const { return has_evictable_pods_; }

  void note_freed(int node, int gpus) { nodes_[node].freed += gpus; }
  PoolUse& add(PoolUse use);
  void change(PoolUse& use, PoolUse::Kind kind);
  void try_as_victim(PoolUse& use, bool is_victim);

  // As many as fit of `pods`, which has a number for each group.
  std::vector<Slot> fit_some(const PlannedJob& job, const std::vector<int>& pods, View view) const;
  std::optional<std::vector<Slot>> fit(const PlannedJob& job, const std::vector<int>& pods, View view) const;

  // Counts GPUs for an admitted pod.
  void take(PlannedJob& job, Slot slot);
  // Keeps later jobs off what a waiting job needs. If `strictly`, also off free GPUs that it could do
  // without.
  void promise(const PlannedJob& job, const std::vector<Slot>& slots, bool strictly);

  bool has_choice(const PlannedJob& job, const std::vector<int>& pods) const;
  // Whether the scheduler could put more of these pods on the node than other jobs can spare.
  bool must_keep_off(const PlannedJob& job, int group, int pods, int node) const;
  // The UUIDs of the node's GPUs that other jobs name and have yet to get. A claim may be given any GPU that
  // is free when the scheduler comes to it, so these count even while they are still held.
  std::vector<std::string> named_by_others(const PlannedJob& job, int node) const;
  int room(const PlannedJob& job, int group, int node, View view) const;

  const Cluster& cluster;

 private:
  int evictable(const PlannedJob& job, int node) const;
  bool has_named(const PlannedJob& job, int group, int node, View view) const;
  bool will_keep_off(const PlannedJob& job, int group, int pods, int node) const;
  int slack(int node, int free_now, int needed) const;
  std::vector<Slot> fit_in_order(const PlannedJob& job, const std::vector<int>& pods, View view,
                                 bool spreads) const;
  void recount(int node);

  std::deque<PoolUse> uses_;
  std::vector<Node> nodes_;
  bool has_evictable_pods_ = false;
};

bool shares_gpu(const std::vector<Gpu>& some, const std::vector<Gpu>& others);

}  // namespace gradkeel::control
