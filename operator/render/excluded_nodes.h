// The nodes and GPUs that admission keeps a pod off, since they are for other jobs. The operator sets them in
// a ResolvedJob before it makes pods. These are plain values and pure functions, for any thread.
#pragma once

#include <memory>
#include <set>
#include <string>

#include "common/yaml/json.h"

namespace gradkeel::render {

// On a pod that may go only to a node which has yet to be added: the hash of the nodes that it is kept off.
inline constexpr const char* kExcludedNodesAnnotation = "gradkeel.io/excluded-nodes";
// Its value on an admitted pod that is kept off some nodes or GPUs.
inline constexpr const char* kReservedNodes = "reserved";

// Cheap to copy and to compare, since many jobs may exclude the same thousands of nodes.
class ExcludedNodes {
 public:
  ExcludedNodes() = default;
  explicit ExcludedNodes(std::set<std::string> names);

  bool empty() const { return hash_.empty(); }
  const std::set<std::string>& names() const;
  const std::string& hash() const { return hash_; }  // empty if there are none
  bool operator==(const ExcludedNodes& other) const { return hash_ == other.hash_; }

 private:
  std::shared_ptr<const std::set<std::string>> names_;
  std::string hash_;
};

struct PodExclusion {
  ExcludedNodes nodes;
  bool needs_new_node = false;  // the pod has not been admitted, and is there for an autoscaler to see
  std::set<std::string> gpus;   // by UUID. Its claim excludes them
};

void exclude_nodes(const PodExclusion& exclusion, Json& pod);

// The nodes that a pod's affinity excludes by name.
std::set<std::string> nodes_excluded_by(const Json& pod);

}  // namespace gradkeel::render
