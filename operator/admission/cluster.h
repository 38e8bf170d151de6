// The cluster's nodes as admission sees them: how many GPUs each has, and which pods it accepts. It follows
// the scheduler's filters for node names, selectors, required affinity and taints, and knows nothing of CPUs,
// memory or volumes. The functions are pure, for any thread. A Cluster is for one thread at a time.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "operator/layout/inventory.h"

namespace gradkeel::control {

// What the scheduler reads of a Node.
struct NodeTraits {
  struct Taint {
    std::string key;
    std::string value;
    std::string effect;

    bool operator==(const Taint&) const = default;
  };

  std::optional<std::string_view> label(std::string_view key) const;

  std::string name;
  std::string labels;         // "\nKEY=VALUE" for each: a GPU node has about a hundred, and a map is larger
  std::vector<Taint> taints;  // those that keep pods off; a cordon is one
  int allocatable_gpus = 0;   // the device plugin's healthy ones
  bool is_ready = true;

  bool operator==(const NodeTraits&) const = default;
};

NodeTraits summarize_traits(const Json& node);

// The parts of a pod's spec that limit its nodes, as text that equal limits share.
std::string node_filter_of(const Json& pod_spec);

// Nodes are numbered from 0.
class Cluster {
 public:
  Cluster(std::vector<NodeTraits> nodes, Inventory inventory);

  int size() const { return static_cast<int>(nodes_.size()); }
  const std::string& name(int node) const { return nodes_[node].name; }
  std::optional<int> find(const std::string& node_name) const;
  const Inventory& inventory() const { return inventory_; }

  // The node whose ResourceSlices form the pool, or "".
  std::string node_of_pool(const std::string& pool) const;

  int capacity(int node, GpuAllocation allocation) const {
    return capacities_[node][static_cast<size_t>(allocation)];
  }
  bool is_karpenters(int node) const { return nodes_[node].label("karpenter.sh/nodepool").has_value(); }

  // Whether it is cordoned, or not ready.
  bool is_away(int node) const;

  // The nodes with GPUs that accept such a pod, in rising order. The answer is kept, at the same address.
  const std::vector<int>& nodes_for(const std::string& filter, GpuAllocation allocation) const;
  size_t filters_kept() const { return matches_.size(); }

  // As in "is not ready". Empty if the node accepts such a pod.
  std::string why_not(int node, const std::string& filter) const;

 private:
  std::vector<NodeTraits> nodes_;  // by name
  Inventory inventory_;
  std::map<std::string, std::string> nodes_by_pool_;
  std::vector<std::array<int, 3>> capacities_;
  mutable std::map<std::string, std::array<std::optional<std::vector<int>>, 3>> matches_;
};

}  // namespace gradkeel::control
