#include "operator/render/excluded_nodes.h"

#include <nlohmann/json.hpp>

#include "common/text/text.h"
#include "operator/render/node_affinity.h"

namespace gradkeel::render {

ExcludedNodes::ExcludedNodes(std::set<std::string> names) {
  if (names.empty()) return;
  hash_ = to_hex(bytes_of(stable_hash(join(std::vector(names.begin(), names.end()), ","))));
  names_ = std::make_shared<const std::set<std::string>>(std::move(names));
}

const std::set<std::string>& ExcludedNodes::names() const {
  static const std::set<std::string> none;
  return names_ ? *names_ : none;
}

void exclude_nodes(const PodExclusion& exclusion, Json& pod) {
  if (exclusion.nodes.empty() && exclusion.gpus.empty()) return;
  require_other_nodes(pod["spec"], exclusion.nodes.names());
  pod["metadata"]["annotations"][kExcludedNodesAnnotation] =
      exclusion.needs_new_node ? exclusion.nodes.hash() : kReservedNodes;
}

std::set<std::string> nodes_excluded_by(const Json& pod) {
  const Json& terms = at(pod, {"spec", "affinity", "nodeAffinity",
                               "requiredDuringSchedulingIgnoredDuringExecution", "nodeSelectorTerms"});
  std::set<std::string> nodes;
  if (!terms.is_array() || terms.empty()) return nodes;
  // exclude_nodes() adds the same to every term.
  for (const Json& field : at(terms.front(), {"matchFields"})) {
    if (at(field, {"operator"}) != "NotIn") continue;
    for (const Json& name : at(field, {"values"})) nodes.insert(text_at(name, {}));
  }
  return nodes;
}

}  // namespace gradkeel::render
