#include "operator/decide/admission.h"
#include "operator/decide/simulated_job.h"

namespace gradkeel::control {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

class FollowAdmission : public SimulatedJob {
 protected:
  FollowAdmission() {
    spec = "workers: [{gpuCount: 4, replicas: 2}]";
    tell({.state = Admission::State::kAdmitted, .entries = {{0, {.admitted = 2}}}});
  }

  const Status& tell(const Admission& admission) {
    observed.gpus = {.assignment = Assignment{GpuAllocation::kDevicePlugin, {}, allows_pods(admission)},
                     .admission = admission};
    return step();
  }

  Admission& admission() { return *observed.gpus.admission; }

  static std::string kept_off(const std::string& value) {
    return cat(kUnscheduled, "\nmetadata: {annotations: {", render::kExcludedNodesAnnotation, ": '", value,
               "'}}");
  }
};

TEST_F(FollowAdmission, APreemptedJobCountsNoFailureForThePodsThatItStops) {
  given({kRunning, kRunning});
  tell({.state = Admission::State::kPreempted, .message = "preempted by job urgent"});
  EXPECT_TRUE(deleted(0, 0) && deleted(0, 1));
  EXPECT_EQ(status.reason, Reason::kPreempted);
  change(0, 0, failed(Cause::Kind::kRankFailed, "SIGTERM", 143));
  EXPECT_EQ(std::tuple(status.failures, status.restarts(), status.queue.preemptions), std::tuple(0, 0, 1));
  EXPECT_FALSE(status.has_gpus());
}

TEST_F(FollowAdmission, NoPodIsMadeFromAnOutdatedAdmission) {
  EXPECT_THAT(decision.create_pods, ElementsAre(0, 1));
  admission().delays_pods = true;
  step();
  EXPECT_THAT(decision.create_pods, IsEmpty());
}

TEST_F(FollowAdmission, AJobWithNoPodScheduledIsRequeuedOnlyIfOthersWait) {
  given({kUnscheduled, kUnscheduled});
  EXPECT_EQ(after(1h).reason, Reason::kScheduling);
  admission().others_wait = true;
  step();
  EXPECT_EQ(after(599s).reason, Reason::kScheduling);
  EXPECT_EQ(after(1s).reason, Reason::kRequeued);
  EXPECT_EQ(status.queue.refused_time, observed.now);
}

TEST_F(FollowAdmission, AJobThatAQuotaRefusesSoonLetsOthersBy) {
  admission().others_wait = true;
  observed.refusal = {false, "exceeded quota"};
  EXPECT_EQ(step().reason, Reason::kBlocked);
  EXPECT_THAT(after(10s).message, testing::ContainsRegex("within 10 s.*exceeded quota"));
  EXPECT_FALSE(status.has_gpus());
}

TEST_F(FollowAdmission, APodForAnAutoscalerIsReplacedWhenTheNodesChange) {
  const render::ExcludedNodes one({"a"});
  tell({.state = Admission::State::kTooLarge, .entries = {{0, {.for_autoscaler = 1, .present_nodes = one}}}});
  EXPECT_THAT(decision.create_pods, ElementsAre(0));
  EXPECT_EQ(given({kept_off(one.hash())}).reason, Reason::kClusterTooSmall);
  EXPECT_THAT(decision.create_pods, IsEmpty());
  admission().entries[0].present_nodes = render::ExcludedNodes({"a", "b"});
  EXPECT_EQ(step().attempt, 1);
  EXPECT_TRUE(deleted(0, 0));
}

TEST_F(FollowAdmission, APendingPodIsReplacedOnceItNeedNotKeepOffAnyNode) {
  admission().entries[0].reserved_nodes = render::ExcludedNodes({"a"});
  EXPECT_EQ(given({kept_off(render::kReservedNodes), "{}"}).attempt, 0);
  admission().entries[0].reserved_nodes = {};
  EXPECT_EQ(step().attempt, 1);
  EXPECT_TRUE(status.has_gpus());
}

TEST_F(FollowAdmission, APendingPodIsReplacedOnceItExcludesEveryNodeWithRoomForIt) {
  Admission::Pods& entry = admission().entries[0];
  entry = {.admitted = 2, .counted_nodes = {"c"}, .reserved_nodes = render::ExcludedNodes({"a", "b"})};
  Json pod = yaml(kUnscheduled);
  render::exclude_nodes({entry.reserved_nodes}, pod);
  EXPECT_EQ(given({to_text(pod), "{}"}).attempt, 0);
  entry = {.admitted = 2, .counted_nodes = {"b", "c"}, .reserved_nodes = render::ExcludedNodes({"a"})};
  EXPECT_EQ(step().attempt, 0);
  entry.counted_nodes = {"b"};
  EXPECT_EQ(step().attempt, 1);
}

}  // namespace
}  // namespace gradkeel::control
