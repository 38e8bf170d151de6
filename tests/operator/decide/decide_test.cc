#include "operator/decide/simulated_job.h"

namespace gradkeel::control {
namespace {

using testing::ElementsAre;
using testing::Field;
using testing::IsEmpty;

using Decide = SimulatedJob;

TEST_F(Decide, CreatesOnlyWhatIsMissing) {
  given({});
  EXPECT_TRUE(decision.create_service);
  EXPECT_THAT(decision.create_pods, ElementsAre(0, 1));
  observed.has_service = true;
  given({"{}"});
  EXPECT_FALSE(decision.create_service);
  EXPECT_THAT(decision.create_pods, ElementsAre(1));
}

TEST_F(Decide, ThePhaseFollowsTheSlowestPod) {
  EXPECT_EQ(given({kRunning, kUnscheduled}).phase, Phase::kPending);
  EXPECT_EQ(status.message, "pod " + pod(1) + ": Unschedulable: no room");
  EXPECT_EQ(given({kRunning, "{}"}).phase, Phase::kStarting);
  EXPECT_EQ(given({kRunning, kRunning}).phase, Phase::kRunning);
  EXPECT_FALSE(decision.next_reconcile);
  EXPECT_EQ(given({kSucceeded, kRunning}).phase, Phase::kRunning);
  EXPECT_EQ(given({kSucceeded, kSucceeded}).phase, Phase::kSucceeded);
}

TEST_F(Decide, SaysWhatKeepsAPodFromStarting) {
  given({kRunning,
         "status: {containerStatuses: [{name: main, state: {waiting: {reason: ErrImagePull, message: "
         "gone}}}]}"});
  EXPECT_EQ(status.message, "pod " + pod(1) + ": ErrImagePull: gone");
  EXPECT_EQ(after(9min).phase, Phase::kStarting);
  given({kRunning, "status: {initContainerStatuses: [{name: fetch, state: {running: {}}}]}"});
  EXPECT_THAT(status.message, HasSubstr("init container fetch is running"));
  observed.lost_nodes = {"node-1"};
  EXPECT_THAT(step().message, HasSubstr("node node-1 is not ready"));
}

TEST_F(Decide, ListsEachRanksPod) {
  EXPECT_EQ(given({kRunning, kRunning}).world_size, 3);
  EXPECT_THAT(status.ranks, ElementsAre(Field(&RankStatus::pod, pod(0)), Field(&RankStatus::pod, pod(1)),
                                        Field(&RankStatus::pod, pod(1))));
}

TEST_F(Decide, ASidecarThatEndsAfterItsTrainerIsNoFailure) {
  const std::string ending =
      R"(status: {containerStatuses: [{name: main, state: {terminated: {exitCode: 0}}}],
    initContainerStatuses: [{name: gradkeel-sidecar, state: {terminated: {exitCode: 137}}}]})";
  EXPECT_EQ(given({ending, kRunning}).reason, Reason::kRunning);
  given({ending, ending});
  after(1min);
  EXPECT_FALSE(stopped(0, 0)) << "it ends by itself, as Succeeded";
}

TEST_F(Decide, OnlyTheTrainerDecidesHowAJobEnds) {
  const auto beside = [](const std::string& trainer, const std::string& proxy) {
    return cat("status: {containerStatuses: [{name: proxy, state: {", proxy, "}}, {name: main, state: {",
               trainer, "}}]}");
  };
  EXPECT_EQ(given({beside("running: {}", "terminated: {exitCode: 9}"), kRunning}).phase, Phase::kRunning);
  EXPECT_THAT(status.message, HasSubstr("container proxy exited with code 9"));
  EXPECT_EQ(given({beside("terminated: {exitCode: 0}", "running: {}"), kSucceeded}).phase, Phase::kSucceeded);
  EXPECT_FALSE(stopped(0, 0)) << "it may have lines left to ship";
  after(5s);
  EXPECT_TRUE(stopped(0, 0));
}

TEST_F(Decide, APodThatHasSucceededMayBeDeleted) {
  given({kRunning, kSucceeded});
  EXPECT_EQ(given({kRunning}).phase, Phase::kRunning);
  EXPECT_EQ(status.ranks.back().node, "node-1");
  EXPECT_THAT(decision.create_pods, IsEmpty());
  EXPECT_EQ(given({kSucceeded}).phase, Phase::kSucceeded);
}

TEST_F(Decide, AFinishedJobNeverRunsAgain) {
  given({kSucceeded, kSucceeded});
  for (const char* next : {"{}", "suspend: true", "suspend: false", "activeDeadlineSeconds: 1"}) {
    spec = next;
    after(1h);
    EXPECT_EQ(given({}).phase, Phase::kSucceeded);
    EXPECT_EQ(status.ranks.size(), 3);
    EXPECT_THAT(decision.create_pods, IsEmpty());
    EXPECT_FALSE(decision.create_service);
  }
}

TEST_F(Decide, OnlyAFinalRefusalFailsTheJob) {
  observed.refusal = {false, "over quota"};
  EXPECT_EQ(given({}).message, "over quota");
  EXPECT_THAT(decision.create_pods, ElementsAre(0, 1));
  EXPECT_FALSE(decision.next_reconcile) << "it holds nothing";
  observed.refusal = {true, "invalid"};
  EXPECT_EQ(decide(nullptr, observed).status.phase, Phase::kFailed);
}

TEST_F(Decide, ALateRankIsNamedWhileTheJobRuns) {
  observed.late_ranks = "rank 2 is late";
  EXPECT_EQ(given({kRunning, kRunning}).reason, Reason::kRankLate);
  EXPECT_EQ(status.phase, Phase::kRunning);
  EXPECT_EQ(status.message, "rank 2 is late");
}

TEST_F(Decide, TheDeadlineFiresWithNoOtherEventAndKeepsTheLogs) {
  spec = "activeDeadlineSeconds: 100";
  given({kRunning, kUnscheduled});
  EXPECT_EQ(after(99s).phase, Phase::kPending);
  EXPECT_EQ(after(1s).reason, Reason::kDeadlineExceeded);
  EXPECT_THAT(status.message, HasSubstr("no room"));
  EXPECT_TRUE(stopped(0, 0) && !deleted(0, 0) && deleted(0, 1));
}

TEST_F(Decide, AJobIsDeletedAtTheEndOfItsTimeToLive) {
  observed.time_to_live = 60s;
  given({kRunning, kRunning});
  after(1h);
  given({kSucceeded, kSucceeded});
  after(59s);
  EXPECT_FALSE(decision.delete_job);
  after(1s);
  EXPECT_TRUE(decision.delete_job);
}

TEST_F(Decide, SuspendingDeletesThePodsResetsTheDeadlineAndCountsNoFailure) {
  spec = "{suspend: true, activeDeadlineSeconds: 100}";
  EXPECT_EQ(given({}).phase, Phase::kSuspended);
  EXPECT_THAT(decision.create_pods, IsEmpty());
  spec = "activeDeadlineSeconds: 100";
  EXPECT_EQ(given({}).attempt, 0);
  given({kRunning, kRunning});
  after(90s);

  spec = "{suspend: true, activeDeadlineSeconds: 100}";
  EXPECT_EQ(step().phase, Phase::kSuspended);
  EXPECT_TRUE(deleted(0, 0) && deleted(0, 1));
  spec = "activeDeadlineSeconds: 100";
  EXPECT_EQ(step().reason, Reason::kWaitingForPods);
  EXPECT_THAT(decision.create_pods, IsEmpty());
  pods.clear();
  EXPECT_EQ(step().attempt, 1);
  EXPECT_THAT(decision.create_pods, ElementsAre(0, 1));
  EXPECT_EQ(status.restarts() + status.failures, 0);
  EXPECT_FALSE(after(99s).finished());
}

TEST_F(Decide, AHostNetworkAttemptStoresItsPortsFirst) {
  spec = "template: {spec: {hostNetwork: true}}";
  const render::ResolvedJob without_ports = resolved();
  observed.host_ports = {24003, 24005};
  EXPECT_THAT(decide(&without_ports, observed).create_pods, IsEmpty());
  EXPECT_EQ(given({}).master_port, 24003);
  EXPECT_THAT(decision.create_pods, ElementsAre(0, 1));
  given({kRunning, kRunning});
  observed.host_ports = {24006, 24008};
  pods.clear();
  step();
  EXPECT_EQ(after(1s).master_port, 24006) << "the next attempt has others";
}

TEST(DecideGpus, NoPodIsMadeUntilTheReservationIsStored) {
  const render::ResolvedJob resolved = assigned("workers: [{node: a, gpus: [3, 2]}, {gpuCount: 1}]");
  Observed observed{.gpus = {resolved.gpus, "taken"}};
  const auto step = [&] {
    Decision decision = decide(&resolved, observed);
    observed.status = read_status(write_status(decision.status, Json(), "now"));
    return decision;
  };
  EXPECT_THAT(step().create_pods, IsEmpty());
  EXPECT_EQ(observed.status.message, "taken");
  EXPECT_EQ(observed.status.gpus, resolved.gpus);
  observed.gpus.assignment->reserved = true;
  EXPECT_THAT(step().create_pods, IsEmpty());
  observed.gpus = {};
  EXPECT_THAT(step().create_pods, ElementsAre(0, 1));

  for (const int worker : {0, 1})
    observed.pods.push_back(summarize_pod(render::pod(resolved, worker, Json::object())));
  observed.gpus.found[1] = {{0, "GPU-b0"}};
  step();
  observed.gpus = {};
  for (Pod& pod : observed.pods) pod.succeeded = true;
  step();
  const auto on = [](const Gpu& gpu) { return testing::Field(&RankStatus::gpu, gpu); };
  EXPECT_THAT(observed.status.ranks, ElementsAre(on({3, "GPU-a3"}), on({2, "GPU-a2"}), on({0, "GPU-b0"})));
  EXPECT_FALSE(observed.status.has_gpus());
}

// As the first release stored it.
constexpr const char* kOldStatus = R"(
  phase: Running
  message: every pod is running
  restarts: 0
  worldSize: 3
  masterAddr: job-447d21-0-0.job-447d21.team.svc
  masterPort: 29500
  conditions:
    - {type: Running, status: 'True', reason: Running, message: every pod is running, lastTransitionTime: '2029-12-31T00:00:00Z'}
    - {type: Succeeded, status: 'False', reason: Running, message: '', lastTransitionTime: '2029-12-30T00:00:00Z'}
    - {type: Failed, status: 'False', reason: Running, message: '', lastTransitionTime: '2029-12-30T00:00:00Z'}
  ranks: [{rank: 0, pod: job-447d21-0-0}, {rank: 1, pod: job-447d21-0-1}, {rank: 2, pod: job-447d21-0-1}])";

TEST_F(Decide, AJobOfTheFirstReleaseRunsOnWithItsPodsAndPorts) {
  spec = "template: {spec: {hostNetwork: true}}";
  observed.host_ports = {24003, 24005};
  stored = yaml(kOldStatus);
  EXPECT_EQ(given({kRunning, kRunning}).phase, Phase::kRunning);
  EXPECT_EQ(status.master_port, 29500);
  EXPECT_EQ(stored["conditions"][0], yaml(kOldStatus)["conditions"][0]);
  EXPECT_FALSE(stopped(0, 0) || deleted(0, 0));
}

TEST_F(Decide, AJobThatFinishedUnderTheFirstReleaseExpiresFromThen) {
  stored = yaml(kOldStatus);
  stored["phase"] = "Succeeded";
  observed.time_to_live = 25h;
  step();
  EXPECT_EQ(decision.next_reconcile, kStart + 1h);
}

TEST(StatusJson, ReadsAndWritesEveryReasonUnderItsStoredName) {
  const std::map<std::string, Reason> reasons{{"Creating", Reason::kCreating},
                                              {"WaitingForGpus", Reason::kWaitingForGpus},
                                              {"WaitingForPods", Reason::kWaitingForPods},
                                              {"Blocked", Reason::kBlocked},
                                              {"Scheduling", Reason::kScheduling},
                                              {"Requeued", Reason::kRequeued},
                                              {"Starting", Reason::kStarting},
                                              {"Running", Reason::kRunning},
                                              {"RankLate", Reason::kRankLate},
                                              {"Stopping", Reason::kStopping},
                                              {"Restarting", Reason::kRestarting},
                                              {"Suspended", Reason::kSuspended},
                                              {"Resumed", Reason::kResumed},
                                              {"Succeeded", Reason::kSucceeded},
                                              {"BackoffLimitExceeded", Reason::kBackoffLimitExceeded},
                                              {"FatalExitCode", Reason::kFatalExitCode},
                                              {"DeadlineExceeded", Reason::kDeadlineExceeded},
                                              {"Invalid", Reason::kInvalid}};
  for (const auto& [name, reason] : reasons) {
    const Status status = read_status(yaml(cat("conditions: [{type: Running, reason: ", name, "}]")));
    EXPECT_EQ(status.reason, reason);
    EXPECT_EQ(write_status(status, Json(), "now")["conditions"][0]["reason"], name);
  }
}

TEST_F(Decide, AJobWithAReasonFromAnotherReleaseRunsOn) {
  stored = yaml(kOldStatus);
  for (Json& condition : stored["conditions"]) condition["reason"] = "Unheard";
  EXPECT_EQ(read_status(stored).reason, Reason::kNone);
  EXPECT_EQ(given({kRunning, kRunning}).reason, Reason::kRunning);
  EXPECT_FALSE(stopped(0, 0) || deleted(0, 0));
}

TEST(StatusJson, KeepsTheSucceededWorkersAsRanges) {
  const Status status{.succeeded_workers = {0, 1, 2, 5, 7, 8}};
  const Json stored = write_status(status, Json(), "now");
  EXPECT_EQ(stored["succeededWorkers"], "0-2,5,7-8");
  EXPECT_EQ(read_status(stored).succeeded_workers, status.succeeded_workers);
  EXPECT_THAT(read_status(Json::object()).succeeded_workers, IsEmpty());
}

TEST(StatusJson, ChangesOnlyWhenTheStateDoes) {
  Status status{.phase = Phase::kRunning,
                .reason = Reason::kRunning,
                .message = "\x1b\xff" + std::string(4090, 'x') + "\xc3\xa9 and more"};
  const Json first = Json::parse(to_text(write_status(status, Json(), "t1")));
  EXPECT_EQ(write_status(status, first, "t2"), first);
  EXPECT_EQ(write_status(read_status(first), first, "t2"), first);
  EXPECT_THAT(text_at(first, {"message"}), testing::StartsWith("??x"));
  status.phase = Phase::kSucceeded;
  const Json conditions = write_status(status, first, "t3")["conditions"];
  EXPECT_EQ(conditions[1]["type"], "Succeeded");
  EXPECT_EQ(conditions[1]["lastTransitionTime"], "t3");
  EXPECT_EQ(conditions[2]["lastTransitionTime"], "t1");
}

}  // namespace
}  // namespace gradkeel::control
