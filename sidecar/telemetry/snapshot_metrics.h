// The series that describe a pod's snapshots: their memory, the newest save in each place, and counts of
// saves, failures and restores. There are none until a Checkpointer has been used.
//
// Metrics has one. The snapshot store feeds it from any thread, and may hold its own lock meanwhile, as no
// method calls out or waits. A Checkpointer's name is a user's text, so only the step and the age carry it,
// and only for the kMostNamesInSeries Checkpointers that saved last.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/os/clock.h"

namespace prometheus {
struct MetricFamily;
}

namespace gradkeel {

inline constexpr size_t kMostNamesInSeries = 8;

// A part that one of this pod's ranks has begun.
struct OwnPartState {
  enum class Stage : uint8_t {
    kWriting,  // not yet committed
    kWhole,    // committed, with no partner
    kSent,     // committed, and its copy is under way or has failed
    kCopied,   // the partner has confirmed its copy
  };

  std::string name;
  std::string save;
  int64_t step = 0;
  Clock::time_point begun;
  Stage stage = Stage::kWriting;
};

class SnapshotMetrics {
 public:
  explicit SnapshotMetrics(std::map<std::string, std::string> labels);

  // The bytes allocated, idle buffers included: for this pod's ranks, and for other pods' parts.
  void set_memory(uint64_t own, uint64_t copies);

  // All of them, of all Checkpointers. Call it whenever one is added, dropped or changes its stage.
  void set_own_parts(std::span<const OwnPartState> parts);

  void count_failed_copy();

  // What a rank says with the request `report`. False, with nothing recorded, if there is no such event or
  // `seconds` is no length of time.
  [[nodiscard]] bool report(const std::string& name, std::string_view event, int64_t step, double seconds,
                            Clock::time_point now = Clock::now());

  std::vector<prometheus::MetricFamily> collect(Clock::time_point now = Clock::now());

 private:
  struct DatedStep {
    int64_t step = 0;
    Clock::time_point begun;
  };
  struct Checkpointer {
    std::map<std::string, DatedStep> newest;  // by place
    std::vector<DatedStep> held;              // the saves of which the pod has a part
    Clock::time_point last_used;
  };

  void forget_least_used();

  const std::map<std::string, std::string> labels_;
  std::mutex mutex_;
  bool used_ = false;
  uint64_t own_bytes_ = 0;
  uint64_t copy_bytes_ = 0;
  std::map<std::string, Checkpointer> checkpointers_;  // by name
  std::map<std::string, double, std::less<>> events_;  // how often each has been reported
  double failed_copies_ = 0;
  std::vector<double> saves_by_bucket_;
  double seconds_blocked_ = 0;
};

}  // namespace gradkeel
