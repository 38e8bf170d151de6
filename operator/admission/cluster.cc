#include "operator/admission/cluster.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "common/text/text.h"
#include "operator/api/training_job.h"

namespace gradkeel::control {
namespace {

// Under direct a node need not say how many GPUs it has, and only their indices matter.
constexpr int kUnknownCapacity = 1 << 16;
constexpr const char* kCordonTaint = "node.kubernetes.io/unschedulable";

bool meets(const Json& requirement, const std::optional<std::string_view>& value) {
  const std::string comparison = text_at(requirement, {"operator"});
  const Json& values = at(requirement, {"values"});
  if (comparison == "Exists") return value.has_value();
  if (comparison == "DoesNotExist") return !value;
  const bool is_listed = value && std::any_of(values.begin(), values.end(),
                                              [&](const Json& each) { return text_at(each, {}) == *value; });
  if (comparison == "In") return is_listed;
  if (comparison == "NotIn") return !is_listed;
  if (!value || values.size() != 1) return false;
  const auto own = parse_integer(*value);
  const auto bound = parse_integer(text_at(values.front(), {}));
  return own && bound && (comparison == "Gt" ? *own > *bound : comparison == "Lt" && *own < *bound);
}

// A term without requirements matches no node.
bool matches_term(const NodeTraits& node, const Json& term) {
  const Json& expressions = at(term, {"matchExpressions"});
  const Json& fields = at(term, {"matchFields"});
  return (!expressions.empty() || !fields.empty()) &&
         std::all_of(expressions.begin(), expressions.end(),
                     [&](const Json& each) { return meets(each, node.label(text_at(each, {"key"}))); }) &&
         std::all_of(fields.begin(), fields.end(), [&](const Json& each) { return meets(each, node.name); });
}

bool tolerates(const Json& toleration, const NodeTraits::Taint& taint) {
  const std::string key = text_at(toleration, {"key"});
  const std::string effect = text_at(toleration, {"effect"});
  return (key.empty() || key == taint.key) && (effect.empty() || effect == taint.effect) &&
         (at(toleration, {"operator"}) == "Exists" || text_at(toleration, {"value"}) == taint.value);
}

std::string why_node_refuses(const NodeTraits& node, const Json& filter) {
  const std::string named = text_at(filter, {"nodeName"});
  if (!named.empty() && named != node.name) return "is not the template's nodeName";
  for (const auto& label : at(filter, {"nodeSelector"}).items()) {
    if (node.label(label.key()) != text_at(label.value(), {})) return "does not match the nodeSelector";
  }
  const Json& terms = at(filter, {"terms"});
  if (!terms.is_null() &&
      std::none_of(terms.begin(), terms.end(), [&](const Json& term) { return matches_term(node, term); }))
    return "does not match the node affinity";
  if (!node.is_ready) return "is not ready";
  const Json& tolerations = at(filter, {"tolerations"});
  for (const NodeTraits::Taint& taint : node.taints) {
    // A pod with a nodeName never meets the scheduler, and a kubelet heeds only NoExecute.
    if ((!named.empty() && taint.effect != "NoExecute") ||
        std::any_of(tolerations.begin(), tolerations.end(),
                    [&](const Json& each) { return tolerates(each, taint); }))
      continue;
    return taint.key == kCordonTaint ? "is cordoned"
                                     : cat("has the taint ", taint.key, ", which the job does not tolerate");
  }
  return "";
}

}  // namespace

std::optional<std::string_view> NodeTraits::label(std::string_view key) const {
  const size_t start = labels.find(cat('\n', key, '='));
  if (start == std::string::npos) return std::nullopt;
  const std::string_view rest = std::string_view(labels).substr(start + key.size() + 2);
  return rest.substr(0, rest.find('\n'));
}

NodeTraits summarize_traits(const Json& node) {
  NodeTraits traits{text_at(node, {"metadata", "name"})};
  for (const auto& label : at(node, {"metadata", "labels"}).items())
    traits.labels += cat('\n', label.key(), '=', text_at(label.value(), {}));
  traits.labels.shrink_to_fit();
  if (at(node, {"spec", "unschedulable"}) == true) traits.taints.push_back({kCordonTaint, "", "NoSchedule"});
  for (const Json& taint : at(node, {"spec", "taints"})) {
    // These two only follow the condition Ready, a moment later.
    const Json& key = at(taint, {"key"});
    if (key == "node.kubernetes.io/not-ready" || key == "node.kubernetes.io/unreachable") continue;
    if (at(taint, {"effect"}) != "PreferNoSchedule")
      traits.taints.push_back(
          {text_at(taint, {"key"}), text_at(taint, {"value"}), text_at(taint, {"effect"})});
  }
  const auto gpus = parse_integer(text_at(node, {"status", "allocatable", api::kGpuResource}));
  traits.allocatable_gpus = static_cast<int>(std::clamp<int64_t>(gpus.value_or(0), 0, kUnknownCapacity));
  for (const Json& condition : at(node, {"status", "conditions"})) {
    if (at(condition, {"type"}) == "Ready") traits.is_ready = at(condition, {"status"}) == "True";
  }
  return traits;
}

std::string node_filter_of(const Json& pod_spec) {
  Json filter = {
      {"terms", at(pod_spec, {"affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution",
                              "nodeSelectorTerms"})}};
  for (const char* field : {"nodeName", "nodeSelector", "tolerations"}) filter[field] = at(pod_spec, {field});
  return to_text(filter);
}

Cluster::Cluster(std::vector<NodeTraits> nodes, Inventory inventory)
    : nodes_(std::move(nodes)), inventory_(std::move(inventory)) {
  std::ranges::sort(nodes_, {}, &NodeTraits::name);
  for (const NodeTraits& node : nodes_) {
    const NodeGpus& gpus = inventory_.at(node.name);
    if (!gpus.listed.empty()) nodes_by_pool_[gpus.listed.front().pool] = node.name;
    const int direct = gpus.count(GpuAllocation::kDirect);
    // While its driver publishes anew, a node has not lost the GPUs that are still listed.
    const auto whole =
        std::ranges::count_if(gpus.listed, [](const ListedGpu& gpu) { return !gpu.device.empty(); });
    std::array<int, 3>& capacity = capacities_.emplace_back();
    capacity[static_cast<size_t>(GpuAllocation::kDra)] = static_cast<int>(whole);
    capacity[static_cast<size_t>(GpuAllocation::kDevicePlugin)] = node.allocatable_gpus;
    capacity[static_cast<size_t>(GpuAllocation::kDirect)] =
        direct > 0 ? std::min(direct, kUnknownCapacity) : kUnknownCapacity;
  }
}

std::optional<int> Cluster::find(const std::string& node_name) const {
  const auto found = std::ranges::lower_bound(nodes_, node_name, {}, &NodeTraits::name);
  if (found == nodes_.end() || found->name != node_name) return std::nullopt;
  return static_cast<int>(found - nodes_.begin());
}

std::string Cluster::node_of_pool(const std::string& pool) const {
  const auto found = nodes_by_pool_.find(pool);
  return found == nodes_by_pool_.end() ? "" : found->second;
}

bool Cluster::is_away(int node) const {
  return !nodes_[node].is_ready ||
         std::ranges::count(nodes_[node].taints, kCordonTaint, &NodeTraits::Taint::key) > 0;
}

const std::vector<int>& Cluster::nodes_for(const std::string& filter, GpuAllocation allocation) const {
  std::optional<std::vector<int>>& nodes = matches_[filter][static_cast<size_t>(allocation)];
  if (nodes) return *nodes;
  nodes.emplace();
  const Json parsed = parse_json(filter, "a node filter");
  for (int node = 0; node < size(); ++node) {
    if (capacity(node, allocation) > 0 && why_node_refuses(nodes_[node], parsed).empty())
      nodes->push_back(node);
  }
  return *nodes;
}

std::string Cluster::why_not(int node, const std::string& filter) const {
  return why_node_refuses(nodes_[node], parse_json(filter, "a node filter"));
}

}  // namespace gradkeel::control
