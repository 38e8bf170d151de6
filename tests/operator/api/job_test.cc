#include "support/errors.h"
#include "support/jobs.h"

namespace gradkeel {
namespace {

using testing::AllOf;
using testing::ElementsAre;

// tests/support/bad_jobs.py holds the refusals that the API server shares.
std::string refusal(const std::string& spec_patch) {
  return error_of([&] { resolved_job(spec_patch); });
}

std::string with_trainer(const std::string& fields) {
  return "template: {spec: {containers: [{name: a, " + fields + "}]}}";
}

TEST(Job, GetsDefaults) {
  const api::TrainingJob job = resolved_job().job;
  EXPECT_EQ(job.master_port, 29500);
  EXPECT_FALSE(job.per_pod);
  EXPECT_EQ(job.grace_seconds(), 30);
  EXPECT_EQ(job.backoff_limit, 3);
  EXPECT_EQ(job.start_timeout_seconds, 600);
  EXPECT_FALSE(job.suspend || job.hang_timeout_seconds || job.active_deadline_seconds ||
               job.ttl_seconds_after_finished);
}

TEST(Job, ZeroIsAValueOfItsLimitsAndNotTheirAbsence) {
  const api::TrainingJob job = resolved_job("{backoffLimit: 0, ttlSecondsAfterFinished: 0}").job;
  EXPECT_EQ(job.backoff_limit, 0);
  EXPECT_EQ(job.ttl_seconds_after_finished, 0);
}

TEST(Job, ReplicasAreWrittenOutInOrder) {
  const Layout layout = resolved_job("workers: [{cpuRanks: 3, node: a}, {cpuRanks: 4, replicas: 2}]").layout;
  EXPECT_EQ(layout.ranks.to_string(), "3,4x2");
  EXPECT_EQ(layout.workers.at(0).node, "a");
  EXPECT_EQ(layout.workers.at(2).node, "");
}

TEST(Job, EveryProblemIsReportedAtOnce) {
  EXPECT_THAT(refusal("{workers: [{cpuRanks: 0}, {cpuRanks: two}], masterPort: 0}"),
              AllOf(HasSubstr("spec.workers[0].cpuRanks: must be from 1"), HasSubstr("spec.masterPort"),
                    HasSubstr("spec.workers[1].cpuRanks: must be a whole number, not \"two\"")));
}

TEST(Job, MayNotTakeWhatGradkeelSets) {
  EXPECT_THAT(refusal(with_trainer("command: [x], env: [{name: WORLD_SIZE, value: '8'}]")),
              HasSubstr("containers[0].env[0]: gradkeel sets WORLD_SIZE"));
  EXPECT_THAT(refusal(with_trainer("command: [x], volumeMounts: [{name: v, mountPath: /gradkeel}]")),
              HasSubstr("volumeMounts[0].mountPath"));
  EXPECT_THAT(refusal("template: {spec: {volumes: [{name: gradkeel-shm}]}}"), HasSubstr("volumes[0].name"));
  EXPECT_THAT(refusal("template: {spec: {hostname: mine}}"), HasSubstr("spec.template.spec.hostname"));
}

TEST(Job, TheTrainerVolumeIsTakenOnlyWithAFinishTimeout) {
  const std::string volume = "template: {spec: {volumes: [{name: gradkeel-trainer}]}}\n";
  EXPECT_EQ(refusal(volume), "no error");
  EXPECT_THAT(refusal(volume + "finishTimeoutSeconds: 5"), HasSubstr("volumes[0].name"));
}

TEST(Job, TheMembersVolumeIsTakenOnlyInPlace) {
  const std::string volume = "template: {spec: {volumes: [{name: gradkeel-members}]}}\n";
  EXPECT_EQ(refusal(volume), "no error");
  EXPECT_THAT(refusal(volume + "restartStrategy: InPlace"), HasSubstr("volumes[0].name"));
}

TEST(Job, AWrongReplicasIsNotHeldAgainstMinReplicasToo) {
  EXPECT_THAT(refusal("{restartStrategy: InPlace, workers: [{cpuRanks: 1, minReplicas: 2, replicas: 0}]}"),
              AllOf(HasSubstr("replicas: must be from 1"), Not(HasSubstr("minReplicas"))));
}

TEST(Job, ALauncherNeedsPerPod) {
  const std::string trainer = with_trainer("command: [sh, -c], args: ['torchrun train.py']");
  EXPECT_THAT(refusal(trainer), HasSubstr("containers[0].command: torchrun starts ranks"));
  EXPECT_EQ(refusal(trainer + "\nlaunch: perPod"), "no error");
}

TEST(Job, ALauncherThatWouldLeaveEachPodAloneIsRefused) {
  const auto per_pod = [](const std::string& command) { return with_trainer(command) + "\nlaunch: perPod"; };
  const std::string alone = per_pod("command: [accelerate, launch, train.py]");
  EXPECT_THAT(refusal(alone), HasSubstr("each worker would train alone; use torchrun"));
  EXPECT_THAT(refusal(alone + "\nworkers: [{cpuRanks: 1, replicas: 2}]"), HasSubstr("would train alone"));
  EXPECT_EQ(refusal(alone + "\nworkers: [{cpuRanks: 2}]"), "no error");
  EXPECT_THAT(refusal(alone + "\nrestartStrategy: InPlace\nworkers: [{cpuRanks: 2, minReplicas: 1}]"),
              HasSubstr("would train alone"))
      << "once it has grown";
  EXPECT_EQ(refusal(per_pod("command: [sh, -c, 'accelerate launch --machine_rank $PET_NODE_RANK train.py']")),
            "no error");
}

TEST(Job, AValueOfTheWrongTypeIsNamedWhereverItIs) {
  for (const char* patch :
       {"workers: 3", "workers: [3]", "template: 3", "template: {spec: {containers: 3}}",
        "template: {spec: {containers: [3]}}", "sidecar: []", "sidecar: {env: [3]}", "launch: 3",
        "aggregation: {placement: 3}", "aggregation: {placement: {policy: 3}}",
        "aggregation: {placement: {exclude: 0}}", "aggregation: {placement: {reserved: [1Gi]}}"}) {
    EXPECT_THAT(refusal(patch), testing::StartsWith("spec.")) << patch;
  }
}

TEST(Job, APlacementIsCheckedAgainstTheRanksOfAllReplicas) {
  const auto excluding = [](const std::string& ranks) {
    return "{workers: [{cpuRanks: 2, replicas: 3}], aggregation: {placement: {exclude: " + ranks + "}}}";
  };
  EXPECT_THAT(resolved_job(excluding("[5]")).job.placement.exclude, ElementsAre(5));
  EXPECT_THAT(refusal(excluding("[6]")), HasSubstr("spec.aggregation.placement.exclude: there is no rank 6"));
  EXPECT_THAT(refusal(excluding("[1, 1]")), HasSubstr("placement.exclude: rank 1 is named twice"));
  EXPECT_THAT(refusal(excluding("['1-2']")), HasSubstr("placement.exclude[0]: \"1-2\" is not a rank"));
}

}  // namespace
}  // namespace gradkeel
