#include "operator/decide/progress.h"

#include "operator/decide/simulated_job.h"

namespace gradkeel::control {
namespace {

class JobProgress : public SimulatedJob {
 protected:
  JobProgress() { given({kRunning, kRunning}); }

  // The job reports a new step every second, and is reconciled each time. Returns when it was written.
  std::vector<Time> train(Seconds time, int64_t total) {
    std::vector<Time> writes;
    for (const Time end = observed.now + time; observed.now < end; observed.now += 1s) {
      observed.status = status;
      observed.progress = {++steps, total, "0.5", 1};
      Decision next{status};
      follow_progress(observed, next);
      if (!status.progress || next.status.progress->reported != status.progress->reported)
        writes.push_back(observed.now);
      status = next.status;
    }
    return writes;
  }

  int64_t steps = 0;
};

TEST_F(JobProgress, ADayOfStepsTakesFewWritesAndIsNeverFiveMinutesBehind) {
  const std::vector<Time> writes = train(24h, 24h / 1s);
  EXPECT_LE(writes.size(), 340);
  for (size_t i = 1; i < writes.size(); ++i) {
    EXPECT_GE(writes[i] - writes[i - 1], 30s);
    EXPECT_LE(writes[i] - writes[i - 1], 5min);
  }
  EXPECT_EQ(writes.front(), kStart);
  EXPECT_EQ(writes.at(1), kStart + 30s);
  EXPECT_LE(observed.now - writes.back(), 30s) << "near the end, the time left is fresh";
}

TEST_F(JobProgress, AJobThatAlwaysClaimsToBeAtItsEndGetsTwoWritesAMinute) {
  EXPECT_EQ(train(1h, 1).size(), 120);
}

TEST_F(JobProgress, ANewStepIsStoredWithNoOtherEventAndAnOldOneNeverAgain) {
  observed.progress = {100, 8200, "NaN", 1.0 / 3};
  step();
  EXPECT_EQ(stored["progress"],
            yaml(R"({step: 100, total: 8200, done: 1%, loss: "NaN", secondsPerStep: 0.333333,
    secondsLeft: 2700, timeLeft: 45m, updateTime: "2030-01-01T00:00:00Z"})"));
  observed.progress = {200, 8200, "1", 0.25};
  step();
  EXPECT_EQ(after(29s).progress->reported.step, 100);
  EXPECT_EQ(after(1s).progress->reported.step, 200);
  const Json settled = stored;
  after(10min);
  EXPECT_EQ(stored, settled);
}

TEST_F(JobProgress, NewPodsGoOnFromTheirStepAtTheOldPace) {
  spec = "backoffLimit: 1";
  observed.progress = {100, 1000, "", 2};
  step();
  observed.progress = {110, 1000, "", 2};
  const std::string failure = failed(Cause::Kind::kRankFailed, "rank 0 exited");
  EXPECT_EQ(given({failure, failure}).phase, Phase::kRestarting);
  EXPECT_EQ(status.progress->reported.step, 110) << "the status is written anyway";
  observed.progress.reset();
  after(1min);
  EXPECT_EQ(given({kRunning, kRunning}).phase, Phase::kRunning);
  EXPECT_EQ(stored["progress"]["secondsLeft"], 1780);
  observed.progress = {50, 1000};
  step();
  EXPECT_EQ(stored["progress"]["secondsLeft"], 1900);
}

TEST_F(JobProgress, AJobThatHasSucceededHasItsLastStepAndNoTimeLeft) {
  observed.progress = {100, 1000, "2", 2};
  step();
  const std::string message = to_text(final_progress_suffix({1000, 1000, "0.1", 2}));
  given({cat("status: {containerStatuses: [{name: main, state: {terminated: {exitCode: 0, message: ", message,
             "}}}]}"),
         kSucceeded});
  EXPECT_EQ(status.phase, Phase::kSucceeded);
  EXPECT_EQ(stored["progress"], yaml(R"({step: 1000, total: 1000, done: 100%, loss: "0.1", secondsPerStep: 2,
    updateTime: "2030-01-01T00:00:00Z"})"));
}

TEST_F(JobProgress, TheLastReportIsStoredOnceEvenIfItComesAfterTheJobsEnd) {
  observed.progress = {100, 1000, "2", 2};
  step();
  ASSERT_EQ(given({kSucceeded, kSucceeded}).phase, Phase::kSucceeded);
  observed.status = status;
  observed.pods.at(0).final_progress = Progress{1000, 1000, "0.1"};
  Decision late{observed.status};
  follow_progress(observed, late);
  EXPECT_EQ(late.status.progress->reported.step, 1000);

  observed.status = late.status;
  observed.now += 1h;
  Decision again{observed.status};
  follow_progress(observed, again);
  EXPECT_EQ(again.status.progress->updated, late.status.progress->updated);
}

}  // namespace
}  // namespace gradkeel::control
