// Fits the requests and limits of the containers that gradkeel adds to the pod and to its namespace: a pod
// that would be Guaranteed without them stays so, and they pass the namespace's LimitRanges and
// ResourceQuotas.
//
// A limit slows the sidecar or bounds its snapshots, so one is added only where it is needed. An amount in
// the job's spec.sidecar.resources is never changed. Pure functions, for any thread.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "operator/render/render.h"

namespace gradkeel::render {

// What a namespace demands of each container, for one resource. CPU is in thousandths, and the rest in bytes.
struct ResourceRules {
  std::optional<double> min;
  std::optional<double> max;
  std::optional<double> max_ratio;  // of the limit to the request
  std::optional<double> default_request;
  std::optional<double> default_limit;
  bool quota_counts_requests = false;
  bool quota_counts_limits = false;
};

using NamespaceRules = std::map<std::string, ResourceRules>;  // by resource

// From the items of the namespace's two lists, as the API server stores them.
NamespaceRules read_namespace_rules(const Json& limit_ranges, const Json& quotas);

// `pod` is from render::pod().
void fit_resources(const ResolvedJob& resolved, int worker, const NamespaceRules& rules, Json& pod);

}  // namespace gradkeel::render
