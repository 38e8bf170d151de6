#include <algorithm>

#include "common/text/text.h"
#include "common/worker/config.h"
#include "support/errors.h"
#include "support/inventory.h"
#include "support/jobs.h"

namespace gradkeel {
namespace {

using testing::MatchesRegex;

Json pod_of(const std::string& spec_patch, int worker = 0) {
  return render::pod(
      resolved_job(spec_patch), worker,
      yaml("{image: chart, resources: {requests: {cpu: 1}}, securityContext: {runAsNonRoot: true}}"));
}

// With an image of its own, a job's settings are passed as flags.
Json pod_with_flags(const std::string& spec_patch, int worker = 0) {
  Json patch = yaml(spec_patch);
  patch["sidecar"]["image"] = "older";
  return pod_of(patch.dump(), worker);
}

std::string command_line(const Json& container) { return join(api::command_of(container), " "); }

bool holds(const Json& list, const std::string& item) {
  return std::count(list.begin(), list.end(), yaml(item)) == 1;
}

// A sidecar image of an earlier release does not know the flag.
TEST(Render, TellsTheLauncherToInterceptOnlyWhenAsked) {
  const auto trainer_of = [](const char* spec) {
    return command_line(pod_with_flags(spec)["spec"]["containers"][0]);
  };
  EXPECT_THAT(trainer_of("aggregation: {intercept: true}"), HasSubstr(" --intercept -- "));
  EXPECT_THAT(trainer_of("aggregation: {intercept: false}"), Not(HasSubstr("--intercept")));
}

TEST(Names, FitKubernetesRulesForAnyJobName) {
  for (const std::string& name :
       {std::string("a"), std::string("7b.v1.2"), std::string(253, 'x'), std::string(43, 'x') + "-.y",
        std::string(55, 'x') + "." + std::string(30, 'y')}) {
    const render::Names names(name, "team", "uid");
    EXPECT_THAT(names.pod(99999, 16383), MatchesRegex("[a-z][-a-z0-9]{0,61}[a-z0-9]"));
    EXPECT_THAT(names.label(), MatchesRegex("[a-z0-9]([-.a-z0-9]{0,61}[a-z0-9])?"));
  }
  EXPECT_EQ(render::Names("7b.v1", "team", "uid").label(), "7b.v1");
}

TEST(Names, DifferForJobsThatShareAName) {
  EXPECT_NE(render::Names("job", "team", "uid-1").base(), render::Names("job", "team", "uid-2").base());
}

// A new release must find the pods that the one before it made.
TEST(Names, NeverChange) { EXPECT_EQ(render::Names("job", "team", "uid-1").pod(0, 1), "job-447d21-0-1"); }

TEST(Render, TheServiceIsHeadlessAndSelectsOnlyThisJob) {
  const Json service = render::service(resolved_job());
  EXPECT_EQ(
      service["spec"],
      yaml("{clusterIP: None, publishNotReadyAddresses: true, selector: {gradkeel.io/job-uid: uid-1}}"));
  EXPECT_EQ(service["metadata"]["ownerReferences"][0]["uid"], "uid-1");
}

TEST(Render, EachWorkerIsToldItsPlaceAndTheMaster) {
  const Json pod = pod_with_flags("masterPort: 1234", 1);
  const std::string base = resolved_job().names.base();
  const std::string trainer = command_line(pod["spec"]["containers"][0]);
  EXPECT_THAT(trainer, HasSubstr(cat("--master ", base, "-0-0.", base, ".team.svc:1234")));
  EXPECT_THAT(trainer, HasSubstr("--ranks 1,2 --worker 1"));
  EXPECT_THAT(trainer, testing::EndsWith("-- python train.py"));
  EXPECT_THAT(command_line(pod["spec"]["initContainers"][1]), HasSubstr("--ranks 1,2 --worker 1"));
  EXPECT_EQ(pod["metadata"]["labels"], yaml("{gradkeel.io/job: job, gradkeel.io/job-uid: uid-1, "
                                            "gradkeel.io/node-rank: '1', gradkeel.io/attempt: '0'}"));
}

TEST(Render, TheSidecarIsToldOfAPlacementUnlessItIsTheDefault) {
  const auto sidecar = [](const std::string& placement) {
    return command_line(
        pod_with_flags("aggregation: {placement: " + placement + "}")["spec"]["initContainers"][1]);
  };
  EXPECT_THAT(sidecar("{policy: pinned, ranks: [2, 1], exclude: [0], reserved: {1: 1Ki, '2': 7}}"),
              HasSubstr("--placement pinned;1-2;0;1=1024,2=7"));
  EXPECT_THAT(sidecar("{policy: balanced, exclude: []}"), testing::Not(HasSubstr("--placement")));
}

TEST(Render, TheLauncherAndTheSidecarGetOneDocument) {
  const Json spec =
      pod_of("{launch: perPod, hangTimeoutSeconds: 7, aggregation: {intercept: true}}", 1)["spec"];
  const std::string document =
      R"({"hangTimeoutSeconds":7,"intercept":true,"job":"job","jobId":"uid-1","launch":"perPod",)"
      R"("master":"job-447d21-0-0.job-447d21.team.svc:29500","metricsPort":9410,)"
      R"("peers":"job-447d21-0-{}.job-447d21.team.svc:9411","pod":"job-447d21-0-1","ranks":"1,2",)"
      R"("socket":"/gradkeel/run/sidecar.sock","terminationLog":"/dev/termination-log","worker":1})";
  EXPECT_THAT(api::command_of(spec["containers"][0]),
              testing::ElementsAre("/gradkeel/tools/bin/gradkeel-launcher", "--config", document, "--",
                                   "python", "train.py"));
  EXPECT_THAT(api::command_of(spec["initContainers"][1]),
              testing::ElementsAre("/opt/gradkeel/bin/gradkeel-sidecar", "serve", "--config", document));
}

TEST(Render, TheDocumentSaysWhichContainerMaySeeOtherGpus) {
  const Json pod = render::pod(
      assigned("{workers: [{node: a, gpus: [1]}], sidecar: {securityContext: {privileged: true}}}"), 0,
      Json::object());
  const WorkerConfig config =
      from_document(api::command_of(pod["spec"]["initContainers"][1]).back(), WorkerProgram::kSidecar);
  EXPECT_EQ(std::pair(config.gpus, config.gpu_indices), (std::pair<std::string, std::string>("GPU-a1", "1")));
  EXPECT_TRUE(config.launcher_sees_only_its_gpus);
  EXPECT_FALSE(config.sidecar_sees_only_its_gpus);
}

TEST(Render, ADocumentTooLongForOneArgumentGivesWayToFlags) {
  Json patch = yaml("template: {spec: {containers: [{name: a, command: [x]}]}}");
  patch["template"]["spec"]["containers"][0]["terminationMessagePath"] = std::string(131'000, 'x');
  for (const std::string& word : api::command_of(pod_of(patch.dump())["spec"]["containers"][0]))
    EXPECT_LT(word.size(), 128 << 10);
}

TEST(Render, OnlyAddsToTheTemplate) {
  const std::string patch = R"(
    template:
      metadata: {labels: {team: a}, annotations: {note: b}, futureMetadata: 1}
      spec:
        futureField: {nested: [1, 2]}
        tolerations: [{key: gpu, operator: Exists}]
        volumes: [{name: data, futureVolume: {}}]
        initContainers: [{name: fetch, image: f}]
        containers:
          - {name: main, command: [run], args: [a], env: [{name: A, value: b}], futureOption: true,
             volumeMounts: [{name: data, mountPath: /data}]}
          - {name: board, image: b})";
  const Json pod = pod_of(patch).flatten();
  const Json written = yaml(patch)["template"].flatten();
  for (const auto& [path, value] : written.items()) {
    if (path != "/spec/containers/0/command/0") {
      EXPECT_EQ(pod.at(path), value) << path;
    }
  }
}

TEST(Render, SharedMemoryIsInMemoryUnlessTheUserBringsTheirOwn) {
  EXPECT_TRUE(holds(pod_of("{}")["spec"]["volumes"], "{name: gradkeel-shm, emptyDir: {medium: Memory}}"));
  const Json spec = pod_of(
      "template: {spec: {containers: [{name: a, command: [x], volumeMounts: [{name: own, mountPath: "
      "/dev/shm}]}]}}")["spec"];
  EXPECT_THAT(spec.dump(), testing::Not(HasSubstr("gradkeel-shm")));
  EXPECT_TRUE(holds(spec["initContainers"][1]["volumeMounts"], "{name: own, mountPath: /dev/shm}"));
}

TEST(Render, ANodeNarrowsEachOfTheUsersAlternatives) {
  const Json spec = pod_of(R"(
    workers: [{cpuRanks: 1, node: n1}]
    template: {spec: {affinity: {nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms:
      [{matchExpressions: [{key: a}]}, {matchExpressions: [{key: b}]}]}}}}})")["spec"];
  const Json terms =
      spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"];
  ASSERT_EQ(terms.size(), 2);
  for (const Json& term : terms)
    EXPECT_TRUE(holds(term["matchFields"], "{key: metadata.name, operator: In, values: [n1]}"));
  EXPECT_FALSE(spec.contains("nodeName"));
}

TEST(Render, AWorkersResourcesOverrideTheTemplatesOneByOne) {
  const std::string patch = R"(
    workers: [{cpuRanks: 1}, {cpuRanks: 1, resources: {limits: {cpu: 8}}}]
    template: {spec: {containers: [{name: a, command: [x], resources: {limits: {cpu: 1, memory: 1Gi}}}]}})";
  EXPECT_EQ(pod_of(patch, 0)["spec"]["containers"][0]["resources"], yaml("limits: {cpu: 1, memory: 1Gi}"));
  EXPECT_EQ(pod_of(patch, 1)["spec"]["containers"][0]["resources"], yaml("limits: {cpu: 8, memory: 1Gi}"));
}

TEST(Render, TheJobsSidecarSettingsReplaceTheCharts) {
  const Json spec = pod_of(R"(
    sidecar: {image: own, env: [{name: A, value: b}], resources: {limits: {cpu: 2}}, securityContext: {privileged: true},
              volumeMounts: [{name: rdma, mountPath: /dev/infiniband}]}
    template: {spec: {containers: [{name: a, command: [x], env: [{name: NCCL_DEBUG, value: INFO}, {name: TOKEN, value: t}]}]}})")
      ["spec"];
  const Json& sidecar = spec["initContainers"][1];
  EXPECT_EQ(spec["initContainers"][0]["image"], "own");
  EXPECT_EQ(sidecar["image"], "own");
  EXPECT_EQ(sidecar["resources"], yaml("limits: {cpu: 2}"));
  EXPECT_EQ(sidecar["securityContext"], yaml("privileged: true"));
  EXPECT_TRUE(holds(sidecar["volumeMounts"], "{name: rdma, mountPath: /dev/infiniband}"));
  EXPECT_TRUE(holds(sidecar["env"], "{name: A, value: b}"));
  EXPECT_TRUE(holds(sidecar["env"], "{name: NCCL_DEBUG, value: INFO}"));
  EXPECT_FALSE(holds(sidecar["env"], "{name: TOKEN, value: t}"));
}

TEST(Render, TimeLimitsArePassedOnlyWhereTheyAreSet) {
  EXPECT_THAT(pod_with_flags("startTimeoutSeconds: 600").dump(), testing::Not(HasSubstr("-timeout")));
  const Json spec = pod_with_flags("{startTimeoutSeconds: 5, hangTimeoutSeconds: 7}")["spec"];
  EXPECT_THAT(command_line(spec["containers"][0]), HasSubstr("--start-timeout 5"));
  EXPECT_THAT(command_line(spec["initContainers"][1]), HasSubstr("--start-timeout 5 --hang-timeout 7"));
}

WorkerConfig config_in(const Json& container) {
  const std::vector<std::string> words = api::command_of(container);
  return from_document(*std::next(std::ranges::find(words, "--config")), WorkerProgram::kSidecar);
}

TEST(Render, InPlaceTheSidecarReadsItsPodsListOfMembers) {
  const std::string in_place = R"(
    restartStrategy: InPlace
    template: {metadata: {annotations: {gradkeel.io/members: copied}}}
    workers: [{gpuCount: 2, minReplicas: 1, replicas: 3}]
    aggregation: {placement: {exclude: [1]}})";
  for (const GpuAllocation allocation : {GpuAllocation::kDra, GpuAllocation::kDevicePlugin}) {
    const Json pod = render::pod(assigned(in_place, allocation), 2, Json::object());
    const Json& spec = pod["spec"];
    const Json& container =
        allocation == GpuAllocation::kDra ? spec["initContainers"][1] : spec["containers"][0];
    EXPECT_TRUE(holds(spec["volumes"], R"(
      name: gradkeel-members
      downwardAPI: {items: [{path: list.json, fieldRef: {fieldPath: "metadata.annotations['gradkeel.io/members']"}}]})"));
    EXPECT_TRUE(holds(container["volumeMounts"], "{name: gradkeel-members, mountPath: /gradkeel/members}"));
    EXPECT_FALSE(pod["metadata"]["annotations"].contains(render::kMembersAnnotation));
    const WorkerConfig config = config_in(container);
    EXPECT_EQ(config.members_file, "/gradkeel/members/list.json");
    EXPECT_EQ(config.member, text_at(pod, {"metadata", "name"}));
    EXPECT_TRUE(config.restarts_in_place && config.is_replaceable);
    EXPECT_EQ(config.ranks.ranks_of(config.worker), 2);
  }
}

TEST(Render, UnderRecreateAPodHasNothingOfRestartsInPlace) {
  const Json pod = pod_of("{restartStrategy: Recreate, warmStandby: false, backoffLimit: 7}");
  EXPECT_EQ(pod, pod_of("backoffLimit: 7"));
  EXPECT_THAT(pod.dump(), Not(HasSubstr("member")));
}

TEST(Render, OnlyTheUsersOwnCommandIsExpanded) {
  const Json pod = pod_with_flags(
      "template: {spec: {containers: [{name: a, command: ['$(A)'], terminationMessagePath: '/$(A)$$'}]}}");
  EXPECT_THAT(command_line(pod["spec"]["containers"][0]),
              testing::AllOf(HasSubstr("--termination-log /$$(A)$$$$ "), testing::EndsWith("-- $(A)")));
}

TEST(Render, OnTheHostsNetworkEveryPortIsFromTheBlockAndDeclared) {
  const auto in_block = [](const std::string& fields, int worker) {
    render::ResolvedJob resolved = resolved_job("{template: {spec: {hostNetwork: true}}, " + fields + "}");
    resolved.ports.use({100, 100 + resolved.ports.needed() - 1});
    resolved.scrape_annotations = true;
    resolved.sidecar_may_be_older = true;
    return render::pod(resolved, worker, Json::object());
  };
  const Json first = in_block("launch: perRank", 0);
  EXPECT_EQ(first["spec"]["containers"][0]["ports"],
            yaml(R"([{name: gradkeel-peer, containerPort: 102, hostPort: 102},
      {name: gradkeel-master, containerPort: 100, hostPort: 100}])"));
  EXPECT_EQ(first["spec"]["initContainers"][1]["ports"],
            yaml("[{name: metrics, containerPort: 101, hostPort: 101}]"));
  EXPECT_THAT(command_line(first["spec"]["initContainers"][1]), HasSubstr("svc:102 --metrics-port 101"));
  EXPECT_EQ(first["metadata"]["annotations"]["prometheus.io/port"], "101");
  EXPECT_THAT(command_line(in_block("masterPort: 7", 1)["spec"]["containers"][0]), HasSubstr("svc:7 "));
  const Json beside = in_block("workers: [{cpuRanks: 1, node: a, replicas: 2}]", 1);
  EXPECT_THAT(command_line(beside["spec"]["initContainers"][1]),
              testing::ContainsRegex("-0-0[.][^,]*:102,[^,]*-0-1[.][^,]*:104 --metrics-port 103"));
}

TEST(Render, KueuesQueueLabelMakesEachAttemptAPodGroup) {
  EXPECT_THAT(pod_of("{}").dump(), testing::Not(HasSubstr("kueue")));
  Json job = job_json();
  job["metadata"]["labels"] = yaml("{kueue.x-k8s.io/queue-name: gpus, other: label}");
  render::ResolvedJob resolved(api::parse_job(std::make_shared<const Json>(job)));
  resolved.attempt = 4;
  const Json metadata = render::pod(resolved, 1, Json::object())["metadata"];
  EXPECT_EQ(metadata["labels"]["kueue.x-k8s.io/queue-name"], "gpus");
  EXPECT_EQ(metadata["labels"]["kueue.x-k8s.io/pod-group-name"], "job-447d21-4");
  EXPECT_FALSE(metadata["labels"].contains("other"));
  EXPECT_EQ(metadata["annotations"]["kueue.x-k8s.io/pod-group-total-count"], "2");
  EXPECT_EQ(metadata["annotations"]["kueue.x-k8s.io/retriable-in-group"], "false");
  EXPECT_THAT(pod_of("template: {metadata: {labels: {kueue.x-k8s.io/queue-name: q}}}").dump(),
              HasSubstr("pod-group-name"));
}

TEST(Render, OnlyTheSidecarGetsTheSecret) {
  const Json spec = pod_of("{}")["spec"];
  EXPECT_THAT(spec["initContainers"][1].dump(), HasSubstr("secretKeyRef"));
  EXPECT_THAT(spec["containers"].dump(), testing::Not(HasSubstr("secretKeyRef")));
}

TEST(Render, APodThatRunsAsRootKeepsItsSidecarUnprivileged) {
  const Json spec = pod_of("template: {spec: {securityContext: {runAsUser: 0}}}")["spec"];
  for (const Json& container : spec["initContainers"])
    EXPECT_EQ(container["securityContext"]["runAsUser"], 65532);
}

}  // namespace
}  // namespace gradkeel
