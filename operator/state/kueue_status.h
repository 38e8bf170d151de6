// status.kueue: what the operator remembers for a job that Kueue queues. Kueue keeps these things in a
// Workload, which ends with its pods. Reconcile threads call these pure functions.
#pragma once

#include <cstdint>
#include <optional>

#include "operator/state/time.h"

namespace gradkeel::control {

struct KueueStatus {
  // The job stays suspended for as long as its metadata.generation is this.
  std::optional<int64_t> deactivated_generation;
  // Only with a maximum execution time.
  int64_t executed_seconds = 0;       // by earlier sets of pods
  std::optional<Time> admitted_time;  // of the present set

  bool operator==(const KueueStatus&) const = default;
};

KueueStatus read_kueue_status(const Json& stored);
Json write_kueue_status(const KueueStatus& status);

}  // namespace gradkeel::control
