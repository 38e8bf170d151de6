// RunRecord: what is remembered of a `gradkeel run` besides its output, and its form as a JSON document.
// A run that spans machines has one for each worker. These are plain values and pure functions, for any
// thread.
//
// Records outlast releases. Add fields freely, since readers skip those that they do not know, and raise
// kRecordFormat only for a change that an older reader would misread.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/job/rank_map.h"
#include "common/yaml/json.h"

namespace gradkeel::records {

inline constexpr int kRecordFormat = 1;
inline constexpr size_t kLongestName = 100;

// Of the states of a run's workers, the first in this order is the run's. kKilled: it ended without saying
// how.
enum class RunState : uint8_t { kWaiting, kRunning, kFailed, kKilled, kStopped, kSucceeded };

std::string_view name_of(RunState state);  // "Running"
inline bool has_ended(RunState state) { return state > RunState::kRunning; }

struct RecordedGpu {
  int index = 0;  // nvidia-smi's
  std::string uuid;
  std::string model;

  bool operator==(const RecordedGpu&) const = default;
};

// Over all attempts. Zero stands for a peak that was not measured.
struct RankFigures {
  uint64_t peak_bytes =
      0;  // under perPod only a worker's first rank has it, for the worker's largest process
  uint64_t peak_gpu_bytes = 0;
  int64_t late_ms = -1;  // for which others waited for it; negative if no collective of its was seen

  bool operator==(const RankFigures&) const = default;
};

struct RunRecord {
  std::vector<std::string> command;
  std::string directory;
  std::string host;
  int pid = 0;

  RankMap ranks{{1}};
  bool per_pod = false;
  int worker = -1;                  // negative: all the workers run on this host
  std::string master;               // as given, if they do not
  std::string slurm_step;           // "JOB.STEP"
  std::map<int, RecordedGpu> gpus;  // by rank

  RunState state = RunState::kRunning;
  int64_t started_ms = 0;  // since the epoch, once it had its GPUs
  int64_t ended_ms = 0;
  int attempt = 0;  // the latest
  std::optional<int> exit_code;
  std::string cause;
  std::map<int, RankFigures> figures;  // by rank
  uint64_t output_bytes = 0;           // on disk, at the end
  std::string output_error;            // why some output was not recorded
};

Json as_json(const RunRecord& record);
std::string to_document(const RunRecord& record);

// Throws InvalidInput with what is wrong.
RunRecord parse_record(std::string_view document);

// The whole run, from the records of one or more of its workers. Its `host` lists all theirs.
RunRecord merge_workers(const std::vector<RunRecord>& workers);

// Why that cannot be a run's name, which is also its folder's. Empty if it can.
std::string name_problem(std::string_view name);

// What a run without --name is called, before its number: "train" for `python -u src/train.py`.
std::string name_stem(const std::vector<std::string>& command);

int64_t now_ms();

}  // namespace gradkeel::records
