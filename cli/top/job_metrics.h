// What `gradkeel top` knows of a job: its ranks' metrics at one moment, and the summary of two such moments.
// These are plain values without locks. scrape() fills one in from several threads, under a lock of its own.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "cli/top/samples.h"
#include "common/os/clock.h"
#include "common/worker/progress.h"

namespace gradkeel::top {

inline constexpr std::array<std::string_view, 4> kHolders{"trainer", "aggregation", "sidecar", "other"};

// Sums over a span of time.
struct CallTotals {
  double count = 0;
  double seconds = 0;
  double bytes = 0;
};

struct RankMetrics {
  // For a GPU. CPU ranks share their machine's memory, so theirs is not known.
  std::optional<uint64_t> free() const;

  std::string node;
  bool on_gpu = false;
  std::string gpu;  // its index, where that is known
  std::string uuid;
  std::optional<uint64_t> used;  // none once a CPU rank has exited, or if the GPU does not answer
  uint64_t peak = 0;
  uint64_t total = 0;
  std::array<uint64_t, kHolders.size()> held{};
  uint64_t owned = 0;
  double waiting_seconds = 0;               // in its present call
  double late_seconds = 0;                  // that others have waited for it
  std::map<std::string, CallTotals> calls;  // by operation
  std::map<int, std::string> links;         // by peer, as the hardware allows
  std::map<int, std::string> nccl_links;    // as NCCL chose
};

// What the pods of a job that restarts in place say about it as a whole.
struct InPlaceMetrics {
  int attempt = 0;
  int world_size = 0;
  std::map<std::string, int> restarts;  // by cause
  // These three are of the pod that has been in the job longest.
  double timed_restarts = 0;
  double restart_seconds = 0;
  double training_seconds = 0;
  uint64_t standby_bytes = 0;  // of all pods
};

inline constexpr std::array<std::string_view, 3> kSavePlaces{"memory", "partner", "disk"};

struct NewestSave {
  int64_t step = 0;
  double age_seconds = 0;
};

// What the pods of a job that uses a Checkpointer say about it as a whole.
struct SnapshotTotals {
  // Empty unless that place has a save of the whole job.
  std::optional<NewestSave> newest(const std::string& checkpointer, std::string_view place) const;

  uint64_t own_bytes = 0;
  uint64_t copy_bytes = 0;
  uint64_t largest_pod_bytes = 0;
  // Sums over all ranks.
  double saves = 0;
  double save_seconds = 0;
  double skipped_saves = 0;
  std::map<std::string, double> failures;  // by place
  std::map<std::string, double> restores;
  // By Checkpointer, for each pod of the latest attempt, by place.
  std::map<std::string, std::vector<std::map<std::string, NewestSave, std::less<>>>> newest_in_pods;
};

// A job at one moment. A rank's counters run from when its sidecar first had a rank of that number.
struct JobMetrics {
  // Takes one pod's samples, and makes their text safe for a terminal. Rank numbers can change with the
  // attempt, so only the ranks of the latest attempt that any pod has begun are kept.
  void add(const std::vector<Sample>& samples);

  std::string name;
  std::string place;  // "namespace team", or "process 1234"
  std::string phase;
  std::string message;
  bool ended = false;
  Clock::time_point time;
  std::map<int, RankMetrics> ranks;
  std::optional<Progress> progress;
  std::optional<InPlaceMetrics> in_place;
  std::optional<SnapshotTotals> snapshots;
  std::vector<std::string> pending;      // pods that a job which restarts in place waits for, or runs without
  std::vector<std::string> unreachable;  // the workers that gave no metrics, and why
};

// The conclusions: which rank is fullest, which owns most, and which the others wait for.
struct Summary {
  // `earlier` is of the same job. The recent figures count from it.
  Summary(const JobMetrics& now, const JobMetrics& earlier);

  double recent_seconds = 0;             // 0 if the attempt has changed, since the ranks may have too
  std::optional<double> training_share;  // since `earlier`, whatever the attempt
  double training_share_seconds = 0;
  std::optional<int> fullest;  // the GPU with least free memory; without any GPU, the largest process
  uint64_t imbalance = 0;      // how many more bytes the emptiest has free
  uint64_t owned = 0;
  std::optional<int> largest_owner;
  std::optional<int> straggler;  // whom the others waited for most: recently, or else at all
  std::map<int, double> recently_late;
  std::map<std::string, CallTotals> calls;  // by operation, averaged over the ranks that made any
  std::map<std::string, CallTotals> recent_calls;
};

// On one line, and without control characters.
std::string one_line(std::string_view text);

}  // namespace gradkeel::top
