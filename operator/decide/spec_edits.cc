#include "operator/decide/spec_edits.h"

#include <nlohmann/json.hpp>

#include "common/text/text.h"

namespace gradkeel::control {
namespace {

// Of the fields that the status, or the checking of the pods, depends on.
std::string spec_hash(const Json& spec) {
  Json fields = Json::array();
  for (const char* name : {"workers", "template", "sidecar", "restartStrategy"})
    fields.push_back(at(spec, {name}));
  // Jobs used to be stored with this default, which applying the same file again removes.
  for (Json& worker : fields[0]) {
    if (at(worker, {"replicas"}) == 1) worker.erase("replicas");
  }
  return to_hex(bytes_of(stable_hash(to_text(fields))));
}

// The two strategies keep their counts and number their pods in different fields. No name is used twice.
void follow_strategy(bool in_place, Status& status) {
  if (in_place && !status.in_place) {
    status.in_place = {.last_serial = status.attempt - 1,
                       .by_operator = {status.failures, status.restarts_by_cause}};
  } else if (!in_place && status.in_place) {
    status.attempt = std::max({status.attempt, status.in_place->last_serial + 1,
                               status.last_failure ? status.last_failure->attempt + 1 : 0});
    status.in_place.reset();
    status.bad_nodes = {};
  }
}

void forget_old_spec(const Json& spec, Status& status) {
  status.gpus.reset();
  status.ranks.clear();
  status.succeeded_workers.clear();
  status.world_size = 0;
  follow_strategy(text_at(spec, {"restartStrategy"}) == "InPlace", status);
}

}  // namespace

void follow_spec(const Json& job, Observed& observed) {
  Status& status = observed.status;
  const Json& spec = at(job, {"spec"});
  observed.suspend = at(spec, {"suspend"}) == true;
  const bool is_unseen =
      std::exchange(status.observed_generation, integer_at(job, {"metadata", "generation"})) == 0;
  if (status.finished()) return;
  // An earlier release has begun the job, whose next pods must be accepted as its first were. Pods
  // are no sign of that, since a new job may have some before its first status is stored.
  if (is_unseen && at(job, {"status"}).contains("phase")) status.drops_unknown_fields = true;

  const bool is_suspended = status.phase == Phase::kSuspended;
  const std::string hash = is_suspended || observed.suspend ? spec_hash(spec) : "";
  const std::string earlier = std::exchange(status.suspended_spec_hash, hash);
  if (!is_suspended || earlier == hash) return;
  // An earlier release kept no hash, so a job that it has suspended may or may not have been edited.
  if (!earlier.empty()) status.drops_unknown_fields = false;
  forget_old_spec(spec, status);
}

}  // namespace gradkeel::control
