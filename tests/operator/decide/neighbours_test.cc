// Pods that cannot start, nodes that are being added, and Kueue's maximum execution time, in virtual time.
#include "operator/decide/kueue.h"
#include "operator/decide/simulated_job.h"
#include "operator/decide/simulated_operator.h"
#include "operator/state/pod_events.h"

namespace gradkeel::control {
namespace {

using testing::HasSubstr;

std::string cannot_create(const std::string& list, const std::string& name) {
  return cat("status: {", list, ": [{name: ", name,
             ", state: {waiting: {reason: Bad, message: no secret}}}]}");
}

class CannotStart : public SimulatedJob {
 protected:
  CannotStart() { spec = "{startTimeoutSeconds: 100, backoffLimit: 1}"; }

  const std::string stuck = cannot_create("containerStatuses", "main");
};

TEST_F(CannotStart, TheJobIsRequeuedAtItsTimeoutAsOftenAsItTakes) {
  for (const std::string& patch : {stuck, cannot_create("initContainerStatuses", "fetch"), stuck}) {
    step();
    given({patch, patch});
    EXPECT_EQ(after(99s).reason, Reason::kStarting);
    EXPECT_EQ(after(1s).reason, Reason::kRequeued);
    pods.clear();
    step();
    EXPECT_THAT(after(59s).message, HasSubstr("cannot start: Bad: no secret"));
    after(1s);
  }
  EXPECT_EQ(given({kRunning, kRunning}).failures, 0);
  EXPECT_EQ(status.requeue_cause, "");
}

TEST_F(CannotStart, ItCountsAsAFailureIfOtherTrainersHaveWaited) {
  given({kRunning, stuck});
  EXPECT_EQ(after(100s).reason, Reason::kRequeued);
  EXPECT_EQ(status.failures, 1);
  pods.clear();
  step();
  after(1min);
  given({kRunning, stuck});
  EXPECT_EQ(after(100s).reason, Reason::kBackoffLimitExceeded);
  EXPECT_THAT(status.message, HasSubstr("no secret"));
}

TEST_F(CannotStart, ASlowPullOrStartupProbeOrInitContainerIsWaitedFor) {
  for (const char* event : {"{type: Normal, reason: Pulling}", "{type: Warning, reason: Unhealthy}",
                            "{type: Warning, reason: VolumePermissionChangeInProgress}"}) {
    latest_event = yaml(event);
    given({"{}", "status: {initContainerStatuses: [{name: fetch, state: {running: {}}}]}"});
    after(24h);
    EXPECT_EQ(step().attempt, 0);
  }
}

TEST_F(CannotStart, TheTimeCountsFromTheEndOfALongInitContainer) {
  given({"{}", "{}"});
  after(1h);
  change(0, 0,
         cat("status: {initContainerStatuses: [{name: fetch, state: {terminated: {finishedAt: '",
             kube::timestamp(observed.now), "'}}}]}"));
  change(0, 0, stuck);
  EXPECT_EQ(after(99s).attempt, 0);
  EXPECT_EQ(after(1s).reason, Reason::kRequeued);
}

TEST_F(CannotStart, AContainerBesideARunningTrainerIsOnlyNamed) {
  given({kRunning, R"(status: {containerStatuses: [{name: main, state: {running: {}}},
                                  {name: logs, state: {waiting: {reason: ErrImagePull, message: absent}}}]})"});
  after(24h);
  EXPECT_EQ(step().phase, Phase::kRunning);
  EXPECT_THAT(status.message, HasSubstr("container logs cannot start: ErrImagePull: absent"));
}

class CannotStartInPlace : public testing::Test, public SimulatedOperator {
 protected:
  CannotStartInPlace() { apply("{workers: [{cpuRanks: 1, replicas: 2}], startTimeoutSeconds: 100}"); }

  void expect_requeue_and_recovery() {
    run_for(95s);
    EXPECT_FALSE(status.requeued);
    run_for(45s);
    EXPECT_EQ(status.reason, Reason::kRequeued);
    EXPECT_THAT(status.message, HasSubstr("no such image"));
    for (const auto& [name, pod] : cluster.pods) EXPECT_TRUE(pod.summary.ended) << name;
    cluster.pull_error.reset();
    run_until_training();
  }
};

TEST_F(CannotStartInPlace, AJobWhosePodsAllCannotIsRequeued) {
  cluster.pull_error = "no such image";
  expect_requeue_and_recovery();
  EXPECT_EQ(status.failures, 0);
}

TEST_F(CannotStartInPlace, AReplacementThatCannotMakesTheOthersLetGoToo) {
  run_until_training();
  cluster.pull_error = "no such image";
  cluster.remove(name("0-1"));
  expect_requeue_and_recovery();
  EXPECT_EQ(status.failures, 1);
}

class NewNode : public SimulatedJob {
 protected:
  // What the events, a second apart, say after that time.
  static std::optional<Obstacle> told(const std::vector<std::string>& events, Seconds age = 10min) {
    std::vector<Json> parsed;
    for (Time time = kStart; const std::string& event : events) {
      parsed.push_back(yaml(event));
      parsed.back()["lastTimestamp"] = kube::timestamp(time += 1s);
    }
    return new_node_in_events(parsed, kStart + age);
  }

  // Decides once, as if that had been read for the pods without a node.
  Status decide_while_adding() {
    observed.status = status;
    for (Pod& each : observed.pods) {
      if (each.node.empty()) each.obstacle = told({"reason: TriggeredScaleUp"});
    }
    const render::ResolvedJob now = resolved();
    return decide(&now, observed).status;
  }
};

TEST_F(NewNode, TheAutoscalersLastWordCountsForAQuarterOfAnHour) {
  const std::string scheduler = "{reason: FailedScheduling, message: 0/2 nodes are available}";
  EXPECT_FALSE(told({scheduler}));
  EXPECT_TRUE(told({"reason: TriggeredScaleUp", scheduler}));
  EXPECT_TRUE(told({"reason: NotTriggerScaleUp", "reason: Nominated"}));
  EXPECT_FALSE(told({"reason: TriggeredScaleUp", "reason: NotTriggerScaleUp"}));
  EXPECT_FALSE(
      told({"reason: Nominated", "{reason: FailedScheduling, message: 'Failed to schedule pod, limits'}"}));
  EXPECT_FALSE(told({"reason: TriggeredScaleUp"}, 16min));
}

TEST_F(NewNode, ItPutsOffARequeueButNotForEver) {
  given({kRunning, kUnscheduled});
  observed.now += 24min;
  EXPECT_EQ(decide_while_adding().reason, Reason::kScheduling);
  observed.now += 1min;
  EXPECT_EQ(decide_while_adding().reason, Reason::kRequeued);
}

TEST_F(NewNode, RanksThatGiveUpOnItStartAgainOnceWithoutARequeue) {
  given({kRunning, kUnscheduled});
  pods.at({0, 0}).merge_patch(yaml(failed(Cause::Kind::kNeverArrived, "no word")));
  observed.pods[0] = summarize_pod(pods.at({0, 0}));
  const Status first = decide_while_adding();
  EXPECT_EQ(first.phase, Phase::kRestarting);
  EXPECT_EQ(first.failures, 0);
  status.last_failure = {.attempt = -1, .kind = FailureKind::kSlowStart};
  EXPECT_EQ(decide_while_adding().reason, Reason::kRequeued);
}

using ExecutionTime = SimulatedJob;

TEST_F(ExecutionTime, NewPodsGetWhatEarlierOnesHaveLeftAndQueueingIsFree) {
  spec =
      "template: {metadata: {labels: {kueue.x-k8s.io/queue-name: q, kueue.x-k8s.io/max-exec-time-seconds: "
      "'3600'}}}";
  const auto label = [&] {
    render::ResolvedJob next = resolved();
    next.executed_seconds = executed_seconds(next.job, status, observed.now);
    return text_at(render::pod(next, 0, Json::object()),
                   {"metadata", "labels", "kueue.x-k8s.io/max-exec-time-seconds"});
  };
  const std::string gated = "spec: {nodeName: null, schedulingGates: [{name: kueue.x-k8s.io/admission}]}";
  const auto evict = [&](const std::string& reason) {
    change(status.attempt, 0,
           cat("status: {conditions: [{type: TerminationTarget, status: 'True', reason: WorkloadEvictedDueTo",
               reason, "}]}"));
    pods.clear();
    step();
  };
  given({gated, gated});
  after(5h);
  given({kRunning, kRunning});
  after(1000s);
  EXPECT_EQ(label(), "3600") << "a replacement must match its group";
  evict("Preempted");
  EXPECT_EQ(label(), "2600");
  given({kRunning, kRunning});
  after(2600s);
  evict("DeactivatedDueToMaximumExecutionTimeExceeded");
  EXPECT_EQ(status.reason, Reason::kDeactivated);
  EXPECT_THAT(decision.create_pods, testing::IsEmpty());
  EXPECT_EQ(label(), "3600") << "for when it is resumed";
}

}  // namespace
}  // namespace gradkeel::control
