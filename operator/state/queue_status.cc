#include "operator/state/queue_status.h"

#include <nlohmann/json.hpp>

namespace gradkeel::control {

QueueStatus read_queue_status(const Json& stored) {
  return {.position = static_cast<int>(integer_at(stored, {"position"})),
          .priority = static_cast<int>(integer_at(stored, {"priority"})),
          .sequence = integer_at(stored, {"sequence"}),
          .preemptions = static_cast<int>(integer_at(stored, {"preemptions"})),
          .too_large = at(stored, {"tooLarge"}) == true,
          .refused_time = time_at(stored, {"refusedTime"})};
}

Json write_queue_status(const QueueStatus& status) {
  Json stored = {{"priority", status.priority}, {"sequence", status.sequence}};
  if (status.position > 0) stored["position"] = status.position;
  if (status.preemptions > 0) stored["preemptions"] = status.preemptions;
  if (status.too_large) stored["tooLarge"] = true;
  if (status.refused_time) stored["refusedTime"] = kube::timestamp(*status.refused_time);
  return stored;
}

}  // namespace gradkeel::control
