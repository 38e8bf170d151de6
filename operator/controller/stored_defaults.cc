#include "operator/controller/stored_defaults.h"

#include <nlohmann/json.hpp>

#include "common/text/text.h"
#include "operator/api/job_defaults.h"
#include "operator/api/validation.h"

namespace gradkeel::control {
namespace {

constexpr const char* kDefaultsAreCause = "the chart's jobDefaults (see status.defaults) make this job ";

bool is_accepted_without_defaults(const std::shared_ptr<const Json>& own, const render::ResolvedJob* resolved,
                                  Children& children) {
  if (!api::validate(*own).empty()) return false;
  if (resolved == nullptr) return !api::validate(*with_stored_defaults(own)).empty();
  render::ResolvedJob without = *resolved;
  without.job = api::parse_job(own);
  // What was refused may have been another child, or a pod for a passing reason.
  return !children.would_accept_pods(*resolved) && children.would_accept_pods(without);
}

}  // namespace

Json store_defaults(kube::Client& client, const Children& children, const Json& job,
                    const Json& charts_defaults) {
  const Json record = api::record_of_defaults(job, charts_defaults);
  const Json& stored = at(job, {"status", "defaults"});
  if (record.is_null() == stored.is_null() && at(record, {"fixed"}) == at(stored, {"fixed"})) return nullptr;
  Observed observed;
  children.observe(job, observed);
  // An operator without defaults has made these, and has not lived to store the status.
  if (stored.is_null() && !observed.pods.empty()) return nullptr;
  Json updated = job;
  updated["status"]["defaults"] = record;
  const std::string path =
      kube::kTrainingJobs.path(text_at(job, {"metadata", "namespace"}), text_at(job, {"metadata", "name"}));
  Json written = client.replace(path + "/status", updated);
  if (!record.is_null() && at(written, {"status", "defaults"}).is_null())
    throw Error("the TrainingJob CRD has no status.defaults, which jobDefaults need; upgrade the CRD");
  return written;
}

std::shared_ptr<const Json> with_stored_defaults(const std::shared_ptr<const Json>& job) {
  const Json& record = at(*job, {"status", "defaults"});
  return record.is_null() ? job : std::make_shared<const Json>(api::with_defaults(*job, record));
}

void name_defaults(const std::shared_ptr<const Json>& own, const render::ResolvedJob* resolved,
                   Children& children, Refusal& refusal) {
  if (at(*own, {"status", "defaults"}).is_null()) return;
  if (is_accepted_without_defaults(own, resolved, children)) {
    refusal.message = cat(kDefaultsAreCause, refusal.final ? "invalid: " : "wait: ", refusal.message);
  } else if (refusal.final) {
    refusal.message += " (the job includes the chart's jobDefaults: see status.defaults)";
  }
}

void name_default_class(const Json& own, GpuObservation& gpus) {
  if (!gpus.admission || gpus.admission->state != Admission::State::kUnknownClass ||
      !at(own, {"spec", "template", "spec", "priorityClassName"}).is_null())
    return;
  gpus.admission->message.insert(0, cat(kDefaultsAreCause, "wait: "));
  gpus.wait_message = gpus.admission->message;
}

}  // namespace gradkeel::control
