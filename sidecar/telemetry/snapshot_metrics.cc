#include "sidecar/telemetry/snapshot_metrics.h"

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include <algorithm>
#include <array>

namespace gradkeel {
namespace {

using PartStage = OwnPartState::Stage;

constexpr std::array<double, 13> kSaveBuckets{0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1,
                                              0.25,  0.5,    1,     2.5,  10,    60};
constexpr double kLongestSaveSeconds = 1e7;

// The pod's parts of one save.
struct SaveInPod {
  int64_t step = 0;
  Clock::time_point begun = Clock::time_point::max();
  size_t parts = 0;
  PartStage least_stage = PartStage::kCopied;
};
using SavesInPod = std::map<std::string_view, SaveInPod>;

// The newest save whose parts have all reached `stage`, or null. A Checkpointer's group may leave out some of
// the pod's ranks, so the number of parts to expect is that of the save that has the most.
const SaveInPod* newest_save_at(const SavesInPod& saves, PartStage stage) {
  size_t expected = 0;
  for (const auto& [id, save] : saves) expected = std::max(expected, save.parts);
  const SaveInPod* newest = nullptr;
  for (const auto& [id, save] : saves) {
    if (save.parts < expected || save.least_stage < stage) continue;
    if (newest == nullptr || save.begun > newest->begun) newest = &save;
  }
  return newest;
}

}  // namespace

SnapshotMetrics::SnapshotMetrics(std::map<std::string, std::string> labels)
    : labels_(std::move(labels)), saves_by_bucket_(kSaveBuckets.size() + 1) {
  for (const char* event : {"saved", "skipped", "persisted", "persist_failed", "restored_memory",
                            "restored_partner", "restored_disk"})
    events_[event] = 0;
}

void SnapshotMetrics::set_memory(uint64_t own, uint64_t copies) {
  const std::scoped_lock lock(mutex_);
  used_ = used_ || own > 0 || copies > 0;
  own_bytes_ = own;
  copy_bytes_ = copies;
}

void SnapshotMetrics::set_own_parts(std::span<const OwnPartState> parts) {
  std::map<std::string, SavesInPod> by_name;
  for (const OwnPartState& part : parts) {
    SaveInPod& save = by_name[part.name][part.save];
    save = {part.step, std::min(save.begun, part.begun), save.parts + 1,
            std::min(save.least_stage, part.stage)};
  }

  const std::scoped_lock lock(mutex_);
  used_ = used_ || !parts.empty();
  for (auto& [name, checkpointer] : checkpointers_) {
    checkpointer.newest.erase("memory");
    checkpointer.held.clear();
  }
  for (const auto& [name, saves] : by_name) {
    Checkpointer& checkpointer = checkpointers_[name];
    for (const auto& [id, save] : saves) {
      checkpointer.held.push_back({save.step, save.begun});
      checkpointer.last_used = std::max(checkpointer.last_used, save.begun);
    }
    // While copies fail, the last confirmed one stays in the series, so that its age grows.
    if (const SaveInPod* copied = newest_save_at(saves, PartStage::kCopied))
      checkpointer.newest["partner"] = {copied->step, copied->begun};
    if (const SaveInPod* whole = newest_save_at(saves, PartStage::kWhole)) {
      checkpointer.newest["memory"] = {whole->step, whole->begun};
      if (whole->least_stage == PartStage::kWhole) checkpointer.newest.erase("partner");
    }
  }
  forget_least_used();
}

void SnapshotMetrics::count_failed_copy() {
  const std::scoped_lock lock(mutex_);
  used_ = true;
  ++failed_copies_;
}

bool SnapshotMetrics::report(const std::string& name, std::string_view event, int64_t step, double seconds,
                             Clock::time_point now) {
  const std::scoped_lock lock(mutex_);
  const auto count = events_.find(event);
  const bool is_duration = seconds >= 0 && seconds <= kLongestSaveSeconds;  // false for NaN too
  if (count == events_.end() || !is_duration) return false;
  used_ = true;
  ++count->second;
  if (event == "saved") {
    seconds_blocked_ += seconds;
    ++saves_by_bucket_[std::ranges::lower_bound(kSaveBuckets, seconds) - kSaveBuckets.begin()];
  } else if (event == "persisted") {
    // The state is as old as its save, however long the write took.
    Checkpointer& checkpointer = checkpointers_[name];
    const auto held = std::ranges::find(checkpointer.held, step, &DatedStep::step);
    const auto known = checkpointer.newest.find("disk");
    if (held != checkpointer.held.end()) {
      checkpointer.newest["disk"] = *held;
    } else if (known == checkpointer.newest.end() || known->second.step != step) {
      checkpointer.newest["disk"] = {step, now};
    }
    checkpointer.last_used = now;
    forget_least_used();
  }
  return true;
}

void SnapshotMetrics::forget_least_used() {
  while (checkpointers_.size() > kMostNamesInSeries) {
    checkpointers_.erase(
        std::ranges::min_element(checkpointers_, {}, [](const auto& each) { return each.second.last_used; }));
  }
}

std::vector<prometheus::MetricFamily> SnapshotMetrics::collect(Clock::time_point now) {
  prometheus::Registry fresh;
  const auto family = [&](auto builder, const char* name, const char* help) -> auto& {
    return builder.Name(name).Help(help).Labels(labels_).Register(fresh);
  };

  const std::scoped_lock lock(mutex_);
  if (!used_) return {};
  auto& memory = family(prometheus::BuildGauge(), "gradkeel_snapshot_memory_bytes",
                        "Memory that holds snapshots: the pod's own, and its copies of other pods'.");
  memory.Add({{"role", "own"}}).Set(static_cast<double>(own_bytes_));
  memory.Add({{"role", "copy"}}).Set(static_cast<double>(copy_bytes_));

  auto& steps = family(prometheus::BuildGauge(), "gradkeel_snapshot_step",
                       "The step of the newest save in each place.");
  auto& ages = family(prometheus::BuildGauge(), "gradkeel_snapshot_age_seconds",
                      "Time since the newest save in each place began.");
  for (const auto& [name, checkpointer] : checkpointers_) {
    for (const auto& [place, save] : checkpointer.newest) {
      const prometheus::Labels labels{{"checkpointer", name}, {"place", place}};
      steps.Add(labels).Set(static_cast<double>(save.step));
      ages.Add(labels).Set(std::max(0.0, std::chrono::duration<double>(now - save.begun).count()));
    }
  }

  family(prometheus::BuildHistogram(), "gradkeel_snapshot_save_duration_seconds",
         "How long each save blocked a rank.")
      .Add({}, prometheus::Histogram::BucketBoundaries(kSaveBuckets.begin(), kSaveBuckets.end()))
      .ObserveMultiple(saves_by_bucket_, seconds_blocked_);
  family(prometheus::BuildCounter(), "gradkeel_snapshot_skipped_saves_total",
         "Calls of save, by each rank, that saved nothing because the last save was still being copied.")
      .Add({})
      .Increment(events_.at("skipped"));
  auto& failures = family(prometheus::BuildCounter(), "gradkeel_snapshot_failures_total",
                          "Copies to the partner and writes to disk that have failed.");
  failures.Add({{"place", "partner"}}).Increment(failed_copies_);
  failures.Add({{"place", "disk"}}).Increment(events_.at("persist_failed"));
  auto& restores = family(prometheus::BuildCounter(), "gradkeel_snapshot_restores_total",
                          "Restores, by each rank, and where the state came from.");
  for (const std::string place : {"memory", "partner", "disk"})
    restores.Add({{"place", place}}).Increment(events_.at("restored_" + place));
  return fresh.Collect();
}

}  // namespace gradkeel
