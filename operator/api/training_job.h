// A TrainingJob's spec as C++ values, and the names and ports that gradkeel takes in its pods. The operator
// and the CLI both get a job from parse_job(), so every TrainingJob is valid. Any thread may read one.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/job/link_settings.h"
#include "common/placement/rules.h"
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
inline constexpr const char* kMembersVolume = "gradkeel-members";         // only under InPlace
inline constexpr const char* kTrainerVolume = "gradkeel-trainer";         // only with finishTimeoutSeconds
inline constexpr const char* kTrainerAnnotation = "gradkeel.io/trainer";  // that container's name
inline constexpr const char* kMountRoot = "/gradkeel";
inline constexpr int kMetricsPort = 9410;
inline constexpr int kPeerPort = 9411;

inline constexpr int kDefaultMasterPort = 29500;
inline constexpr int kDefaultBackoffLimit = 3;
inline constexpr int kMaxBackoffLimit = 10'000;
inline constexpr int64_t kDefaultStartTimeoutSeconds = 600;

inline constexpr int kMaxGpusPerWorker = 32;  // all that a ResourceClaim holds
inline constexpr const char* kGpuResource = "nvidia.com/gpu";
inline constexpr const char* kVisibleDevices = "NVIDIA_VISIBLE_DEVICES";
inline constexpr const char* kGpuClaim = "gradkeel-gpus";

inline bool is_uuid(std::string_view gpu) { return gpu.starts_with("GPU-"); }

// What NVIDIA's device plugin may call a GPU, a share of one or a part of one.
inline bool is_gpu_resource(std::string_view name) {
  return name.starts_with(kGpuResource) || name.starts_with("nvidia.com/mig-");
}

// Just one of gpus, gpu_count and cpu_ranks is set.
struct Worker {
  int ranks() const { return static_cast<int>(gpus.size()) + gpu_count + cpu_ranks; }
  bool uses_gpus() const { return cpu_ranks == 0; }

  std::vector<std::string> gpus;  // in rank order: each a decimal index, or a UUID with lower-case digits
  int gpu_count = 0;
  int cpu_ranks = 0;
  int replicas = 1;
  std::optional<int> min_replicas;  // if it is set, `replicas` can change
  int entry = 0;                    // its place in spec.workers
  std::string node;                 // empty: any
  const Json* resources = nullptr;  // never null; points into the job's source
};

// A valid job, with its defaults filled in. The pod template and the sidecar's settings stay JSON, so that
// fields which gradkeel does not know reach the pods.
struct TrainingJob {
  const Json& pod_template() const;
  const Json& trainer() const;
  const Json& sidecar() const;
  int grace_seconds() const;
  bool uses_gpus() const;
  // Whether the sidecars learn of any collective, by carrying it out or by watching NCCL.
  bool sees_collectives() const { return aggregates || (watches && uses_gpus()); }
  bool host_network() const;

  std::string name;
  std::string name_space;
  std::string uid;
  std::vector<Worker> workers;
  bool per_pod = false;
  bool own_gpu_only = false;  // gpuVisibility: own
  bool aggregates = true;     // aggregation.mode is not none
  bool intercepts = false;
  bool watches = true;
  bool needs_mps = false;
  LinkSettings links;  // aggregation.compression and encryption
  placement::Rules placement;
  int master_port = 0;
  int backoff_limit = kDefaultBackoffLimit;
  std::vector<int> fatal_exit_codes;
  bool restarts_in_place = false;
  bool warm_standby = true;
  bool suspend = false;
  int64_t start_timeout_seconds = kDefaultStartTimeoutSeconds;
  std::optional<int64_t> hang_timeout_seconds;
  std::optional<int64_t> stall_timeout_seconds;
  std::optional<int64_t> finish_timeout_seconds;
  std::optional<int64_t> active_deadline_seconds;
  std::optional<int64_t> ttl_seconds_after_finished;
  std::shared_ptr<const Json> source;
};

// Throws InvalidInput with one line for each problem: the field's path, what is wrong, and the remedy.
TrainingJob parse_job(std::shared_ptr<const Json> source);

// An entry of `gpus`, as Worker holds it. Empty if it is neither an index nor a UUID.
std::string gpu_name(const Json& entry);

// A container's `command` and then its `args`.
std::vector<std::string> command_of(const Json& container);

}  // namespace gradkeel::api
