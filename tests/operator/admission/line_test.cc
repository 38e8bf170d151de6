#include "common/os/clock.h"
#include "operator/admission/simulated_line.h"
#include "operator/state/gpu_requests.h"

namespace gradkeel::control {
namespace {

using State = Admission::State;

const std::string kWhole = "{gpuCount: 4, replicas: 2}";

TEST(Line, AdmitsWholeJobsByPriorityAndThenAge) {
  for (const GpuAllocation allocation : {GpuAllocation::kDevicePlugin, GpuAllocation::kDra}) {
    SimulatedLine line(allocation);
    for (const char* name : {"z", "y", "x"}) line.submit(name, "{gpuCount: 3, replicas: 2}");
    EXPECT_EQ(line.settle(), "z:2");
    line.submit("w", "{gpuCount: 3, replicas: 2}", "priorityClassName: polite");
    EXPECT_EQ(line.settle(), "z:2") << "its class never preempts";
    EXPECT_EQ(std::vector({line["z"].position, line["w"].position, line["y"].position, line["x"].position}),
              std::vector({0, 1, 2, 3}));
    EXPECT_THAT(line["x"].message,
                testing::ContainsRegex("needs 2 pods with 3 GPUs; .* of a are held by job z"));
    line.remove("z");
    EXPECT_EQ(line.settle(), "") << "its pods are still ending";
    line.end_pods();
    EXPECT_EQ(line.settle(), "w:2");
    line.finish("w");
    EXPECT_EQ(line.settle(), "y:2");
  }
}

TEST(Line, ALaterJobGetsOnlyGpusThatNoEarlierOneNeeds) {
  SimulatedLine line;
  line.submit("running", "{gpuCount: 3, replicas: 2}");
  line.submit("next", "{gpuCount: 3, replicas: 2}");
  line.submit("small", "{gpuCount: 1}");
  EXPECT_EQ(line.settle(), "running:2 small:1");
  line.submit("other/large", kWhole);
  line.submit("late", "{gpuCount: 1}");
  EXPECT_EQ(line.settle(), "running:2 small:1");
  EXPECT_THAT(line["late"].message, HasSubstr("those that are free are kept for"));
  line.remove("next");
  line.settle();
  EXPECT_EQ(line["late"].message,
            "waiting for GPUs: those that are free are kept for a job in another namespace, which is ahead "
            "in line");
}

TEST(Line, ALaterJobsPodsAreKeptOffTheNodeThatAnEarlierOneWaitsFor) {
  SimulatedLine line;
  line.submit("running", "{gpuCount: 1, node: a}");
  line.submit("waiting", "{gpuCount: 4, node: a}");
  line.settle();
  line.submit("later", "{gpuCount: 1}");
  line.plan_once();
  EXPECT_THAT(line["later"].entries.at(0).reserved_nodes.names(), testing::ElementsAre("a"));
}

TEST(Line, NamedAndCountedGpusShareOneLine) {
  SimulatedLine line(GpuAllocation::kDra, 1);
  line.submit("first", "{node: a, gpus: [0, 1]}");
  line.submit("named", "{gpus: [GPU-a2, GPU-a1]}");
  line.submit("counted", "{gpuCount: 1}");
  line.submit("wanted", "{node: a, gpus: [2]}");
  line.submit("spare", "{node: a, gpus: [3]}");
  line.submit("other/job", "{node: a, gpus: [0]}");
  line.plan_once();
  line.schedule();
  line.settle();
  EXPECT_EQ(line["named"].message, "waiting for GPUs: GPU 1 of a is held by job first");
  EXPECT_EQ(line["other/job"].message, "waiting for GPUs: GPU 0 of a is held by a job in another namespace");
  EXPECT_THAT(line["wanted"].message, HasSubstr("kept for job named"));
  EXPECT_EQ(line["spare"].message, "waiting for GPUs: GPU 3 of a is held by job counted");
  line.finish("first");
  EXPECT_EQ(line.settle(), "counted:1 named:1 other/job:1");
}

TEST(Line, ALaterClaimIsNotGivenNamedGpusThatComeFreeBeforeItIsScheduled) {
  for (int seed = 0; seed < 10; ++seed) {
    SimulatedLine line(GpuAllocation::kDra, 1, seed);
    line.submit("holder", "{node: a, gpus: [0, 1]}");
    line.submit("earlier", "{node: a, gpus: [0, 1]}");
    line.settle();
    line.submit("later", "{gpuCount: 2}");
    line.plan_once();
    line.finish("holder");
    line.schedule();
    EXPECT_EQ(line.settle(), "earlier:1 later:1");
  }
}

TEST(Line, ALaterClaimKeepsOffGpusThatAJobAdmittedWithItNames) {
  SimulatedLine line(GpuAllocation::kDra);
  line.submit("named", "{node: a, gpus: [0, 1, 2, 3]}, {node: b, gpus: [1]}");
  line.submit("counted", "{gpuCount: 1}");
  line.plan_once();
  const Admission::Pods& pods = line["counted"].entries.at(0);
  EXPECT_THAT(pods.reserved_nodes.names(), testing::ElementsAre("a"));
  EXPECT_THAT(pods.reserved_gpus, testing::ElementsAre(line.cluster().inventory().at("b").listed.at(1).uuid));
}

TEST(Line, CountsOtherPeoplesClaimsButNotAMonitors) {
  SimulatedLine line(GpuAllocation::kDra);
  const Claim claim = summarize_claim(yaml(R"(
    metadata: {name: notebook, namespace: team}
    status: {allocation: {devices: {results: [{driver: gpu.nvidia.com, pool: a, device: gpu-0},
      {driver: gpu.nvidia.com, pool: a, device: gpu-1, adminAccess: true}, {driver: nic, pool: a, device: gpu-2}]}}})"));
  line.uses.push_back({holding_of(claim, line.cluster()), "", true});
  line.submit("all", "{node: a, gpus: [0, 1, 2, 3]}");
  line.submit("rest", "{node: a, gpus: [0, 1, 2]}");
  EXPECT_EQ(line.settle(), "rest:1") << "nothing says that the claim ever ends";
  EXPECT_EQ(line["all"].message, "waiting for GPUs: GPU 3 of a is held by ResourceClaim notebook");
  EXPECT_EQ(line["all"].position, 1);
}

TEST(Line, CountsOnlyNodesThatAcceptTheJob) {
  const std::string affinity =
      "affinity: {nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms: ";
  const std::string labelled = "metadata: {labels: {memory: '80', memory-kind: hbm}}";
  const std::string tainted = "spec: {taints: [{key: team, value: x, effect: NoSchedule}]}";
  for (const auto& [node, pod, why] : std::vector<std::array<std::string, 3>>{
           {"spec: {unschedulable: true}", "", "node a is cordoned"},
           {"status: {conditions: [{type: Ready, status: Unknown}]}", "", "node a is not ready"},
           {"status: {allocatable: {nvidia.com/gpu: '3'}}", "", "may use hold 0"},
           {tainted, "tolerations: [{key: team, value: z}]", "node a has the taint team"},
           {tainted, "tolerations: [{key: team, operator: Exists, effect: NoExecute}]", "has the taint team"},
           {tainted, "tolerations: [{key: team, value: x}]", ""},
           {tainted, "tolerations: [{operator: Exists}]", ""},
           {"spec: {taints: [{key: team, effect: PreferNoSchedule}]}", "", ""},
           {labelled, "nodeSelector: {memory: '8'}", "node a does not match the nodeSelector"},
           {labelled, "nodeSelector: {memory: '80'}", ""},
           {labelled, affinity + "[{matchExpressions: [{key: memory, operator: Lt, values: ['80']}]}, {}]}}}",
            "node a does not match the node affinity"},
           {labelled,
            affinity +
                "[{matchExpressions: [{key: memory, operator: DoesNotExist}]}, {matchExpressions: [{key: "
                "memory, operator: Gt, values: ['40']}, {key: zone, operator: NotIn, values: [x]}]}]}}}",
            ""}}) {
    SimulatedLine line(GpuAllocation::kDevicePlugin, 0);
    line.add_node("a", node);
    line.submit("job", "{gpuCount: 4}", pod);
    EXPECT_EQ(line.settle(), why.empty() ? "job:1" : "") << node << pod;
    EXPECT_THAT(line["job"].message, HasSubstr(why));
  }
}

TEST(Line, PodsThatShareHostPortsNeedANodeEach) {
  SimulatedLine line(GpuAllocation::kDevicePlugin, 1);
  line.submit("job", "{gpuCount: 1, replicas: 2}", "hostNetwork: true");
  EXPECT_EQ(line.settle(), "");
  EXPECT_THAT(line["job"].message, HasSubstr("each on a node of its own"));
}

TEST(Line, AJobThatIsTooLargeBlocksNobodyAndShowsOnlyThePodsThatNeedNewNodes) {
  SimulatedLine line;
  line.submit("huge", "{gpuCount: 4, replicas: 3}", kHigh);
  line.submit("small", "{gpuCount: 1}");
  EXPECT_EQ(line.settle(), "small:1");
  EXPECT_EQ(line["huge"].state, State::kTooLarge);
  EXPECT_EQ(
      line["huge"].message,
      "the cluster is too small: the job needs 3 pods with 4 GPUs, and the nodes that it may use hold 2");
  EXPECT_EQ(line["huge"].entries.at(0).for_autoscaler, 1);
  EXPECT_THAT(line["huge"].entries.at(0).present_nodes.names(), testing::ElementsAre("a", "b"));
  EXPECT_THAT(line.preempted, testing::IsEmpty());
  line.add_node("c");
  line.settle();
  line.end_pods();
  EXPECT_EQ(line.settle(), "huge:3");
}

TEST(Line, PodsForAnAutoscalerAlsoKeepOffACordonedNodeWhereJobsRun) {
  SimulatedLine line(GpuAllocation::kDevicePlugin, 3);
  line.submit("running", "{gpuCount: 4, node: b}", kLow);
  line.settle();
  for (const char* node : {"b", "c"}) line.add_node(node, "spec: {unschedulable: true}");
  line.submit("huge", kWhole, kHigh);
  line.settle();
  EXPECT_THAT(line["huge"].entries.at(0).present_nodes.names(), testing::ElementsAre("a", "b"));
}

TEST(Line, OnKarpentersNodesNoneAreExcludedUntilAnotherJobWaits) {
  SimulatedLine line(GpuAllocation::kDevicePlugin, 0);
  line.add_node("a", "metadata: {labels: {karpenter.sh/nodepool: gpus}}");
  line.submit("huge", kWhole);
  line.settle();
  EXPECT_EQ(line["huge"].entries.at(0), (Admission::Pods{.for_autoscaler = 2}));
  for (const char* name : {"first", "second"}) line.submit(name, "{gpuCount: 4}");
  line.settle();
  EXPECT_THAT(line["huge"].entries.at(0).present_nodes.names(), testing::ElementsAre("a"));
}

TEST(Line, ForeignPodsCountUnlessTheSchedulerWouldPreemptThem) {
  SimulatedLine line;
  line.add_foreign_pod("team/notebook", "a", 1);
  line.submit("job", kWhole);
  EXPECT_EQ(line.settle(), "");
  EXPECT_THAT(line["job"].message, testing::EndsWith("1 GPU of a is held by pod notebook"));
  line.submit("urgent", kWhole, kHigh);
  line.settle();
  EXPECT_EQ(line["urgent"].state, State::kAdmitted);
  EXPECT_FALSE(line["urgent"].delays_pods) << "the scheduler preempts only for pods that exist";
}

TEST(Line, AJobThatCountsOnForeignVictimsKeepsOffOtherJobsNodes) {
  SimulatedLine line;
  line.add_foreign_pod("team/notebook", "a", 4);
  line.submit("low", "{gpuCount: 4}", kLow);
  line.settle();
  line.submit("urgent", "{gpuCount: 4}", kHigh);
  line.plan_once();
  EXPECT_THAT(line["urgent"].entries.at(0).reserved_nodes.names(), testing::ElementsAre("b"));
}

TEST(Line, APodsGpusAreThoseOfItsBusiestMoment) {
  const auto with = [](int gpus) { return cat("resources: {limits: {nvidia.com/gpu: '", gpus, "'}}"); };
  const std::string containers = cat("containers: [{", with(1), "}, {", with(2), "}, {}]");
  EXPECT_EQ(plugin_gpus_of(yaml(cat("spec: {", containers, ", initContainers: [{", with(2), "}]}"))), 3);
  EXPECT_EQ(plugin_gpus_of(yaml(cat("spec: {", containers, ", initContainers: [{restartPolicy: Always, ",
                                    with(1), "}, {", with(4), "}]}"))),
            5);
}

TEST(Line, PreemptsTheFewestJobsOfTheLowestPriorityAndTheyKeepTheirAge) {
  SimulatedLine line(GpuAllocation::kDevicePlugin, 3);
  line.submit("usual", "{gpuCount: 4, node: a}");
  line.submit("one", "{gpuCount: 4, node: b}", kLow);
  for (const char* name : {"half-1", "half-2"}) line.submit(name, "{gpuCount: 2, node: c}", kLow);
  line.settle();
  line.submit("younger", "{gpuCount: 4, node: b}", kLow);
  line.submit("other/urgent", "{gpuCount: 4}", kHigh);
  line.plan_once();
  EXPECT_EQ(line["one"].message, "preempted by a job in another namespace, which has a higher priority");
  line.restart_operator();
  line.settle();
  line.end_pods();
  EXPECT_EQ(line.settle(), "half-1:1 half-2:1 other/urgent:1 usual:1");
  EXPECT_THAT(line.preempted, testing::ElementsAre("one"));
  line.finish("other/urgent");
  EXPECT_EQ(line.settle(), "half-1:1 half-2:1 one:1 usual:1");
}

TEST(Line, PreemptsNothingWhileAPodHasANodeThatItsJobHasYetToReport) {
  SimulatedLine line;
  line.submit("low-a", "{gpuCount: 2, node: a}", kLow);
  line.submit("low-b", "{gpuCount: 2, node: b}", kLow);
  line.settle();
  line.submit("peer", "{gpuCount: 2}", kHigh);
  line.plan_once();
  ASSERT_THAT(line["peer"].entries.at(0).counted_nodes, testing::ElementsAre("a"));
  SimulatedLine::Job& peer = line.jobs.at("peer");
  line.uses.push_back({{{"b"}, peer.report.job.holder, 2}, "peer-0"});
  line.submit("urgent", "{gpuCount: 4}", kHigh);
  line.plan_once();
  peer.report.job.placed = {{"peer-0", 0, "b"}};
  line.settle();
  line.end_pods();
  EXPECT_EQ(line.settle(), "low-b:1 peer:1 urgent:1");
  EXPECT_THAT(line.preempted, testing::ElementsAre("low-a"));
}

TEST(Line, PreemptsNothingUnlessTheJobThenFits) {
  SimulatedLine line;
  line.submit("peer", "{gpuCount: 1}", kHigh);
  line.submit("low", "{gpuCount: 4}", kLow);
  line.settle();
  line.submit("urgent", kWhole, kHigh);
  EXPECT_EQ(line.settle(), "low:1 peer:1");
}

TEST(Line, ElasticJobsShrinkFirstAndGrowOnlyWithGpusThatNobodyWaitsFor) {
  SimulatedLine line(GpuAllocation::kDra, 4);
  line.submit("rigid", "{gpuCount: 4}", kLow);
  line.submit("elastic", "{gpuCount: 4, minReplicas: 1, replicas: 3}");
  EXPECT_EQ(line.settle(), "elastic:3 rigid:1");
  line.submit("urgent", "{gpuCount: 4}", kHigh);
  line.settle();
  line.end_pods();
  EXPECT_EQ(line.settle(), "elastic:2 rigid:1 urgent:1");
  EXPECT_EQ(line["elastic"].entries.at(0).for_autoscaler, 1);
  line.submit("waiting", "{gpuCount: 4}", kLow);
  line.finish("urgent");
  EXPECT_EQ(line.settle(), "elastic:2 rigid:1 waiting:1");
  line.finish("waiting");
  EXPECT_EQ(line.settle(), "elastic:3 rigid:1");
  line.submit("large", "{gpuCount: 4, replicas: 3}", kHigh);
  line.settle();
  line.end_pods();
  EXPECT_EQ(line.settle(), "elastic:1 large:3");
  EXPECT_THAT(line.preempted, testing::ElementsAre("rigid"));
}

TEST(Line, AJobKeepsItsGpusAcrossItsRestartAndTheOperators) {
  for (const GpuAllocation allocation :
       {GpuAllocation::kDevicePlugin, GpuAllocation::kDra, GpuAllocation::kDirect}) {
    SimulatedLine line(allocation, 1);
    const char* workers = allocation == GpuAllocation::kDirect ? "{node: a, gpus: [0]}" : "{gpuCount: 4}";
    line.submit("job", workers);
    line.settle();
    line.submit("ahead", workers, "priorityClassName: polite");
    line.jobs.at("job").report.job.placed.clear();
    line.plan_once();
    line.end_pods();
    line.restart_operator();
    EXPECT_EQ(line.settle(), "job:1");
  }
}

TEST(Line, AReplacementWaitsForItsPredecessorWhereTheSchedulerWouldPreemptForIt) {
  SimulatedLine line;
  line.submit("job", "{gpuCount: 4}", kHigh);
  line.submit("low", "{gpuCount: 4}");
  line.settle();
  line.jobs.at("job").report.job.placed.clear();
  line.plan_once();
  EXPECT_TRUE(line["job"].delays_pods);
  line.end_pods();
  EXPECT_EQ(line.settle(), "job:1 low:1");
}

TEST(Line, AJobThatWasAdmittedInVainGoesBehindThoseThatWaitedAndPreemptsNothing) {
  SimulatedLine line;
  line.submit("refused", kWhole, kHigh);
  line.submit("waited", kWhole);
  line.jobs.at("refused").report.job.refused_time = line.now += 1s;
  line.now += 1s;
  line.submit("later", kWhole, "priorityClassName: mid");
  line.classes[1].may_preempt = false;
  EXPECT_EQ(line.settle(), "waited:2");
  line.finish("waited");
  EXPECT_EQ(line.settle(), "refused:2");
}

TEST(Line, ARefusedJobLetsNoNewerJobByAndPreemptsAgainAfterAnHour) {
  SimulatedLine line;
  line.submit("old", "{gpuCount: 4}", kLow);
  line.settle();
  line.submit("refused", kWhole, kHigh);
  line.jobs.at("refused").report.job.refused_time = line.now;
  line.now += 1s;
  line.submit("newer", "{gpuCount: 1}");
  EXPECT_EQ(line.settle(), "old:1");
  line.now += 1h;
  line.settle();
  EXPECT_THAT(line.preempted, testing::ElementsAre("old"));
}

TEST(Line, AnEarlierJobThatCannotStartLeavesALaterOneWhatThatHasPreempted) {
  SimulatedLine line;
  for (const char* node : {"a", "b"}) {
    line.submit(cat("high-", node), cat("{gpuCount: 2, node: ", node, '}'), kHigh);
    line.submit(cat("low-", node), cat("{gpuCount: 2, node: ", node, '}'), kLow);
  }
  line.settle();
  line.submit("large", "{gpuCount: 4}", kHigh);
  line.submit("small", "{gpuCount: 2}", kHigh);
  line.settle();
  line.end_pods();
  EXPECT_EQ(line.settle(), "high-a:1 high-b:1 low-a:1 small:1");
  EXPECT_THAT(line.preempted, testing::ElementsAre("low-b"));
}

TEST(Line, AJobPreemptsNothingOnANodeThatItMustKeepOff) {
  SimulatedLine line(GpuAllocation::kDevicePlugin, 3);
  line.submit("peer", "{gpuCount: 4, node: b}, {gpuCount: 3, node: c}", kHigh);
  line.submit("low", "{gpuCount: 2, node: a}", kLow);
  line.settle();
  line.submit("earlier", "{gpuCount: 2, node: a}, {gpuCount: 4, node: b}", kHigh);
  line.submit("later", "{gpuCount: 1, replicas: 3}", kHigh);
  EXPECT_EQ(line.settle(), "low:1 peer:2");
}

TEST(Line, NothingIsPreemptedForGpusThatAHalfPlacedJobGivesBack) {
  SimulatedLine line;
  line.submit("low", "{gpuCount: 4, node: a}", kLow);
  line.settle();
  line.submit("half", kWhole, kLow);
  QueuedJob& half = line.jobs.at("half").report.job;
  half.may_make_pods = true;
  half.placed = {{"half-0", 0, "b"}};
  line.submit("urgent", "{gpuCount: 4}", kHigh);
  line.restart_operator();
  EXPECT_EQ(line.settle(), "low:1 urgent:1");
  EXPECT_THAT(line.preempted, testing::IsEmpty());
}

TEST(Line, TheDefaultClassCountsAndAnUnknownOneDisturbsNobody) {
  SimulatedLine line;
  line.classes.push_back({"usual", 7, true, true});
  line.submit("typo", kWhole, "priorityClassName: hihg");
  line.submit("mid", kWhole, "priorityClassName: mid");
  line.submit("plain", kWhole);
  EXPECT_EQ(line.settle(), "plain:2");
  EXPECT_EQ(line["plain"].priority, 7);
  EXPECT_EQ(line["mid"].position, 1);
  EXPECT_THAT(line["typo"].message, HasSubstr("priorityClassName: there is no PriorityClass hihg"));
}

TEST(Line, AJobThatKueueQueuesIsNeitherOrderedNorPreempted) {
  const std::string queued = "template: {metadata: {labels: {kueue.x-k8s.io/queue-name: q}}}";
  const render::ResolvedJob resolved =
      assigned("workers: [{node: a, gpus: [0]}]\n" + queued, GpuAllocation::kDirect);
  EXPECT_FALSE(needs_reservation(resolved.job, {}));
  SimulatedLine line(GpuAllocation::kDirect);
  line.submit("queued", "{node: a, gpus: [0]}");
  line.jobs.at("queued").report.job.request = std::make_shared<const GpuRequest>(request_of(resolved));
  line.settle();
  line.submit("urgent", "{node: a, gpus: [0]}", kHigh);
  EXPECT_EQ(line.settle(), "queued:1");
}

TEST(Line, AJobThatKueueHasAdmittedLeavesAPreemptorItsGpus) {
  SimulatedLine line(GpuAllocation::kDirect);
  line.submit("victim", "{node: a, gpus: [0, 1]}");
  line.settle();
  line.submit("queued", "{node: a, gpus: [0]}");
  std::shared_ptr<const GpuRequest>& request = line.jobs.at("queued").report.job.request;
  GpuRequest unordered = *request;
  unordered.is_ordered = false;
  request = std::make_shared<const GpuRequest>(unordered);
  line.submit("urgent", "{node: a, gpus: [0, 1]}", kHigh);
  line.settle();
  line.end_pods();
  EXPECT_EQ(line.settle(), "urgent:1");
}

TEST(Line, AJobThatMakesNoPodsJustNowHoldsUpNoOther) {
  SimulatedLine line(GpuAllocation::kDra);
  line.submit("restarting", "{gpuCount: 1}");
  line.plan_once();
  line.submit("named", "{node: b, gpus: [0]}");
  line.plan_once();
  EXPECT_EQ(line["named"].state, State::kWaiting) << "the first job's pod could be given that GPU";
  line.jobs.at("restarting").report.is_refused = true;
  line.plan_once();
  EXPECT_EQ(line["named"].state, State::kAdmitted);
}

TEST(Line, NothingIsAdmittedUntilEveryStoredJobHasBeenSeen) {
  SimulatedLine line;
  line.submit("job", kWhole);
  const JobReport& report = line.jobs.at("job").report;
  const Cluster empty({}, {});
  const auto no_uses = [] { return std::vector<GpuUse>(); };
  JobQueue queue([] {});
  queue.expect("team/stored");
  queue.update(report);
  EXPECT_THAT(queue.replan(empty, {}, no_uses, Time()), testing::IsEmpty());
  EXPECT_FALSE(queue.update(report));
  queue.note_seen("team/stored");
  EXPECT_THAT(queue.replan(empty, {}, no_uses, Time()), testing::ElementsAre("team/job"));
  EXPECT_TRUE(queue.update(report));
}

TEST(Line, ANewJobThatIsReportedFirstWaitsOnlyForThoseThatArrivedBeforeIt) {
  SimulatedLine line;
  int changes = 0;
  JobQueue queue([&] { ++changes; });
  for (const char* name : {"z", "y", "x"}) {
    line.submit(name, kWhole);
    const QueuedJob& job = line.jobs.at(name).report.job;
    queue.note_arrival(job.holder.key, job.holder.job_uid, job.sequence);
  }
  const auto report = [&](const std::string& name) { return queue.update(line.jobs.at(name).report); };
  const auto replan = [&] { queue.replan(line.cluster(), {}, [&] { return line.uses; }, line.now); };
  report("y");
  queue.note_seen("team/y");
  replan();
  EXPECT_FALSE(report("y"));

  report("z");
  changes = 0;
  queue.note_seen("team/z");
  EXPECT_EQ(changes, 1);
  replan();
  EXPECT_EQ(report("z").value().state, State::kAdmitted);
  EXPECT_EQ(report("y").value().position, 1);

  queue.note_arrival("team/z", line.jobs.at("z").report.job.holder.job_uid, 9);
  EXPECT_EQ(queue.arrival_of("team/z"), 1) << "storing its defaults does not send it to the back";
  queue.note_arrival("team/z", "another uid", 10);
  EXPECT_EQ(queue.arrival_of("team/z"), 10) << "a new job of the same name does not inherit its place";
}

// Once a node has come free, its pods could go anywhere. But they were made to exclude nodes.
TEST(Line, ALaterJobWaitsForPodsThatAnEarlierPlanHasConfined) {
  for (int seed = 0; seed < 50; ++seed) {
    SimulatedLine line(GpuAllocation::kDevicePlugin, 3, seed);
    line.add_foreign_pod("other/pod", "b", 4);
    line.submit("mixed", "{gpuCount: 4}, {gpuCount: 2, replicas: 2}");
    line.plan_once();
    line.schedule(1);
    std::erase_if(line.uses, [](const GpuUse& use) { return use.is_foreign; });
    line.plan_once();
    line.submit("small", "{gpuCount: 1}");
    line.plan_once();
    ASSERT_EQ(line.schedule(), 0) << line.describe();
    EXPECT_EQ(line.settle(), "mixed:3 small:1");
  }
}

}  // namespace
}  // namespace gradkeel::control
