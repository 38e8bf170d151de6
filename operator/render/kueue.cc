#include "operator/render/kueue.h"

#include <nlohmann/json.hpp>

#include "common/text/text.h"

namespace gradkeel::render {
namespace {

std::string kueue_key(std::string_view name) { return cat("kueue.x-k8s.io/", name); }

// The job's own label, or else its template's.
const Json& kueue_label(const api::TrainingJob& job, std::string_view name) {
  const std::string key = kueue_key(name);
  const Json& own = at(*job.source, {"metadata", "labels", key});
  return own.is_null() ? at(job.pod_template(), {"metadata", "labels", key}) : own;
}

}  // namespace

bool is_queued_by_kueue(const api::TrainingJob& job) { return !kueue_label(job, "queue-name").is_null(); }

bool is_kueue_group(const api::TrainingJob& job) {
  return is_queued_by_kueue(job) && std::ranges::none_of(job.workers, [](const api::Worker& entry) {
           return entry.min_replicas.has_value();
         });
}

std::optional<int64_t> max_execution_seconds(const api::TrainingJob& job) {
  const std::optional<int64_t> seconds =
      parse_integer(text_at(kueue_label(job, "max-exec-time-seconds"), {}));
  return seconds > 0 ? seconds : std::nullopt;
}

void label_for_kueue(const ResolvedJob& resolved, int worker, Json& pod_metadata) {
  Json& labels = pod_metadata["labels"];
  for (const char* name : {"queue-name", "priority-class"}) {
    if (const Json& value = kueue_label(resolved.job, name); !value.is_null())
      labels[kueue_key(name)] = value;
  }
  // Kueue counts for each workload, and new pods are a new workload. An earlier release passed on no limit,
  // and the pods of a job that it began must stay alike. A limit that is no number is left for Kueue to
  // refuse.
  if (const Json& written = kueue_label(resolved.job, "max-exec-time-seconds");
      !written.is_null() && resolved.refuses_unknown_fields) {
    const std::optional<int64_t> limit = max_execution_seconds(resolved.job);
    labels[kueue_key("max-exec-time-seconds")] =
        limit ? Json(cat(std::max<int64_t>(*limit - resolved.executed_seconds, 1))) : written;
  }
  if (!is_queued_by_kueue(resolved.job)) return;
  Json& annotations = pod_metadata["annotations"];
  if (!is_kueue_group(resolved.job)) {
    for (const char* name : {"pod-group-name", "pod-group-pod-index"}) labels.erase(kueue_key(name));
    for (const char* name : {"pod-group-total-count", "retriable-in-group"})
      annotations.erase(kueue_key(name));
    return;
  }
  labels[kueue_key("pod-group-name")] = cat(resolved.names.base(), '-', resolved.attempt);
  labels[kueue_key("pod-group-pod-index")] = cat(worker);
  annotations[kueue_key("pod-group-total-count")] = cat(resolved.layout.workers.size());
  // Otherwise Kueue would keep a failed attempt's quota for replacements that never come.
  annotations[kueue_key("retriable-in-group")] = "false";
}

}  // namespace gradkeel::render
