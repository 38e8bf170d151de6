#include "operator/decide/in_place_fixture.h"

namespace gradkeel::control {
namespace {

using enum Cause::Kind;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Pair;

TEST_F(InPlace, TheFirstPodGetsTheListOnceEveryTrainerHasStarted) {
  cluster.nodes = 2;
  run_for(20s);
  EXPECT_EQ(status.phase, Phase::kPending);
  EXPECT_EQ(status.message, cat("pod ", name("0-2"), ": Unschedulable"));
  cluster.nodes = 3;
  run_for(1s);
  EXPECT_EQ(status.phase, Phase::kStarting);
  EXPECT_THAT(cluster.lists, IsEmpty());
  run_until_training();
  EXPECT_EQ(cluster.lists.at(1), (MemberList{1,
                                             {{name("0-0"), "10.0.0.1", api::kPeerPort, 2},
                                              {name("0-1"), "10.0.0.2", api::kPeerPort, 2},
                                              {name("0-2"), "10.0.0.3", api::kPeerPort, 2}},
                                             api::kDefaultMasterPort}));
  EXPECT_FALSE(pod("0-1").summary.members);
  EXPECT_EQ(status.message, "every pod is running");
  EXPECT_EQ(status.master_addr, "10.0.0.1");
  EXPECT_EQ(status.world_size, 6);
  EXPECT_EQ(status.ranks.at(5).pod, name("0-2"));
  EXPECT_EQ(status.ranks.at(5).node, "node-2");
  const int settled = writes;
  run_for(1h);
  EXPECT_EQ(writes, settled);
}

TEST_F(InPlace, TheSidecarsRestartsAreRecordedAndKeepEveryPod) {
  train_for_an_hour();
  cluster.fail_rank(kStall, "nothing moves");
  run_for(1s);
  EXPECT_EQ(status.attempt, 1);
  EXPECT_EQ(status.failures, 1);
  EXPECT_THAT(status.restarts_by_cause, ElementsAre(Pair("Stall", 1)));
  EXPECT_EQ(stored["lastFailure"], (Json{{"attempt", 0},
                                         {"reason", "Stall"},
                                         {"message", "nothing moves"},
                                         {"time", kube::timestamp(cluster.now)}}));
  EXPECT_EQ(stored["conditions"][0]["status"], "True");
  EXPECT_THAT(pod_names(), ElementsAre("0-0", "0-1", "0-2"));
  run_for(1min);
  EXPECT_EQ(count_events("Stall"), 1);
  EXPECT_EQ(count_events("Restarting"), 1);
}

TEST_F(InPlace, RestartsWhileTheOperatorIsDownAreAllCounted) {
  train_for_an_hour("backoffLimit: 10");
  is_down = true;
  for (int i = 0; i < 6; ++i) cluster.fail_rank(i < 5 ? kRankFailed : kHang, cat("failure ", i));
  run_for(1min);
  is_down = false;
  run_for(1s);
  EXPECT_EQ(status.attempt, 6);
  EXPECT_THAT(status.restarts_by_cause, ElementsAre(Pair("Hang", 1), Pair("RankFailed", 5)));
  EXPECT_EQ(status.last_failure->message, "failure 5");
  EXPECT_EQ(count_events("RankFailed") + count_events("Hang"), RestartStatus::kFailuresKept);
}

TEST_F(InPlace, APodCannotFillTheStatusWithCauses) {
  train_for_an_hour();
  for (size_t letters = 1; letters <= 32; ++letters) {
    pod("0-0").counts.by_cause[std::string(letters, 'a')] =
        pod("0-0").counts.by_cause[std::string(letters, 'b')] = 1;
    run_for(1s);
  }
  EXPECT_EQ(status.restarts_by_cause.size(), 32);
}

TEST_F(InPlace, ASuccessWhileTheOperatorIsDownKeepsItsHistory) {
  train_for_an_hour();
  is_down = true;
  cluster.fail_rank(kRankFailed, "it broke");
  cluster.fail_rank(kRankFailed, "it broke again");
  cluster.end_job(JobEnd::kSucceeded, cause("it broke again"));
  run_for(1min);
  is_down = false;
  given.time_to_live = 100s;
  run_until_finished();
  EXPECT_EQ(status.phase, Phase::kSucceeded);
  EXPECT_EQ(std::tuple(status.attempt, status.restarts(), status.failures), std::tuple(2, 2, 2));
  EXPECT_EQ(status.last_failure->attempt, 1);
  EXPECT_EQ(status.last_failure->message, "it broke again");
  EXPECT_EQ(run_until([&] { return deleted_job; }), 100s);
  EXPECT_THAT(pod_names(), ElementsAre("0-0", "0-1", "0-2"));
}

TEST(InPlaceEnd, TheSidecarsEndIsTheJobs) {
  for (const auto& [end, reason] : {std::pair{JobEnd::kBackoffLimitExceeded, Reason::kBackoffLimitExceeded},
                                    {JobEnd::kFatalExitCode, Reason::kFatalExitCode},
                                    {JobEnd::kInvalid, Reason::kInvalid}}) {
    SimulatedOperator job;
    job.apply("backoffLimit: 0");
    job.run_until_training();
    job.cluster.end_job(end, {kRankFailed, "it broke", 2, 0, 0, 1});
    job.run_for(1min);
    EXPECT_EQ(job.status.phase, Phase::kFailed);
    EXPECT_EQ(job.status.reason, reason);
    EXPECT_EQ(job.status.message, "it broke");
    EXPECT_EQ(job.status.restarts(), 0);
    EXPECT_EQ(job.count_events("RankFailed"), 1);
    EXPECT_THAT(job.pod_names(), ElementsAre("0-0", "0-1"));
  }
}

TEST_F(InPlace, PodsThatAreStillExitingAfterTheEndGetAMoment) {
  train_for_an_hour();
  pod("0-2").is_cut_off = true;
  cluster.end_job(JobEnd::kSucceeded, {});
  run_until_finished();
  EXPECT_EQ(status.last_failure, std::nullopt);
  EXPECT_EQ(run_until([&] { return pod("0-2").summary.stopped; }), 5s);
}

class InPlaceWithCheckpointer : public InPlace {
 protected:
  // The job ends, and its last pod takes that long to write its part.
  void end_slowly(JobEnd end, Seconds time) {
    for (auto& [name, each] : cluster.pods) each.has_exit_program = true;
    pod("0-2").writes_until = cluster.now + time;
    cluster.end_job(end, cause("it broke"));
  }

  Seconds time_to_finish() {
    return run_until([&] { return status.finished(); });
  }
};

TEST_F(InPlaceWithCheckpointer, AJobSucceedsOnlyOnceEveryPodHasWrittenItsPart) {
  train_for_an_hour();
  given.time_to_live = 0s;
  cluster.fail_rank(kRankFailed, "it broke");
  end_slowly(JobEnd::kSucceeded, 10min);
  run_for(9min);
  EXPECT_EQ(status.phase, Phase::kRunning);
  EXPECT_THAT(status.message, HasSubstr(cat("waiting for pod ", name("0-2"), " to write")));
  EXPECT_FALSE(pod("0-2").summary.stopped || deleted_job);
  EXPECT_THAT(pod_names(), ElementsAre("0-0", "0-1", "0-2"));
  EXPECT_EQ(time_to_finish(), 1min);
  EXPECT_EQ(status.phase, Phase::kSucceeded);
  EXPECT_EQ(count_events("RankFailed"), 1);
}

TEST_F(InPlaceWithCheckpointer, AFailedJobWaitsTooAndReplacesNoPodThatIsDeletedMeanwhile) {
  train_for_an_hour();
  end_slowly(JobEnd::kFatalExitCode, 10min);
  run_for(1min);
  cluster.remove(name("0-0"));
  cluster.remove(name("0-1"));
  EXPECT_EQ(time_to_finish(), 9min);
  EXPECT_EQ(status.reason, Reason::kFatalExitCode);
  EXPECT_EQ(status.message, "it broke");
  EXPECT_EQ(count_events("RankFailed"), 1);
  EXPECT_THAT(pod_names(), ElementsAre("0-2"));
}

TEST_F(InPlaceWithCheckpointer, ASaveIsReasonToWaitWhereThePodsThatHaveEndedHadNoCheckpointer) {
  train_for_an_hour();
  pod("0-0").counts.saved_version = 1;
  pod("0-2").writes_until = cluster.now + 10min;
  cluster.end_job(JobEnd::kSucceeded, {});
  EXPECT_EQ(time_to_finish(), 10min);
}

TEST_F(InPlaceWithCheckpointer, TheWaitEndsAtTheLaunchersLimit) {
  train_for_an_hour();
  end_slowly(JobEnd::kSucceeded, 24h);
  EXPECT_EQ(time_to_finish(), 30min + 11s);
  EXPECT_EQ(status.phase, Phase::kSucceeded);
}

TEST_F(InPlaceWithCheckpointer, TheWaitEndsAtTheJobsDeadline) {
  train_for_an_hour("activeDeadlineSeconds: 3900");
  end_slowly(JobEnd::kSucceeded, 24h);
  time_to_finish();
  EXPECT_EQ(cluster.now, status.start_time.value() + 3900s);
  EXPECT_EQ(status.phase, Phase::kSucceeded);
}

TEST_F(InPlaceWithCheckpointer, AReplacementHasNoBackOffIfItsPodTookPartInASave) {
  train_for_an_hour("backoffLimit: 100");
  const auto lose_first_pod = [&] {
    cluster.run_out_of_memory(name(members().at(0)));
    return run_until_training();
  };
  const Seconds at_first = lose_first_pod();
  for (int round = 0; round < 6; ++round) lose_first_pod();
  ASSERT_GE(lose_first_pod(), 128s);
  SimulatedPod& coordinator = pod(members().at(0));
  coordinator.counts.merge({.saved_version = coordinator.version, .failures_before_save = status.failures});
  run_for(5s);
  EXPECT_EQ(lose_first_pod(), at_first);
  EXPECT_EQ(cluster.training().at(0).by_sidecars.failures_before_save, 8) << "for the new coordinator";
  for (int round = 0; round < 5; ++round) lose_first_pod();
  EXPECT_GE(lose_first_pod(), 64s) << "that save says nothing of later pods";
  EXPECT_EQ(status.failures, 15);
}

}  // namespace
}  // namespace gradkeel::control
