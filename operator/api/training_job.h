#pragma once

#include <memory>
#include <string>
#include <vector>

#include "common/yaml/json.h"

namespace gradkeel::api {

inline constexpr const char* kApiVersion = "gradkeel.io/v1alpha1";
inline constexpr const char* kKind = "TrainingJob";

// What gradkeel adds to a pod, which the template must leave free.
inline constexpr const char* kSidecarContainer = "gradkeel-sidecar";
inline constexpr const char* kInstallContainer = "gradkeel-install";
inline constexpr const char* kToolsVolume = "gradkeel-tools";
inline constexpr const char* kSocketVolume = "gradkeel-socket";
inline constexpr const char* kSharedMemoryVolume = "gradkeel-shm";
inline constexpr const char* kTrainerAnnotation = "gradkeel.io/trainer";  // that container's name
inline constexpr const char* kMountRoot = "/gradkeel";
inline constexpr int kMetricsPort = 9410;
inline constexpr int kPeerPort = 9411;

struct Worker {
  int cpu_ranks = 0;
  int replicas = 1;
  std::string node;                 // empty: any
  const Json* resources = nullptr;  // never null; points into the job's source
};

// A valid job, with its defaults filled in. What is the user's to define stays JSON, so that fields
// which gradkeel has never heard of survive.
struct TrainingJob {
  const Json& pod_template() const;
  const Json& trainer() const;
  const Json& sidecar() const;
  int grace_seconds() const;

  std::string name;
  std::string name_space;
  std::string uid;
  std::vector<Worker> workers;
  bool per_pod = false;
  int master_port = 0;
  std::shared_ptr<const Json> source;
};

// Throws InvalidInput with one line for each problem: the field's path, what is wrong, and the remedy.
TrainingJob parse_job(std::shared_ptr<const Json> source);

// A container's `command` and then its `args`.
std::vector<std::string> command_of(const Json& container);

}  // namespace gradkeel::api
