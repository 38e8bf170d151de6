#include <gmock/gmock.h>
#include <prometheus/metric_family.h>

#include <cmath>

#include "common/text/text.h"
#include "sidecar/telemetry/metrics.h"
#include "sidecar/telemetry/snapshot_metrics.h"

namespace gradkeel {
namespace {

using enum OwnPartState::Stage;
using Values = std::map<std::string, double>;

// Step n is begun at second n.
Clock::time_point time_of_step(int64_t step) { return Clock::time_point{} + std::chrono::seconds(step); }

class SnapshotSeries : public testing::Test {
 protected:
  // Each part is a step and a stage.
  void hold(const std::vector<std::pair<int64_t, OwnPartState::Stage>>& parts) {
    std::vector<OwnPartState> states;
    states.reserve(parts.size());
    for (const auto& [step, stage] : parts)
      states.push_back({"run", cat(step), step, time_of_step(step), stage});
    metrics_.set_own_parts(states);
  }

  // At second 100, by the value of that label.
  Values values(const std::string& name, const std::string& label = "place") {
    Values found;
    for (const prometheus::MetricFamily& family : metrics_.collect(time_of_step(100))) {
      if (family.name != "gradkeel_snapshot_" + name) continue;
      for (const prometheus::ClientMetric& metric : family.metric) {
        const auto key = std::ranges::find(metric.label, label, &prometheus::ClientMetric::Label::name);
        found[key == metric.label.end() ? "" : key->value] = metric.gauge.value + metric.counter.value;
      }
    }
    return found;
  }

  SnapshotMetrics metrics_{{}};
};

TEST_F(SnapshotSeries, ThereAreNoneUntilACheckpointerIsUsedAndTheyOutliveAttempts) {
  Metrics all("job", "node");
  all.snapshots().set_memory(0, 0);
  all.snapshots().set_own_parts({});
  EXPECT_EQ(all.scrape(), "");
  all.snapshots().set_memory(0, 4096);
  all.start_attempt(1, 2, 4);
  EXPECT_THAT(all.scrape(),
              testing::ContainsRegex("gradkeel_snapshot_memory_bytes.*role=\"copy\"[^ ]* 4096\n"));
}

TEST_F(SnapshotSeries, ASaveCountsOnlyWhenAllThePodsPartsHaveGotThere) {
  hold({{1, kSent}, {1, kWriting}});
  EXPECT_EQ(values("step"), Values{});
  hold({{1, kCopied}, {1, kSent}});
  EXPECT_EQ(values("step"), (Values{{"memory", 1}}));
  hold({{1, kCopied}, {1, kCopied}, {2, kCopied}});
  EXPECT_EQ(values("step"), (Values{{"memory", 1}, {"partner", 1}})) << "a rank has not begun step 2";
  hold({{1, kCopied}, {1, kCopied}, {2, kCopied}, {2, kSent}});
  EXPECT_EQ(values("step"), (Values{{"memory", 2}, {"partner", 1}}));
  EXPECT_EQ(values("age_seconds"), (Values{{"memory", 98}, {"partner", 99}}));
}

TEST_F(SnapshotSeries, ThePartnersSaveAgesWhileCopiesFailAndGoesWithThePartner) {
  hold({{1, kCopied}});
  hold({{8, kSent}, {9, kSent}});
  EXPECT_EQ(values("age_seconds"), (Values{{"memory", 91}, {"partner", 99}}));
  hold({{9, kSent}, {10, kWhole}});
  EXPECT_EQ(values("step"), (Values{{"memory", 10}}));
  hold({});
  EXPECT_EQ(values("step"), Values{});
}

TEST_F(SnapshotSeries, TheDisksSaveIsAsOldAsItsStateHoweverLateItIsReported) {
  hold({{5, kWhole}, {30, kWhole}});
  ASSERT_TRUE(metrics_.report("run", "persisted", 5, 0, time_of_step(31)));
  hold({{30, kWhole}, {40, kWhole}});
  ASSERT_TRUE(metrics_.report("run", "persisted", 5, 0, time_of_step(41)));
  EXPECT_EQ(values("step"), (Values{{"memory", 40}, {"disk", 5}}));
  EXPECT_EQ(values("age_seconds"), (Values{{"memory", 60}, {"disk", 95}}));
}

TEST_F(SnapshotSeries, EachEventHasItsCounter) {
  int times = 0;
  for (const char* event :
       {"skipped", "persist_failed", "restored_memory", "restored_partner", "restored_disk"}) {
    ++times;
    for (int i = 0; i < times; ++i) ASSERT_TRUE(metrics_.report("run", event, 1, 0));
  }
  metrics_.count_failed_copy();
  EXPECT_EQ(values("skipped_saves_total"), (Values{{"", 1}}));
  EXPECT_EQ(values("failures_total"), (Values{{"partner", 1}, {"disk", 2}}));
  EXPECT_EQ(values("restores_total"), (Values{{"memory", 3}, {"partner", 4}, {"disk", 5}}));
}

TEST_F(SnapshotSeries, TheTimeThatSavesBlockedIsAHistogram) {
  Metrics all("job", "node");
  for (const double seconds : {0.25, 0.5, 1000.0})
    ASSERT_TRUE(all.snapshots().report("run", "saved", 1, seconds));
  for (const char* line : {"count[^ ]* 3", "sum[^ ]* 1000.75", "bucket[^ ]*le=\"0.25\"[^ ]* 1"})
    EXPECT_THAT(all.scrape(), testing::ContainsRegex(cat("snapshot_save_duration_seconds_", line, '\n')));
}

TEST_F(SnapshotSeries, ABadReportIsRefusedAndRecordsNothing) {
  EXPECT_FALSE(metrics_.report("run", "restored_tape", 1, 0));
  for (const double seconds : {-1.0, std::nan(""), 1e300})
    EXPECT_FALSE(metrics_.report("run", "saved", 1, seconds));
  EXPECT_TRUE(metrics_.collect().empty());
}

TEST_F(SnapshotSeries, OnlyTheCheckpointersThatSavedLastHaveSeriesOfTheirOwn) {
  std::vector<OwnPartState> parts;
  Values latest;
  for (int step = 1; step <= 50; ++step) {
    parts.push_back({cat("run ", step), "save", step, time_of_step(step), kWhole});
    metrics_.set_own_parts(parts);
    ASSERT_TRUE(metrics_.report(parts.back().name, "persisted", step, 0, time_of_step(step)));
    if (std::cmp_greater(step + kMostNamesInSeries, 50)) latest[parts.back().name] = step;
  }
  EXPECT_EQ(values("step", "checkpointer"), latest);
}

TEST_F(SnapshotSeries, ANameStaysInsideItsLabel) {
  Metrics all("job", "node");
  ASSERT_TRUE(all.snapshots().report("a\"} 1\nb\\", "persisted", 1, 0));
  EXPECT_THAT(all.scrape(), testing::HasSubstr(R"(checkpointer="a\"} 1\nb\\")"));
}

}  // namespace
}  // namespace gradkeel
