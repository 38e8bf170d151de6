#include "operator/state/kueue_status.h"

#include <nlohmann/json.hpp>

namespace gradkeel::control {

KueueStatus read_kueue_status(const Json& stored) {
  KueueStatus status{.executed_seconds = integer_at(stored, {"executedSeconds"}),
                     .admitted_time = time_at(stored, {"admittedTime"})};
  if (const int64_t generation = integer_at(stored, {"deactivatedGeneration"}, -1); generation >= 0)
    status.deactivated_generation = generation;
  return status;
}

Json write_kueue_status(const KueueStatus& status) {
  Json stored = {{"executedSeconds", status.executed_seconds}};
  if (status.admitted_time) stored["admittedTime"] = kube::timestamp(*status.admitted_time);
  if (status.deactivated_generation) stored["deactivatedGeneration"] = *status.deactivated_generation;
  return stored;
}

}  // namespace gradkeel::control
