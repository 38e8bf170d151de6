// status.queue: a GPU job's place in line, and what admission must remember of it. Whether it is admitted is
// in status.gpuAssignment.reserved. Reconcile threads call these pure functions.
#pragma once

#include <cstdint>
#include <optional>

#include "operator/state/time.h"

namespace gradkeel::control {

struct QueueStatus {
  int position = 0;  // from 1; 0 if it is not in line
  int priority = 0;
  int64_t sequence = 0;  // orders jobs that were created in the same second
  int preemptions = 0;
  bool too_large = false;  // it is not admitted, and any pods that it has are for an autoscaler
  // When it was last requeued although it was admitted, unless it has run since.
  std::optional<Time> refused_time;

  bool operator==(const QueueStatus&) const = default;
};

QueueStatus read_queue_status(const Json& stored);
Json write_queue_status(const QueueStatus& status);

}  // namespace gradkeel::control
