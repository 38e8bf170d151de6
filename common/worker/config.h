// WorkerConfig: everything that one worker's launcher and sidecar are told, and the ways to tell them.
//
// render::worker_config makes it from a job, for the operator and for `gradkeel run`. They pass it as one
// JSON document, in `--config`. Each setting also has a flag, because older images read only flags.
// Both forms leave out what has its default, so an older image fails only on a setting that a job uses.
//
// To add a setting, add a member here and a row to the table in config.cc. Never rename a key or a flag, or
// change a default: the writer and the reader may be of different releases.
//
// These are plain values and functions, for any thread. The launcher links them, so they load no library.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "common/job/link_settings.h"
#include "common/job/rank_map.h"
#include "common/os/net.h"
#include "common/placement/rules.h"

namespace gradkeel {

class Flags;

// The job's secret is not here, since any user can read a command line. It is in GRADKEEL_SECRET.
struct WorkerConfig {
  bool is_on_cluster() const { return !pod.empty(); }

  // From the job: the same for all its workers.
  std::string job_name;
  RankMap ranks{{1}};
  bool per_pod = false;       // launch: perPod
  bool own_gpu_only = false;  // gpuVisibility: own
  bool aggregates = true;     // aggregation.mode is not none
  bool intercepts = false;
  bool watches = true;  // the NCCL calls that GPU ranks make themselves
  bool needs_mps = false;
  LinkSettings links;  // aggregation.compression and encryption
  placement::Rules placement;
  std::chrono::seconds grace{30};  // between asking the ranks to stop and killing them
  std::chrono::seconds start_timeout{600};
  std::chrono::seconds hang_timeout{0};   // 0: the timeout of each process group
  std::chrono::seconds stall_timeout{0};  // 0: never

  // From the job too, and set only if it restarts in place.
  bool restarts_in_place = false;
  bool warm_standby = true;
  int backoff_limit = 0;
  std::vector<int> fatal_exit_codes;

  // Which worker this is, and how it reaches the others.
  std::string job_id;
  int attempt = 0;
  int worker = 0;
  Address master;
  std::string peers;  // HOST:PORT of each worker's sidecar, or a single one with {} for the worker's number
  int peer_fd = -1;   // a listening socket that the sidecar inherits

  // Only in place. Each attempt's `ranks`, `worker`, `attempt`, `master` and `peers` then come from a
  // MemberList, and those above say no more than how many ranks this worker has, and its own port.
  std::string member;           // its name in that list
  std::string members_file;     // if it holds a list that starts with this member, this sidecar coordinates
  bool is_replaceable = false;  // an operator replaces a member that has gone, so the others wait for that

  // Where it runs.
  std::string node;  // empty: the sidecar reads GRADKEEL_NODE, since a pod is rendered before it has a node
  std::string pod;
  std::string socket_path;
  std::string termination_log;
  std::string metrics_host;  // empty: every address
  int metrics_port = 0;      // 0: a free one

  // Its GPUs, as gpu::AssignedGpus has them. A privileged container sees more GPUs than it was given, and
  // the launcher and the sidecar may be in different containers.
  std::string gpus;  // empty: CPU ranks
  std::string gpu_indices;
  bool launcher_sees_only_its_gpus = false;
  bool sidecar_sees_only_its_gpus = false;
};

// The programs that read a WorkerConfig. They take the same document, and different flags.
enum class WorkerProgram : uint8_t { kLauncher, kSidecar };

// Compact JSON. Bytes that are not UTF-8 become replacement characters.
std::string to_document(const WorkerConfig& config);

// Throws InvalidInput, naming the key, if the text is no valid document or lacks what the program needs.
WorkerConfig from_document(std::string_view json, WorkerProgram program);

// The program's settings as flags, which every release reads.
std::vector<std::string> to_flags(const WorkerConfig& config, WorkerProgram program);

// Linux limits each argument to 128 KiB. The placement and the peers of a very large job can fit one by one,
// and not together.
bool fits_one_argument(std::string_view document);

// `--config DOCUMENT` for a program of this release, or its flags if the document is too long.
std::vector<std::string> to_arguments(const WorkerConfig& config, WorkerProgram program);

// Adds `--config` and the program's flags to a command line. It must outlive the call of Flags::parse.
class WorkerConfigFlags {
 public:
  WorkerConfigFlags(Flags& flags, WorkerProgram program);
  WorkerConfigFlags(const WorkerConfigFlags&) = delete;
  WorkerConfigFlags& operator=(const WorkerConfigFlags&) = delete;

  // Call it after Flags::parse. A flag replaces the document's setting. Throws InvalidInput.
  WorkerConfig read() const;

 private:
  struct FlagValue {
    std::string text;
    bool toggle = false;
  };

  const Flags& flags_;
  const WorkerProgram program_;
  std::string document_;
  std::vector<FlagValue> values_;  // by row of the table
};

}  // namespace gradkeel
