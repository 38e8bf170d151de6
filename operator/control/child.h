#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>

#include "operator/layout/assignment.h"

namespace gradkeel::control {

// All that the operator keeps of a Service.
struct Child {
  std::string name;
  std::string uid;
  std::string owner_key;  // "namespace/name" of its TrainingJob; empty if it has none
  std::string owner_uid;
};

struct PodFailure {
  // From the likeliest cause to the likeliest consequence.
  enum class Kind : uint8_t { kPodLost, kSidecarFailed, kContainerFailed };

  Kind kind{};
  std::string time;
  std::string message;

  auto operator<=>(const PodFailure&) const = default;
};

// And of a pod.
struct Pod : Child {
  std::string node;
  bool succeeded = false;
  bool ended = false;     // succeeded or failed
  bool stopping = false;  // being deleted, or told to stop
  bool trainer_started = false;
  std::string obstacle;  // why it has not started, where Kubernetes says
  std::optional<PodFailure> failure;
  WorkerGpus held;              // under direct allocation
  std::string sidecar_address;  // while it may be listening
};

// And of a ResourceClaim, whoever made it.
struct Claim : Child {
  std::string key;
  std::string pool;
  std::set<std::string> devices;  // the GPUs allocated to it
};

// Setting a pod's activeDeadlineSeconds to this stops it, and keeps its logs.
inline constexpr int kStopDeadline = 1;

Child summarize_child(const Json& object);
Pod summarize_pod(const Json& object);
Claim summarize_claim(const Json& object);

}  // namespace gradkeel::control
