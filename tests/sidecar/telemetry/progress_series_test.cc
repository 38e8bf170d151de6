#include <gmock/gmock.h>

#include "sidecar/telemetry/metrics.h"
#include "sidecar/telemetry/progress_metrics.h"
#include "sidecar/telemetry/step_pace.h"

namespace gradkeel {
namespace {

using testing::HasSubstr;
using testing::Not;

TEST(StepPace, StartUpAndRepeatedStepsDoNotCount) {
  StepPace pace;
  pace.add(1, 600, 5000);
  EXPECT_EQ(pace.seconds_per_step(), 0) << "one report, of a job that has been restored";
  pace.add(1, 602, 5001);
  pace.add(1, 603, 5001);
  EXPECT_EQ(pace.seconds_per_step(), 2);
}

TEST(StepPace, ARestartKeepsThePaceUntilTheNewProcessHasOne) {
  for (const int restored : {40, 100, 120}) {
    StepPace pace;
    for (int step = 0; step <= 100; ++step) pace.add(1, 2.0 * step, step);
    pace.add(2, 500, restored);
    EXPECT_EQ(pace.seconds_per_step(), 2) << restored;
    pace.add(2, 530, restored + 10);
    EXPECT_EQ(pace.seconds_per_step(), 3) << "as with fewer ranks";
  }
}

TEST(StepPace, ASecondTrainingInOneProcessStartsAfresh) {
  StepPace pace;
  pace.add(1, 0, 1);
  pace.add(1, 99, 100);
  pace.add(1, 200, 1);
  pace.add(1, 205, 2);
  EXPECT_EQ(pace.seconds_per_step(), 5);
}

TEST(StepPace, ItIncludesPausesAndForgetsWhatIsAQuarterOfAnHourOld) {
  StepPace pace;
  double now = 0;
  int step = 0;
  const auto train = [&](int steps, double seconds) {
    for (int i = 0; i < steps; ++i) pace.add(1, now += seconds, ++step);
  };
  for (int epoch = 0; epoch < 100; ++epoch) {
    train(99, 0.1);
    train(1, 10.1);  // an evaluation
  }
  EXPECT_NEAR(pace.seconds_per_step(), 0.2, 0.005);
  train(1802, 0.5);
  EXPECT_NEAR(pace.seconds_per_step(), 0.5, 1e-9);
  train(2, 3600);
  EXPECT_NEAR(pace.seconds_per_step(), 3600, 1e-6) << "steps may be longer than that";
}

TEST(ProgressSeries, TheyLastAcrossRestartsWhileThePodHasRankZero) {
  Metrics metrics("job", "node");
  EXPECT_THAT(metrics.scrape(), Not(HasSubstr("gradkeel_progress")));
  metrics.progress().record({.process = 1, .step = 10});
  EXPECT_THAT(metrics.scrape(), HasSubstr(R"(gradkeel_progress_step{node="node",training_job="job"} 10)"));
  for (const char* unknown : {"total_steps", "progress_loss", "step_duration", "remaining"})
    EXPECT_THAT(metrics.scrape(), Not(HasSubstr(unknown)));

  metrics.progress().record({1, 4'000'000'000, 12, 100, 0.5, 1});
  metrics.progress().record({.process = 1, .step = -1});
  metrics.start_attempt(1, 0, 4);
  EXPECT_EQ(metrics.progress().latest(), (Progress{12, 100, "0.5", 2}));
  EXPECT_THAT(metrics.scrape(), HasSubstr(R"(remaining_seconds{node="node",training_job="job"} 176)"));
  metrics.start_attempt(2, 2, 6);
  EXPECT_THAT(metrics.scrape(), Not(HasSubstr("gradkeel_progress")));
}

}  // namespace
}  // namespace gradkeel
