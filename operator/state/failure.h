// Why a pod, and so an attempt, has failed. summarize_pod() finds each pod's failure, and decide() takes the
// least of them as the attempt's cause: failures are ordered by kind, and then by time. Pure functions, for
// any thread.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "common/job/failure_kind.h"
#include "common/yaml/json.h"

namespace gradkeel::control {

struct Failure {
  using Kind = FailureKind;

  // No fault of the job's, so it does not count towards backoffLimit.
  bool is_disruption() const { return kind <= Kind::kSlowStart; }

  Kind kind{};
  int64_t time_ms = 0;
  std::string message;
  int exit_code = 0;  // of a rank, where one has failed

  auto operator<=>(const Failure&) const = default;
};

// One word, for the status, the event and the metrics.
std::string_view name_of(Failure::Kind kind);
Failure::Kind failure_named(std::string_view name);

// What a launcher or a sidecar has reported.
Failure failure_of(const Cause& cause);

struct Pod;

// What is wrong with a pod whose trainer has not succeeded. The rest of `pod` is filled in.
std::optional<Failure> find_failure(const Json& object, const Pod& pod);

}  // namespace gradkeel::control
