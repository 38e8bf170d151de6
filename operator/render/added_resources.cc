#include "operator/render/added_resources.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>

#include "common/text/text.h"
#include "operator/render/conventions.h"

namespace gradkeel::render {
namespace {

using Amount = std::optional<double>;

constexpr double kMebibyte = 1 << 20;
constexpr double kGibibyte = 1 << 30;
constexpr double kLargestAmount = 1e18;

// What an added container gets where it must have an amount, and has none.
struct FittedResource {
  const char* name;
  double request;
  double limit;
  bool sets_qos;  // it counts for the quality of service, and a quota on it demands it of every container
};

constexpr std::array<FittedResource, 3> kFittedResources{
    {{"cpu", 100, 1000, true},
     {"memory", 64 * kMebibyte, kGibibyte, true},
     {"ephemeral-storage", kMebibyte, kGibibyte, false}}};

// Empty if it is not one of Kubernetes' quantities, which the API server will then say.
Amount read_quantity(const Json& quantity) {
  if (quantity.is_number()) return quantity.get<double>();
  const std::string text = text_at(quantity, {});
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || !std::isfinite(number)) return std::nullopt;
  const std::string_view suffix(end);
  if (suffix.empty()) return number;
  if (const size_t power = std::string_view("KMGTPE").find(suffix[0]);
      power != std::string_view::npos && suffix.substr(1) == "i")
    return number * std::pow(1024.0, static_cast<double>(power + 1));
  const size_t power = std::string_view("num kMGTPE").find(suffix[0]);
  if (power == std::string_view::npos || suffix.size() > 1) return std::nullopt;
  return number * std::pow(1000.0, static_cast<double>(power) - 3);
}

Amount amount_in(const Json& amounts, std::string_view resource) {
  const Amount number = read_quantity(at(amounts, {resource}));
  if (!number) return std::nullopt;
  return std::clamp(std::round(*number * (resource == "cpu" ? 1000 : 1)), 0.0, kLargestAmount);
}

std::string write_amount(double amount, std::string_view resource) {
  const auto whole = static_cast<int64_t>(amount);
  if (resource == "cpu") return whole % 1000 == 0 ? cat(whole / 1000) : cat(whole, 'm');
  constexpr auto kUnit = static_cast<int64_t>(kMebibyte);
  return whole % kUnit == 0 ? cat(whole / kUnit, "Mi") : cat(whole);
}

struct Amounts {
  Amount request;
  Amount limit;
};

// The API server gives a container with a limit alone an equal request.
Amounts amounts_of(const Json& container, std::string_view resource) {
  const Amount request = amount_in(at(container, {"resources", "requests"}), resource);
  const Amount limit = amount_in(at(container, {"resources", "limits"}), resource);
  return {request ? request : limit, limit};
}

Amounts after_defaults(const Amounts& written, const ResourceRules& rules) {
  return {written.request ? written.request : rules.default_request,
          written.limit ? written.limit : rules.default_limit};
}

ResourceRules rules_for(const NamespaceRules& rules, const char* resource) {
  const auto found = rules.find(resource);
  return found == rules.end() ? ResourceRules() : found->second;
}

bool is_added_container(const Json& container) {
  const std::string name = text_at(container, {"name"});
  return name == api::kSidecarContainer || name == api::kInstallContainer;
}

bool is_meant_as_guaranteed(const ResolvedJob& resolved, const NamespaceRules& rules, const Json& spec) {
  for (const char* resource : {"cpu", "memory"}) {
    if (const Amounts own = amounts_of(resolved.job.sidecar(), resource);
        own.limit && own.request != own.limit)
      return false;
    for (const char* list : {"initContainers", "containers"}) {
      for (const Json& container : at(spec, {list})) {
        const Amounts its = after_defaults(amounts_of(container, resource), rules_for(rules, resource));
        if (!is_added_container(container) && (its.limit.value_or(0) == 0 || its.request != its.limit))
          return false;
      }
    }
  }
  return true;
}

// All that decides one resource of one added container.
struct Fitting {
  ResourceRules rules;
  Amounts own;  // in spec.sidecar.resources
  bool guaranteed = false;
  double usual_request = 0;
  double usual_limit = 0;
};

double within_range(double amount, const ResourceRules& rules) {
  return std::min(std::max(amount, rules.min.value_or(0)), rules.max.value_or(kLargestAmount));
}

Amount fitted_limit(const Amounts& given, const Fitting& fitting) {
  const ResourceRules& rules = fitting.rules;
  if (fitting.own.limit) return given.limit;
  if (!given.limit && !fitting.guaranteed && !rules.quota_counts_limits && !rules.max_ratio &&
      !rules.default_limit)
    return std::nullopt;
  const double limit =
      within_range(given.limit.value_or(std::max(fitting.usual_limit, given.request.value_or(0))), rules);
  const Amount request = fitting.own.request;
  if (!request) return limit;
  if (fitting.guaranteed) return request;
  return std::max(*request,
                  rules.max_ratio ? std::min(limit, std::floor(*request * *rules.max_ratio)) : limit);
}

Amounts fitted_amounts(const Amounts& given, const Fitting& fitting) {
  const ResourceRules& rules = fitting.rules;
  const Amount limit = fitted_limit(given, fitting);
  if (fitting.own.request) return {given.request, limit};
  if (fitting.guaranteed) return {limit, limit};
  if (!given.request && !limit && !rules.quota_counts_requests) return {};
  double request = within_range(given.request.value_or(fitting.usual_request), rules);
  if (limit && rules.max_ratio) request = std::max(request, std::ceil(*limit / *rules.max_ratio));
  return {std::min(request, limit.value_or(request)), limit};
}

// The limit of a container that must have one. It is never above the trainer's. So it costs nothing on the
// install container, which has ended when the trainer starts.
double usual_limit_of(const ResolvedJob& resolved, int worker, const Json& container,
                      const FittedResource& resource, const Fitting& fitting, const Amounts& trainer) {
  const ResourceRules& rules = fitting.rules;
  const bool is_sidecar = text_at(container, {"name"}) == api::kSidecarContainer;
  const api::Worker& entry = resolved.layout.workers[worker];
  // A sidecar that reduces has a CUDA context and NCCL's buffers for each GPU.
  const bool is_per_gpu = is_sidecar && resource.name == std::string_view("memory") &&
                          resolved.job.aggregates && entry.uses_gpus();
  const double usual =
      std::min(resource.limit * (is_per_gpu ? entry.ranks() : 1), trainer.limit.value_or(kLargestAmount));
  // A default may be as high as the max, which is too much where the request must follow the limit.
  if (!rules.default_limit || fitting.guaranteed || rules.max_ratio) return usual;
  // A namespace's default may be too little memory for the install container's copy.
  return is_sidecar ? *rules.default_limit : std::max(usual, *rules.default_limit);
}

void set_amounts(const Amounts& given, const Amounts& fitted, const char* resource, Json& container) {
  if (fitted.limit == given.limit && fitted.request == given.request) return;
  for (const auto& [kind, amount] : {std::pair{"requests", fitted.request}, {"limits", fitted.limit}}) {
    const Json& written = at(container, {"resources", kind});
    const bool is_malformed = !at(written, {resource}).is_null() && !amount_in(written, resource);
    if (amount && !is_malformed && amount != amount_in(written, resource))
      container["resources"][kind][resource] = write_amount(*amount, resource);
  }
}

void add_limit_range_item(const Json& item, const char* resource, ResourceRules& rules) {
  const auto keep_lowest = [](Amount& kept, Amount other) {
    if (other) kept = std::min(*other, kept.value_or(*other));
  };
  const std::string type = text_at(item, {"type"});
  // A pod keeps to a ratio if each of its containers does.
  if (type == "Container" || type == "Pod")
    keep_lowest(rules.max_ratio, read_quantity(at(item, {"maxLimitRequestRatio", resource})));
  if (type != "Container") return;
  rules.min = std::max(rules.min, amount_in(at(item, {"min"}), resource));
  keep_lowest(rules.max, amount_in(at(item, {"max"}), resource));
  keep_lowest(rules.default_limit, amount_in(at(item, {"default"}), resource));
  keep_lowest(rules.default_request, amount_in(at(item, {"defaultRequest"}), resource));
}

}  // namespace

NamespaceRules read_namespace_rules(const Json& limit_ranges, const Json& quotas) {
  NamespaceRules all;
  for (const FittedResource& resource : kFittedResources) {
    ResourceRules& rules = all[resource.name];
    for (const Json& range : limit_ranges) {
      for (const Json& item : at(range, {"spec", "limits"})) add_limit_range_item(item, resource.name, rules);
    }
    for (const Json& quota : quotas) {
      const auto counts = [&](const char* prefix) {
        return resource.sets_qos && at(quota, {"spec", "hard"}).contains(cat(prefix, resource.name));
      };
      if (counts("") || counts("requests.")) rules.quota_counts_requests = true;
      if (counts("limits.")) rules.quota_counts_limits = true;
    }
  }
  return all;
}

void fit_resources(const ResolvedJob& resolved, int worker, const NamespaceRules& rules, Json& pod) {
  if (keeps_earlier_pods(resolved)) return;
  Json& spec = pod["spec"];
  // Amounts for the whole pod decide its quality of service, and satisfy a quota.
  const bool has_pod_amounts = amounts_of(spec, "cpu").request || amounts_of(spec, "memory").request;
  const bool guaranteed = !has_pod_amounts && is_meant_as_guaranteed(resolved, rules, spec);
  for (const FittedResource& resource : kFittedResources) {
    Fitting fitting{.rules = rules_for(rules, resource.name),
                    .own = amounts_of(resolved.job.sidecar(), resource.name),
                    .guaranteed = guaranteed && resource.sets_qos,
                    .usual_request = resource.request};
    const Amounts trainer = after_defaults(amounts_of(spec["containers"][0], resource.name), fitting.rules);
    // Either the quota's scopes leave this pod out, or the trainer is refused whatever the others have.
    if (has_pod_amounts || !trainer.request) fitting.rules.quota_counts_requests = false;
    if (has_pod_amounts || !trainer.limit) fitting.rules.quota_counts_limits = false;
    for (Json& container : spec["initContainers"]) {
      if (!is_added_container(container)) continue;
      fitting.usual_limit = usual_limit_of(resolved, worker, container, resource, fitting, trainer);
      const Amounts given = amounts_of(container, resource.name);
      set_amounts(given, fitted_amounts(given, fitting), resource.name, container);
    }
  }
}

}  // namespace gradkeel::render
