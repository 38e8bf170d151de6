// The latest report of the job's progress, if this pod has rank 0, and its series.
//
// Metrics has one. ProgressSocket's thread records into it, and any thread may read it. A report stands until
// the next one, across restarts in place, unless rank 0 moves to another pod.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "common/worker/progress.h"
#include "sidecar/telemetry/step_pace.h"

namespace prometheus {
struct MetricFamily;
}

namespace gradkeel {

// The datagram of gradkeel.report(), which _progress.py packs. A later release may add fields at the end.
struct ProgressReport {
  uint64_t process = 0;  // a random number
  int64_t time_ns = 0;
  int64_t step = 0;
  int64_t total = 0;  // 0 if it is not known
  double loss = 0;
  uint64_t has_loss = 0;
};

class ProgressMetrics {
 public:
  explicit ProgressMetrics(std::map<std::string, std::string> labels) : labels_(std::move(labels)) {}

  // The report is not trusted. One with a negative number is dropped.
  void record(const ProgressReport& report);

  void clear();

  std::optional<Progress> latest();
  std::vector<prometheus::MetricFamily> collect();

 private:
  std::optional<Progress> latest_under_lock() const;

  const std::map<std::string, std::string> labels_;
  std::mutex mutex_;
  std::optional<ProgressReport> report_;
  StepPace pace_;
};

}  // namespace gradkeel
