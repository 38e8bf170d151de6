#include "operator/decide/other_containers.h"

#include "operator/decide/simulated_job.h"

namespace gradkeel::control {
namespace {

constexpr const char* kRuns = "running: {startedAt: '2030-01-01T00:00:00Z'}";

std::string exited_with(int code) { return cat("terminated: {exitCode: ", code, '}'); }

std::string with_states(const std::string& trainer, const std::string& uploader,
                        std::string_view phase = "Running") {
  return cat("status: {phase: ", phase, ", containerStatuses: [{name: main, state: {", trainer,
             "}}, {name: up, state: {", uploader, "}}]}");
}

class OtherContainers : public SimulatedJob {
 protected:
  void start(const std::string& fields) {
    spec = cat("{template: {spec: {containers: [{name: main, command: [x]}, {name: up}]}}, ", fields, '}');
    given({with_states(kRuns, kRuns), with_states(kRuns, kRuns)});
  }
  void end_trainers(int code) {
    for (const int worker : {0, 1}) change(0, worker, with_states(exited_with(code), kRuns));
  }
};

TEST_F(OtherContainers, AJobSucceedsOnceTheyHaveFinishedAndNamesOneThatFailed) {
  start("finishTimeoutSeconds: 600");
  end_trainers(0);
  EXPECT_EQ(after(599s).phase, Phase::kRunning);
  EXPECT_EQ(status.message, cat("waiting for container up of pod ", pod(0),
                                " and of 1 more to finish: every rank has finished"));
  EXPECT_FALSE(change(0, 0, with_states(exited_with(0), exited_with(0), "Succeeded")).finished());
  EXPECT_EQ(change(0, 1, with_states(exited_with(0), exited_with(4), "Failed")).phase, Phase::kSucceeded);
  EXPECT_EQ(status.message,
            cat("every rank has finished; pod ", pod(1), ": container up exited with code 4"));
  EXPECT_FALSE(stopped(0, 0) || stopped(0, 1));
}

TEST_F(OtherContainers, OneThatIsStoppedIsNamedWithoutATimeoutToo) {
  start("backoffLimit: 0");
  end_trainers(0);
  EXPECT_EQ(status.phase, Phase::kSucceeded);
  EXPECT_THAT(after(5s).message, HasSubstr("stopped container up of pod " + pod(0)));
}

TEST_F(OtherContainers, OneThatCannotStartIsNamedAndNotWaitedFor) {
  start("finishTimeoutSeconds: 600");
  const std::string bad_image = "waiting: {reason: ErrImagePull, message: not found}";
  for (const int worker : {0, 1}) change(0, worker, with_states(exited_with(0), bad_image));
  EXPECT_EQ(status.phase, Phase::kSucceeded);
  EXPECT_EQ(after(5s).message, cat("every rank has finished; pod ", pod(0),
                                   ": container up did not start: ErrImagePull: not found"));
  EXPECT_TRUE(stopped(0, 0) && stopped(0, 1));
}

TEST_F(OtherContainers, OneThatIsStillBeingCreatedIsWaitedFor) {
  start("finishTimeoutSeconds: 600");
  for (const int worker : {0, 1})
    change(0, worker, with_states(exited_with(0), "waiting: {reason: PodInitializing}"));
  EXPECT_FALSE(after(599s).finished() || stopped(0, 0));
}

TEST_F(OtherContainers, AFailedAttemptsHaveTheirTimeBeforeTheRestart) {
  start("finishTimeoutSeconds: 600");
  end_trainers(1);
  EXPECT_EQ(after(599s).attempt, 1);
  EXPECT_FALSE(stopped(0, 0));
  EXPECT_THAT(decision.create_pods, testing::IsEmpty());
  after(1s);
  EXPECT_TRUE(stopped(0, 0) && stopped(0, 1));
}

TEST_F(OtherContainers, ATrainerThatRunsOnIsStoppedAfterItsGracePeriod) {
  start("finishTimeoutSeconds: 600, backoffLimit: 0");
  change(0, 0, with_states(exited_with(1), kRuns));
  after(39s);
  EXPECT_FALSE(stopped(0, 1));
  after(1s);
  EXPECT_TRUE(stopped(0, 1));
  EXPECT_FALSE(after(559s).finished() || stopped(0, 0));
  EXPECT_EQ(after(1s).reason, Reason::kBackoffLimitExceeded);
  EXPECT_EQ(status.failures, 1);
}

TEST_F(OtherContainers, ADisruptionDoesNotWaitForThem) {
  start("finishTimeoutSeconds: 600");
  pods.erase({0, 0});
  EXPECT_EQ(step().attempt, 1);
  EXPECT_TRUE(stopped(0, 1));
}

TEST_F(OtherContainers, PreemptionEndsTheWaitButNotTheSuccess) {
  start("finishTimeoutSeconds: 600");
  end_trainers(0);
  observed.gpus.admission = Admission{.state = Admission::State::kPreempted};
  EXPECT_EQ(step().phase, Phase::kSucceeded);
  after(5s);
  EXPECT_TRUE(stopped(0, 0));
}

TEST_F(OtherContainers, TheJobsDeadlineEndsTheWaitButNotTheSuccess) {
  start("finishTimeoutSeconds: 600, activeDeadlineSeconds: 100");
  end_trainers(0);
  EXPECT_EQ(after(100s).phase, Phase::kSucceeded);
  EXPECT_TRUE(stopped(0, 0));
}

TEST_F(OtherContainers, SuspendingEndsTheWaitButNotTheSuccess) {
  start("finishTimeoutSeconds: 600");
  end_trainers(0);
  spec.insert(1, "suspend: true, ");
  EXPECT_EQ(step().phase, Phase::kSucceeded);
}

}  // namespace
}  // namespace gradkeel::control
