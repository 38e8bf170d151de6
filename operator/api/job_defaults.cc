#include "operator/api/job_defaults.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "common/error/error.h"
#include "operator/api/field.h"

namespace gradkeel::api {
namespace {

constexpr const char* kJobDefaultsLabel = "gradkeel.io/job-defaults";

// The CRD lets a running job gain or lose one of these, if it has gradkeel's own default value. With another
// default that would change the job, so the record says which of them the job has taken from the defaults.
constexpr std::array kFixedFields{"/aggregation/compression",
                                  "/aggregation/intercept",
                                  "/aggregation/mps",
                                  "/aggregation/watch",
                                  "/backoffLimit",
                                  "/encryption",
                                  "/restartStrategy",
                                  "/warmStandby"};

// A list to which the defaults add the entries that the job lacks.
struct MergedList {
  std::string_view name;
  std::string_view key;         // the field that tells entries apart; empty: the whole entry
  bool defaults_first = false;  // since a later entry may use or override an earlier one
};

constexpr std::array<MergedList, 12> kMergedLists{{{"containers", "name"},
                                                   {"env", "name", true},
                                                   {"envFrom", "", true},
                                                   {"hostAliases", "ip"},
                                                   {"imagePullSecrets", "name"},
                                                   {"initContainers", "name", true},
                                                   {"ports", "containerPort"},
                                                   {"resourceClaims", "name"},
                                                   {"tolerations", "key"},
                                                   {"topologySpreadConstraints", "topologyKey"},
                                                   {"volumeMounts", "mountPath"},
                                                   {"volumes", "name"}}};

bool is_merged_by_key(std::string_view mapping) {
  return one_of(mapping, {"affinity", "aggregation", "annotations", "labels", "limits", "metadata",
                          "nodeSelector", "requests", "securityContext", "sidecar", "spec", "template"});
}

bool names_resource(const Json& resources, const std::string& name) {
  return at(resources, {"requests"}).contains(name) || at(resources, {"limits"}).contains(name);
}

// A default request could be above the job's own limit, so whoever sets either gets neither.
void drop_resources(Json& resources, const auto& is_set) {
  for (const char* kind : {"requests", "limits"}) {
    for (const Json amounts = at(resources, {kind}); const auto& amount : amounts.items()) {
      if (amounts.is_object() && is_set(amount.key())) resources[kind].erase(amount.key());
    }
  }
}

void add_default_entries(Json& own, const Json& defaults, const MergedList& list) {
  const auto identity = [&](const Json& entry) {
    if (list.key != "mountPath") return list.key.empty() ? entry : at(entry, {list.key});
    const std::string path = text_at(entry, {list.key});
    return Json(path.substr(0, path.find_last_not_of('/') + 1));
  };
  Json added = Json::array();
  for (const Json& entry : defaults) {
    if (std::none_of(own.begin(), own.end(),
                     [&](const Json& its) { return identity(its) == identity(entry); }))
      added.push_back(entry);
  }
  own.insert(list.defaults_first ? own.begin() : own.end(), added.begin(), added.end());
}

// A value of the wrong type is kept, for validation to report.
void fill_in(Json& own, const Json& defaults) {
  if (!own.is_object() || !defaults.is_object()) return;
  for (const auto& field : defaults.items()) {
    const std::string& name = field.key();
    Json value = field.value();
    if (value.is_null()) continue;
    Json& its = own[name];
    const auto* const list = std::ranges::find(kMergedLists, name, &MergedList::name);
    if (its.is_null()) {
      its = std::move(value);
    } else if (name == "resources") {
      drop_resources(value, [&](const std::string& resource) { return names_resource(its, resource); });
      fill_in(its, value);
    } else if (is_merged_by_key(name)) {
      fill_in(its, value);
    } else if (list != kMergedLists.end() && its.is_array() && value.is_array()) {
      // As in a job, the first container is the trainer.
      if (name == "containers" && !its.empty() && !value.empty()) {
        fill_in(its[0], value[0]);
        value.erase(0);
      }
      add_default_entries(its, value, *list);
    }
  }
}

bool has_field(const Json& spec, const char* path) {
  const Json::json_pointer pointer(path);
  return spec.contains(pointer) && !spec.at(pointer).is_null();
}

void erase_field(Json& spec, const char* path) {
  const Json::json_pointer pointer(path);
  if (spec.contains(pointer)) spec.at(pointer.parent_pointer()).erase(pointer.back());
}

}  // namespace

void check_job_defaults(const Json& defaults, std::string_view source) {
  if (!defaults.is_object()) throw InvalidInput(cat(source, ": must be a mapping, like a job's spec"));
  for (const char* field : {"workers", "suspend", "code"}) {
    if (defaults.contains(field)) throw InvalidInput(cat(source, ": only a job can set ", field));
  }
  for (const char* path : {"/launch", "/gpuVisibility", "/masterPort", "/aggregation/mode"}) {
    if (has_field(defaults, path))
      throw InvalidInput(
          cat(source, ": ", path + 1, " can have no default, since the API server fills it in"));
  }
}

Json record_of_defaults(const Json& job, const Json& charts_defaults) {
  const Json& stored = at(job, {"status", "defaults"});
  const std::string phase = text_at(job, {"status", "phase"});
  if (!phase.empty() && phase != "Suspended") return stored;
  const bool is_new = stored.is_null() && phase.empty();
  if (is_new && text_at(job, {"metadata", "labels", kJobDefaultsLabel}) == "false") return nullptr;
  const Json& defaults = is_new ? charts_defaults : at(stored, {"spec"});
  if (defaults.empty()) return nullptr;
  Json record = {{"spec", defaults}};
  for (const char* path : kFixedFields) {
    if (has_field(defaults, path) && !has_field(at(job, {"spec"}), path)) record["fixed"].push_back(path);
  }
  return record;
}

Json with_defaults(Json job, const Json& record) {
  if (record.is_null() || !at(job, {"spec"}).is_object()) return job;
  Json& spec = job["spec"];
  Json defaults = at(record, {"spec"});
  const Json& fixed = at(record, {"fixed"});
  for (const char* path : kFixedFields)
    erase_field(std::find(fixed.begin(), fixed.end(), path) == fixed.end() ? defaults : spec, path);
  if (const Json::json_pointer trainers("/template/spec/containers/0/resources");
      defaults.contains(trainers)) {
    const Json& workers = at(spec, {"workers"});
    drop_resources(defaults[trainers], [&](const std::string& resource) {
      return std::all_of(workers.begin(), workers.end(), [&](const Json& worker) {
        return names_resource(at(worker, {"resources"}), resource);
      });
    });
  }
  fill_in(spec, defaults);
  return job;
}

}  // namespace gradkeel::api
