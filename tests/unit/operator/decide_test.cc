#include "operator/control/decide.h"

#include "support/errors.h"
#include "support/jobs.h"

namespace gradkeel::control {
namespace {

using testing::ElementsAre;
using testing::Field;
using testing::IsEmpty;

constexpr const char* kRunning = "status: {containerStatuses: [{name: main, state: {running: {}}}]}";
constexpr const char* kSucceeded =
    "status: {phase: Succeeded, containerStatuses: [{name: main, state: {terminated: {exitCode: 0}}}]}";
constexpr const char* kUnscheduled = R"(
  spec: {nodeName: null}
  status: {conditions: [{type: PodScheduled, status: 'False', reason: Unschedulable, message: no room}]})";

std::string trainer_ended(const std::string& fields) {
  return "status: {containerStatuses: [{name: main, state: {terminated: {" + fields + "}}}]}";
}

class Decide : public testing::Test {
 protected:
  // The pods as the operator renders them, with a patch each for what Kubernetes has made of them.
  Decision given(const std::vector<std::string>& patches) {
    observed.pods.clear();
    for (int worker = 0; const std::string& patch : patches) {
      Json pod = render::pod(blueprint, worker++, Json::object());
      pod["spec"]["nodeName"] = "node";
      pod.merge_patch(yaml(patch));
      observed.pods.push_back(summarize_pod(pod));
    }
    Decision decision = decide(&blueprint, observed);
    observed.status = read_status(write_status(decision.status, Json(), "now"));
    return decision;
  }

  std::string pod(int worker) const { return blueprint.names.pod(0, worker); }

  const render::Blueprint blueprint = blueprint_of();
  Observed observed;
};

TEST_F(Decide, CreatesOnlyWhatIsMissing) {
  EXPECT_TRUE(given({}).create_service);
  EXPECT_THAT(given({}).create_pods, ElementsAre(0, 1));
  observed.has_service = true;
  EXPECT_FALSE(given({"{}"}).create_service);
  EXPECT_THAT(given({"{}"}).create_pods, ElementsAre(1));
}

TEST_F(Decide, ThePhaseFollowsTheSlowestPod) {
  const Status waiting = given({kRunning, kUnscheduled}).status;
  EXPECT_EQ(waiting.phase, Phase::kPending);
  EXPECT_EQ(waiting.message, "pod " + pod(1) + ": Unschedulable: no room");
  EXPECT_EQ(given({kRunning, "{}"}).status.phase, Phase::kStarting);
  EXPECT_EQ(given({kRunning, kRunning}).status.phase, Phase::kRunning);
  EXPECT_EQ(given({kSucceeded, kRunning}).status.phase, Phase::kRunning);
  EXPECT_EQ(given({kSucceeded, kSucceeded}).status.phase, Phase::kSucceeded);
}

TEST_F(Decide, ListsEachRanksPod) {
  const Status status = given({kRunning, kRunning}).status;
  EXPECT_EQ(status.world_size, 3);
  EXPECT_THAT(status.ranks, ElementsAre(Field(&RankStatus::pod, pod(0)), Field(&RankStatus::pod, pod(1)),
                                        Field(&RankStatus::pod, pod(1))));
}

TEST_F(Decide, AFailedRankStopsTheOtherPodsAndDeletesNone) {
  const Decision decision =
      given({kRunning, trainer_ended("exitCode: 3, reason: Error, message: rank 2 broke")});
  EXPECT_EQ(decision.status.phase, Phase::kFailed);
  EXPECT_EQ(decision.status.message, "rank 2 broke");
  EXPECT_THAT(decision.stop_pods, testing::Contains(Field(&Pod::name, pod(0))));
  EXPECT_THAT(decision.delete_pods, IsEmpty());
}

TEST_F(Decide, APodThatNeverStartedIsDeletedOnFailure) {
  const Decision decision = given({trainer_ended("exitCode: 137, reason: OOMKilled"), kUnscheduled});
  EXPECT_THAT(decision.status.message, HasSubstr("exited with code 137 (OOMKilled)"));
  EXPECT_THAT(decision.delete_pods, ElementsAre(Field(&Pod::name, pod(1))));
}

TEST_F(Decide, ARestartedSidecarOutranksTheFailuresItCauses) {
  const Status status = given({trainer_ended("exitCode: 1"),
                               "status: {initContainerStatuses: [{name: gradkeel-sidecar, lastState: "
                               "{terminated: {exitCode: 137}}}]}"})
                            .status;
  EXPECT_EQ(status.reason, "SidecarFailed");
  EXPECT_THAT(status.message, HasSubstr(pod(1)));
}

TEST_F(Decide, ASidecarThatEndsAfterItsTrainerIsNoFailure) {
  const std::string ending =
      R"(status: {containerStatuses: [{name: main, state: {terminated: {exitCode: 0}}}],
    initContainerStatuses: [{name: gradkeel-sidecar, state: {terminated: {exitCode: 137}}}]})";
  EXPECT_EQ(given({ending, kRunning}).status.phase, Phase::kRunning);
}

TEST_F(Decide, ADeletedPodFailsTheJobAndIsNotMadeAgain) {
  given({kRunning, kRunning});
  const Decision decision = given({kRunning});
  EXPECT_EQ(decision.status.message, "pod " + pod(1) + " was deleted");
  EXPECT_THAT(decision.create_pods, IsEmpty());
}

TEST_F(Decide, APodThatHasSucceededMayBeDeleted) {
  given({kRunning, kSucceeded});
  const Decision decision = given({kRunning});
  EXPECT_EQ(decision.status.phase, Phase::kRunning);
  EXPECT_EQ(decision.status.ranks.back().node, "node");
  EXPECT_THAT(decision.create_pods, IsEmpty());
  EXPECT_EQ(given({kSucceeded}).status.phase, Phase::kSucceeded);
}

TEST(StatusJson, KeepsTheSucceededWorkersAsRanges) {
  const Status status{.succeeded_workers = {0, 1, 2, 5, 7, 8}};
  const Json stored = write_status(status, Json(), "now");
  EXPECT_EQ(stored["succeededWorkers"], "0-2,5,7-8");
  EXPECT_EQ(read_status(stored).succeeded_workers, status.succeeded_workers);
  EXPECT_THAT(read_status(Json::object()).succeeded_workers, IsEmpty());
}

TEST_F(Decide, AFinishedJobStaysAsItIs) {
  given({kSucceeded, kSucceeded});
  const Decision decision = given({});
  EXPECT_EQ(decision.status.phase, Phase::kSucceeded);
  EXPECT_EQ(decision.status.ranks.size(), 3);
  EXPECT_THAT(decision.create_pods, IsEmpty());
  EXPECT_FALSE(decision.create_service);
}

TEST_F(Decide, OnlyAFinalRefusalFailsTheJob) {
  observed.refusal = {false, "over quota"};
  EXPECT_EQ(given({}).status.message, "over quota");
  EXPECT_THAT(given({}).create_pods, ElementsAre(0, 1));
  observed.refusal = {true, "invalid"};
  EXPECT_EQ(decide(nullptr, observed).status.phase, Phase::kFailed);
}

TEST(StatusJson, ChangesOnlyWhenTheStateDoes) {
  Status status{
      .phase = Phase::kRunning, .reason = "Running", .message = std::string(2047, 'x') + "\xc3\xa9 and more"};
  const Json first = Json::parse(to_text(write_status(status, Json(), "t1")));
  EXPECT_EQ(write_status(status, first, "t2"), first);
  status.phase = Phase::kSucceeded;
  const Json conditions = write_status(status, first, "t3")["conditions"];
  EXPECT_EQ(conditions[1]["type"], "Succeeded");
  EXPECT_EQ(conditions[1]["lastTransitionTime"], "t3");
  EXPECT_EQ(conditions[2]["lastTransitionTime"], "t1");
}

}  // namespace
}  // namespace gradkeel::control
