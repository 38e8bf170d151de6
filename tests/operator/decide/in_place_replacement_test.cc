#include "operator/decide/in_place_fixture.h"

namespace gradkeel::control {
namespace {

using enum Cause::Kind;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Pair;

TEST_F(InPlace, ADeletedPodIsReplacedAloneAndInItsPlace) {
  train_for_an_hour("backoffLimit: 0");
  cluster.stop_time = 20s;
  cluster.remove(name("0-1"));
  run_for(1s);
  EXPECT_THAT(pod_names(), ElementsAre("0-0", "0-1", "0-2", "1-1")) << "before the old one has ended";
  EXPECT_EQ(status.phase, Phase::kRestarting);
  EXPECT_EQ(status.message, cat("pod ", name("0-1"), " was deleted"));
  EXPECT_EQ(run_until_training(), 21s);
  EXPECT_THAT(members(), ElementsAre("0-0", "1-1", "0-2"));
  EXPECT_EQ(status.ranks.at(2).pod, name("1-1"));
  EXPECT_THAT(status.restarts_by_cause, ElementsAre(Pair("PodDeleted", 1)));
  EXPECT_EQ(status.failures, 0);
  EXPECT_THAT(cluster.attempts, ElementsAre(0, 1));
  EXPECT_EQ(status.attempt, 1);
  const Json& labels = rendered.at(name("1-1"))["metadata"]["labels"];
  EXPECT_EQ(labels[render::kAttemptLabel], "0");
  EXPECT_EQ(labels[render::kNodeRankLabel], "1");
}

TEST_F(InPlace, TheFirstPodIsReplacedWithoutDelayAndTheCountsGoOn) {
  train_for_an_hour();
  cluster.fail_rank(kRankFailed, "it broke");
  for (int round = 0; round < 10; ++round) {
    cluster.remove(name(members().at(0)));
    EXPECT_EQ(run_until_training(), 5s);
  }
  EXPECT_THAT(members(), ElementsAre("11-0", "0-1", "0-2"));
  EXPECT_EQ(status.master_addr, pod("11-0").summary.sidecar_address);
  EXPECT_THAT(status.restarts_by_cause, ElementsAre(Pair("PodDeleted", 10), Pair("RankFailed", 1)));
  EXPECT_EQ(cluster.lists.at(11).by_sidecars.failures, 1);
  EXPECT_EQ(cluster.lists.at(11).by_operator.restarts(), 10);
}

TEST_F(InPlace, PodsThatAreLostTogetherCostOneRestart) {
  train_for_an_hour();
  cluster.run_out_of_memory(name("0-0"));
  run_for(1s);
  cluster.run_out_of_memory(name("0-2"));
  run_until_training();
  EXPECT_THAT(members(), ElementsAre("1-0", "0-1", "2-2"));
  EXPECT_THAT(status.restarts_by_cause, ElementsAre(Pair("OutOfMemory", 1)));
  EXPECT_EQ(status.failures, 1);
}

TEST_F(InPlace, BackoffLimitIsForBothPartiesFailuresAndTheLastFailedPodIsKept) {
  train_for_an_hour();
  cluster.fail_rank(kRankFailed, "it broke");
  cluster.exit_alone(name("0-1"), kCleanupFailed, "a process will not die");
  run_until_training();
  EXPECT_THAT(pod_names(), ElementsAre("0-0", "0-1", "0-2", "2-1"));
  EXPECT_EQ(status.last_failure->kind, Failure::Kind::kCleanupFailed);
  EXPECT_EQ(cluster.lists.at(2).by_operator.failures, 1);
  cluster.exit_alone(name("0-2"), kSidecarDied, "the sidecar has died");
  run_until_training();
  EXPECT_THAT(pod_names(), ElementsAre("0-0", "0-2", "2-1", "3-2"));
  cluster.run_out_of_memory(name("0-0"));
  run_until_finished();
  EXPECT_EQ(status.reason, Reason::kBackoffLimitExceeded);
  EXPECT_THAT(status.message, HasSubstr("OOMKilled"));
  EXPECT_EQ(std::tuple(status.attempt, status.restarts(), status.failures), std::tuple(3, 3, 4));
  EXPECT_THAT(pod_names(), ElementsAre("0-0", "2-1", "3-2"));
  EXPECT_TRUE(pod("2-1").summary.stopped && pod("3-2").summary.stopped);
}

TEST_F(InPlace, FailuresThatAreHeardOfLateStillCountAndDoNotHideALaterOne) {
  train_for_an_hour("backoffLimit: 2");
  reaches_pods = false;
  cluster.fail_rank(kRankFailed, "it broke");
  cluster.fail_rank(kRankFailed, "it broke");
  cluster.run_out_of_memory(name("0-1"));
  run_for(1s);
  reaches_pods = true;
  run_for(1s);
  EXPECT_EQ(status.reason, Reason::kBackoffLimitExceeded);
  EXPECT_EQ(status.last_failure->kind, Failure::Kind::kOutOfMemory);
  EXPECT_EQ(status.last_failure->attempt, 2);
}

TEST_F(InPlace, AFatalExitCodeOfAContainerFailsTheJob) {
  train_for_an_hour("fatalExitCodes: [137]");
  cluster.run_out_of_memory(name("0-1"));
  run_until_finished();
  EXPECT_EQ(status.reason, Reason::kFatalExitCode);
}

TEST_F(InPlace, AnUnhealthyGpuCostsNoFailureAndIsRetriedEverMoreSlowly) {
  train_for_an_hour("backoffLimit: 0");
  std::vector<int64_t> made;
  for (int round = 0; round < 11; ++round) {
    made.push_back(pod(members().at(1)).summary.created.time_since_epoch().count());
    cluster.exit_alone(name(members().at(1)), kGpuUnhealthy, "Xid 79");
    run_until_training();
  }
  std::adjacent_difference(made.begin(), made.end(), made.begin());
  EXPECT_THAT(std::vector(made.begin() + 4, made.end()), ElementsAre(8, 16, 32, 64, 128, 256, 300));
  EXPECT_THAT(status.restarts_by_cause, ElementsAre(Pair("GpuUnhealthy", 11)));
  run_for(1h);
  cluster.exit_alone(name(members().at(1)), kGpuUnhealthy, "Xid 79");
  run_until_training();
  cluster.exit_alone(name(members().at(1)), kGpuUnhealthy, "Xid 79");
  EXPECT_EQ(run_until_training(), 5s) << "a pod that has lasted ends the back-off";
}

TEST_F(InPlace, LaterPodsAvoidANodeThatIsBlamedTwiceRunning) {
  train_for_an_hour();
  cluster.fail_rank(kRankFailed, "it broke", name("0-1"), 2);
  run_for(1min);
  EXPECT_THAT(status.bad_nodes.avoided, IsEmpty());
  cluster.run_out_of_memory(name("0-1"));
  run_until_training();
  EXPECT_EQ(stored["badNodes"]["avoided"][0]["node"], "node-1");
  EXPECT_EQ(count_events("Avoiding"), 1);
  EXPECT_THAT(to_text(rendered.at(name("2-1"))["spec"]["affinity"]), HasSubstr("node-1"));
}

TEST_F(InPlace, ABlamedOrUnhealthyGpuIsAvoidedByItsUuid) {
  const std::string spec = "workers: [{gpuCount: 2, replicas: 2}]";
  const std::string unhealthy = "GPU-00000000-0000-0000-0000-00000000000a";
  const std::string blamed = "GPU-00000000-0000-0000-0000-00000000000b";
  given.gpus.assignment = {GpuAllocation::kDra, {}, true};
  given.gpus.found[1] = {{0, unhealthy}, {1, blamed}};
  train_for_an_hour(spec);
  for (int i = 0; i < 2; ++i) cluster.fail_rank(kRankFailed, "it broke", name("0-1"), 3);
  run_for(1min);
  cluster.exit_alone(name("0-1"), kGpuUnhealthy, unhealthy + " has reported Xid 79");
  run_until_training();
  EXPECT_THAT(status.bad_nodes.avoided,
              ElementsAre(testing::Field(&Avoided::what, NodeOrGpu{"node-1", blamed}),
                          testing::Field(&Avoided::what, NodeOrGpu{"node-1", unhealthy})));
  EXPECT_EQ(count_events("Avoiding"), 2);
}

TEST_F(InPlace, APodOnALostNodeIsLeftOutOnlyOnceItMustHaveStopped) {
  train_for_an_hour("backoffLimit: 0");
  for (const std::string id : {"0-2", "0-0"}) {
    pod(id).is_cut_off = true;
    run_until([&] { return pod(id).summary.deletion_deadline.has_value(); });
    EXPECT_EQ(status.last_failure->kind, Failure::Kind::kNodeLost);
    run_for(SimulatedCluster::kGrace + kLongestMemberSilence);
    EXPECT_EQ(status.message, cat("waiting for pod ", name(id), " to end"));
    EXPECT_EQ(run_until_training(), 2s);
  }
  EXPECT_THAT(members(), ElementsAre("2-0", "0-1", "1-2"));
  EXPECT_THAT(status.restarts_by_cause, ElementsAre(Pair("NodeLost", 2)));
}

TEST_F(InPlace, AJobThatIsCutOffWholeIsNotStartedASecondTime) {
  train_for_an_hour();
  for (auto& [pod_name, each] : cluster.pods) each.is_cut_off = true;
  run_for(2min);
  EXPECT_EQ(status.phase, Phase::kRunning);
  EXPECT_THAT(status.message, HasSubstr("node node-0 is not ready"));
  run_for(1h);
  EXPECT_THAT(members(), ElementsAre("0-0", "0-1", "0-2"));
  EXPECT_EQ(status.reason, Reason::kWaitingForPods);
  EXPECT_THAT(status.message, HasSubstr("they may still be training"));
  pod("0-1").is_cut_off = false;
  run_until_training();
  EXPECT_THAT(members(), ElementsAre("1-0", "1-1", "1-2"));
}

TEST_F(InPlace, AListThatNeverArrivedDoesNotVouchForTheOneBefore) {
  train_for_an_hour("workers: [{cpuRanks: 1, replicas: 2, minReplicas: 1}]");
  pod("0-0").is_cut_off = pod("0-1").is_cut_off = true;
  apply("workers: [{cpuRanks: 1, replicas: 3, minReplicas: 1}]");
  run_for(1h);
  EXPECT_EQ(status.in_place->version, 2) << "the new pod is in that list, and not in the one that trains";
  EXPECT_THAT(members(), ElementsAre("0-0", "0-1"));
  EXPECT_THAT(status.message, HasSubstr("they may still be training"));
}

TEST_F(InPlace, AMemberThatStaysOutOfReachIsReplacedAlone) {
  train_for_an_hour();
  for (const std::string id : {"0-1", "0-0"}) {
    pod(id).is_isolated = true;
    EXPECT_EQ(run_until([&] { return pod(id).summary.stopped; }), 61s);
    run_until_training();
  }
  EXPECT_THAT(members(), ElementsAre("2-0", "1-1", "0-2"));
  EXPECT_THAT(status.restarts_by_cause, ElementsAre(Pair("WorkerLost", 2)));
  EXPECT_EQ(status.failures, 2);
}

TEST_F(InPlace, AMemberThatReturnsInTimeIsKept) {
  train_for_an_hour();
  for (int round = 0; round < 3; ++round) {
    pod("0-1").is_isolated = true;
    run_for(50s);
    EXPECT_EQ(status.phase, Phase::kRestarting);
    EXPECT_EQ(status.message, cat("waiting for pod ", name("0-1")));
    pod("0-1").is_isolated = false;
    run_until_training();
  }
  EXPECT_THAT(pod_names(), ElementsAre("0-0", "0-1", "0-2"));
}

TEST_F(InPlace, APodThatWillNotEndIsJudgedByItsOwnAccountAndThenLeftOut) {
  train_for_an_hour();
  pod("0-1").never_ends = pod("0-2").is_isolated = true;
  pod("0-1").departure = {kGpuUnhealthy, "Xid 79"};
  EXPECT_EQ(run_until([&] { return pod("0-1").summary.stopped; }), 1s);
  pod("0-2").is_isolated = false;
  run_until_training();
  EXPECT_TRUE(pod("0-1").summary.deletion_deadline);
  EXPECT_THAT(members(), ElementsAre("0-0", "1-1", "0-2"));
  EXPECT_THAT(status.restarts_by_cause, ElementsAre(Pair("GpuUnhealthy", 1)));
  EXPECT_THAT(status.bad_nodes.avoided, ElementsAre(testing::Field(&Avoided::what, NodeOrGpu{"node-1"})));
}

TEST_F(InPlace, AKeptPodWhoseSidecarHangsIsDeletedAndDoesNotHoldUpAResume) {
  train_for_an_hour();
  pod("0-1").sidecar_hangs = true;
  cluster.exit_alone(name("0-1"), kSidecarDied, "the sidecar does not answer");
  run_until_training();
  EXPECT_FALSE(pod("0-1").summary.deletion_deadline);
  apply("suspend: true");
  run_for(5s);
  apply("suspend: false");
  run_until_training();
  EXPECT_TRUE(pod("0-1").summary.deletion_deadline);
}

TEST_F(InPlace, ACoordinatorThatOnlyTheOperatorCannotReachIsLeftAlone) {
  train_for_an_hour();
  unreachable_nodes = {"node-0"};
  run_for(1h);
  EXPECT_THAT(cluster.attempts, ElementsAre(0));
  EXPECT_EQ(status.phase, Phase::kRunning);
}

TEST_F(InPlace, ACoordinatorThatMissesMoreMembersThanItListsIsTheOneReplaced) {
  train_for_an_hour("workers: [{cpuRanks: 1, replicas: 8}]");
  for (int number = 1; number < 8; ++number) pod(cat("0-", number)).is_isolated = true;
  run_until([&] { return status.restarts() > 0; });
  for (int number = 1; number < 8; ++number) pod(cat("0-", number)).is_isolated = false;
  run_until_training();
  EXPECT_THAT(members(), ElementsAre("1-0", "0-1", "0-2", "0-3", "0-4", "0-5", "0-6", "0-7"));
}

TEST_F(InPlace, AMemberOnAnotherNodeTellsThatTheCoordinatorsNodeHasNoNetwork) {
  train_for_an_hour("workers: [{cpuRanks: 1, replicas: 4}]");
  for (const char* id : {"0-0", "0-1", "0-3"}) {
    cluster.patch(name(id), {{"spec", {{"nodeName", "node-0"}}}});
    pod(id).is_isolated = true;
  }
  EXPECT_EQ(run_until([&] { return pod("0-0").summary.stopped; }), 61s);
}

TEST_F(InPlace, AListThatCannotBeHandedOutBlocksTheJobForABoundedTime) {
  apply("{startTimeoutSeconds: 100, backoffLimit: 0}");
  may_annotate = false;
  run_for(90s);
  EXPECT_EQ(status.reason, Reason::kBlocked);
  EXPECT_EQ(status.message, "a policy forbids it");
  run_for(20s);
  EXPECT_EQ(status.reason, Reason::kBackoffLimitExceeded);
  EXPECT_THAT(status.message, HasSubstr("did not get the list of members within 100 s: a policy forbids it"));
}

TEST_F(InPlace, ACoordinatorWhoseKubeletDoesNotPassOnTheListIsReplaced) {
  train_for_an_hour("startTimeoutSeconds: 100");
  pod("0-0").is_wedged = true;
  cluster.remove(name("0-1"));
  run_until_training();
  EXPECT_THAT(members(), ElementsAre("2-0", "1-1", "0-2"));
  EXPECT_THAT(status.restarts_by_cause, ElementsAre(Pair("NeverArrived", 1), Pair("PodDeleted", 1)));
}

TEST_F(InPlace, AMemberThatHasBeenGivenUpCannotStartAnotherAttempt) {
  train_for_an_hour();
  pod("0-1").is_isolated = pod("0-1").is_wedged = true;
  run_until([&] { return status.restarts() > 0; });
  run_for(1s);
  pod("0-1").is_isolated = false;
  run_for(10s);
  EXPECT_THAT(members(), IsEmpty());
  MemberList withdrawn = cluster.lists.at(1);
  withdrawn.is_withdrawn = true;
  EXPECT_EQ(pod("0-0").file, withdrawn);
  run_until_training();
  EXPECT_THAT(cluster.attempts, ElementsAre(0, 1));
}

TEST_F(InPlace, LatePodsCountIfAnyOfThemCannotStart) {
  train_for_an_hour("startTimeoutSeconds: 100");
  cluster.start_time = 1h;
  for (const char* id : {"0-1", "0-2"}) cluster.remove(name(id));
  run_for(10s);
  cluster.patch(name("1-2"),
                yaml("status: {containerStatuses: [{name: main, state: {waiting: {message: no volume}}}]}"));
  run_for(100s);
  EXPECT_THAT(status.restarts_by_cause, ElementsAre(Pair("NeverArrived", 1), Pair("PodDeleted", 1)));
  EXPECT_THAT(status.last_failure->message, HasSubstr("no volume"));
}

TEST_F(InPlace, TheBackOffGoesOnFromOneOfKueuesGroupsToTheNext) {
  train_for_an_hour(
      "{workers: [{cpuRanks: 1}], template: {metadata: {labels: {kueue.x-k8s.io/queue-name: gpus}}}}");
  Seconds pause{};
  for (int round = 0; round < 10; ++round) {
    cluster.exit_alone(name(members().at(0)), kGpuUnhealthy, "Xid 79");
    pause = run_until_training();
  }
  EXPECT_EQ(pause, 300s);
}

TEST_F(InPlace, AReplacementThatFindsNoNodeRequeuesTheJob) {
  train_for_an_hour("{startTimeoutSeconds: 100, backoffLimit: 0}");
  cluster.nodes = 2;
  cluster.remove(name("0-2"));
  run_for(99s);
  EXPECT_EQ(status.phase, Phase::kRestarting);
  EXPECT_EQ(status.reason, Reason::kScheduling);
  EXPECT_FALSE(pod("0-0").summary.deletion_deadline);
  run_for(10s);
  EXPECT_EQ(status.reason, Reason::kRequeued);
  EXPECT_THAT(pod_names(), IsEmpty());
  cluster.nodes = 3;
  run_until_training();
  EXPECT_THAT(members(), ElementsAre("2-0", "2-1", "2-2"));
  EXPECT_EQ(status.restarts(), 1);
}

TEST_F(InPlace, AReplacementThatDoesNotStartIsReplacedInItsTurn) {
  train_for_an_hour("{startTimeoutSeconds: 100, backoffLimit: 1}");
  cluster.start_time = 1h;
  cluster.remove(name("0-2"));
  run_for(110s);
  EXPECT_THAT(status.restarts_by_cause, ElementsAre(Pair("PodDeleted", 1), Pair("SlowStart", 1)));
  EXPECT_EQ(status.failures, 0);
  cluster.pull_error = "no such image";
  run_until([&] { return status.requeued; });
  EXPECT_EQ(status.failures, 1);
  EXPECT_EQ(status.last_failure->kind, Failure::Kind::kNeverArrived);
  EXPECT_THAT(status.last_failure->message,
              HasSubstr("did not start within 100 s: ErrImagePull: no such image"));
}

TEST_F(InPlace, PodsThatAllFailBeforeAnyListCountOncePerRound) {
  cluster.start_time = 1h;
  for (int round = 0; round < 4; ++round) {
    run_for(1min);
    ASSERT_EQ(status.failures, round);
    for (const PlannedPod& planned : std::vector(status.in_place->pods)) {
      cluster.run_out_of_memory(name(cat(planned.id.serial, '-', planned.id.number)));
      run_for(1s);
    }
  }
  EXPECT_EQ(status.reason, Reason::kBackoffLimitExceeded);
}

TEST_F(InPlace, AnOperatorThatReachesNoPodStillReplacesOne) {
  reaches_pods = false;
  train_for_an_hour();
  cluster.fail_rank(kRankFailed, "it broke");
  run_for(1h);
  EXPECT_EQ(status.restarts(), 0);
  cluster.remove(name("0-0"));
  run_until_training();
  EXPECT_THAT(status.restarts_by_cause, ElementsAre(Pair("PodDeleted", 1), Pair("RankFailed", 1)));
  EXPECT_THAT(cluster.attempts, ElementsAre(0, 1, 2));
  EXPECT_EQ(status.attempt, 2);
}

TEST_F(InPlace, ASuspendedJobResumesWithNewPodsAndItsCounts) {
  train_for_an_hour();
  cluster.fail_rank(kRankFailed, "it broke");
  apply("suspend: true");
  run_for(1min);
  EXPECT_EQ(status.phase, Phase::kSuspended);
  EXPECT_THAT(pod_names(), IsEmpty());
  apply("{suspend: false, activeDeadlineSeconds: 100}");
  run_until_training();
  EXPECT_THAT(members(), ElementsAre("2-0", "2-1", "2-2"));
  EXPECT_THAT(cluster.attempts, ElementsAre(0, 1, 2));
  EXPECT_EQ(pod("2-0").counts.failures, 1);
  EXPECT_EQ(status.restarts(), 1);
  run_until_reason(Reason::kDeadlineExceeded);
  EXPECT_TRUE(pod("2-0").summary.stopped);
}

TEST_F(InPlace, OnTheHostsNetworkAReplacementHasItsPredecessorsPorts) {
  given.host_ports = {24000, 24004};
  train_for_an_hour(
      "{workers: [{cpuRanks: 1, node: a, replicas: 2}, {cpuRanks: 1}], template: {spec: {hostNetwork: "
      "true}}}");
  cluster.remove(name("0-1"));
  run_until_training();
  const MemberList& list = cluster.lists.at(2);
  EXPECT_EQ(std::tuple(list.master_port, list.members[0].port, list.members[1].port, list.members[2].port),
            std::tuple(24000, 24002, 24004, 24002));
  EXPECT_THAT(to_text(rendered.at(name("0-2"))), HasSubstr("gradkeel-master"));
  EXPECT_THAT(to_text(rendered.at(name("1-1"))), testing::Not(HasSubstr("gradkeel-master")));
}

TEST_F(InPlace, AGpuThatIsHandedOutDirectlyGoesToOnePodAtATime) {
  const std::string spec = "workers: [{node: a, gpus: [2]}, {node: b, gpus: [2]}]";
  given.gpus.assignment = assigned(spec, GpuAllocation::kDirect).gpus;
  given.gpus.assignment->reserved = true;
  train_for_an_hour(spec);
  cluster.stop_time = 20s;
  cluster.remove(name("0-1"));
  run_for(20s);
  EXPECT_THAT(pod_names(), ElementsAre("0-0", "0-1"));
  run_until_training();
  EXPECT_EQ(pod("1-1").summary.held, (WorkerGpus{"b", {{2}}}));
}

TEST_F(InPlace, NamedGpusAndClaimsFollowTheirPodsThroughAChangeOfSize) {
  const auto spec = [](int replicas) {
    return cat("workers: [{gpuCount: 1, minReplicas: 1, replicas: ", replicas, "}, {node: b, gpus: [3]}]");
  };
  given.gpus.assignment = assigned("restartStrategy: InPlace\n" + spec(1)).gpus;
  given.gpus.assignment->reserved = true;
  train_for_an_hour(spec(1));
  apply(spec(2));
  run_until([&] { return members().size() == 3; });
  cluster.remove(name("0-1"));
  run_until_training();
  EXPECT_THAT(members(), ElementsAre("0-0", "1-2", "2-1"));
  EXPECT_THAT(claims, ElementsAre(name("0-0"), name("1-2"), name("2-1")));
  EXPECT_EQ(status.ranks.at(2).gpu, (Gpu{3, "GPU-b3"}));
  EXPECT_EQ(status.ranks.at(1).gpu, Gpu());
  EXPECT_TRUE(status.gpus->named.contains(2));
  EXPECT_THAT(to_text(rendered.at(name("2-1"))), HasSubstr("GPU-b3"));
}

TEST_F(InPlace, AReplacementJoinsKueuesGroupUnlessNoneOfItIsLeft) {
  train_for_an_hour("template: {metadata: {labels: {kueue.x-k8s.io/queue-name: gpus}}}");
  const auto group = [&](const std::string& id) {
    return text_at(rendered.at(name(id)), {"metadata", "labels", "kueue.x-k8s.io/pod-group-name"});
  };
  cluster.stop_time = 20s;
  cluster.remove(name("0-1"));
  run_for(20s);
  EXPECT_THAT(pod_names(), ElementsAre("0-0", "0-1", "0-2")) << "Kueue would delete a fourth";
  run_until_training();
  EXPECT_EQ(group("1-1"), name("0"));
  for (const std::string& id : members()) cluster.remove(name(id));
  run_until_training();
  for (const std::string& id : members()) EXPECT_EQ(group(id), name(cat(status.attempt)));
  EXPECT_EQ(status.restarts(), 2);
}

}  // namespace
}  // namespace gradkeel::control
