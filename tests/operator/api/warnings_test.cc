#include "operator/api/warnings.h"

#include "support/errors.h"
#include "support/inventory.h"

namespace gradkeel::api {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::StartsWith;

const std::string kOnGpus = "workers: [{gpuCount: 2}]\n";
const std::string kMixed = "workers: [{gpuCount: 2}, {cpuRanks: 1}]\n";
const std::string kModeNone = "aggregation: {mode: none}\n";
const std::string kUnwatched = "aggregation: {mode: none, watch: false}\n";
const std::string kPerPod = "launch: perPod\n";

std::vector<std::string> warnings_of(const std::string& spec_patch) {
  return find_warnings(resolved_job(spec_patch).job);
}

auto warns_only(const std::string& start) { return ElementsAre(StartsWith(start)); }

std::string trainer_with(const std::string& fields) {
  return cat("template: {spec: {containers: [{name: a, ", fields, "}]}}\n");
}

std::string trainer_sets(const std::string& name, const std::string& value = "1") {
  return trainer_with(cat("command: [x], env: [{name: ", name, ", value: '", value, "'}]"));
}

std::string sidecar_sets(const std::string& name, const std::string& value = "1") {
  return cat("sidecar: {env: [{name: ", name, ", value: '", value, "'}]}\n");
}

TEST(Warnings, DefaultsGiveNoneInAnyMode) {
  const std::string defaults =
      "gpuVisibility: pod\nmasterPort: 29500\nbackoffLimit: 3\nstartTimeoutSeconds: 600\nsuspend: false\n"
      "fatalExitCodes: []\nsidecar: {}\n";
  for (const std::string& workers : {std::string(), kOnGpus, kMixed}) {
    for (const char* launch : {"launch: perRank\n", "launch: perPod\n"}) {
      for (const char* mode : {"mode: none, intercept: false, watch: true, placement: {}",
                               "mode: sidecar, placement: {policy: balanced}"}) {
        const TrainingJob job = resolved_job(cat(defaults, workers, launch, "aggregation: {", mode, '}')).job;
        EXPECT_THAT(find_warnings(job), IsEmpty());
        EXPECT_THAT(container_warnings(job, true), IsEmpty());
        EXPECT_THAT(container_warnings(job, false), IsEmpty());
      }
    }
  }
}

TEST(Warnings, OwnVisibilityNeedsAWorkerWithGpus) {
  EXPECT_THAT(warnings_of("gpuVisibility: own"), warns_only("spec.gpuVisibility: own has no effect"));
  EXPECT_THAT(warnings_of(kMixed + "gpuVisibility: own"), IsEmpty());
}

TEST(Warnings, TheHangTimeoutNeedsASidecarThatSeesTheCollectives) {
  const std::string timeout = "hangTimeoutSeconds: 9\n";
  const std::string late = sidecar_sets("GRADKEEL_LATE_SECONDS");
  for (const std::string& unseen : {kModeNone, kOnGpus + kUnwatched}) {
    EXPECT_THAT(warnings_of(unseen + timeout), warns_only("spec.hangTimeoutSeconds: has no"));
    EXPECT_THAT(warnings_of(unseen + late), warns_only("spec.sidecar.env[0]: GRADKEEL_LATE_SECONDS has no"));
  }
  for (const std::string& seen :
       {std::string(), kOnGpus + kModeNone, kMixed + kModeNone, kOnGpus + "aggregation: {watch: false}\n"})
    EXPECT_THAT(warnings_of(cat(seen, timeout, late)), IsEmpty());
}

TEST(Warnings, TheStallTimeoutNeedsASidecarThatSeesTheCollectives) {
  const std::string timeout = "stallTimeoutSeconds: 9\n";
  EXPECT_THAT(warnings_of(kModeNone + timeout), warns_only("spec.stallTimeoutSeconds: has no effect"));
  EXPECT_THAT(warnings_of(kOnGpus + kModeNone + timeout), IsEmpty());
}

TEST(Warnings, TheStandbyAndTheSidecarsBackOffNeedRestartsInPlace) {
  for (const std::string& setting : {std::string("warmStandby: true\n"), std::string("warmStandby: false\n"),
                                     sidecar_sets("GRADKEEL_BACKOFF_SECONDS")}) {
    EXPECT_THAT(warnings_of(setting), ElementsAre(HasSubstr("or set restartStrategy: InPlace")));
    EXPECT_THAT(warnings_of(setting + "restartStrategy: InPlace"), IsEmpty());
  }
}

TEST(Warnings, ASidecarImageOfUnknownAgeMayLackTheNewestSettings) {
  const auto of = [](const std::string& spec_patch, bool default_may_be_older) {
    return sidecar_image_warnings(resolved_job(spec_patch).job, default_may_be_older);
  };
  EXPECT_THAT(of("{restartStrategy: InPlace, stallTimeoutSeconds: 9}", false), IsEmpty());
  EXPECT_THAT(of("sidecar: {image: own}", true), IsEmpty());
  EXPECT_THAT(
      of("{restartStrategy: InPlace, sidecar: {image: own}}", false),
      warns_only("spec.restartStrategy: needs a sidecar image that supports it, and spec.sidecar.image"));
  EXPECT_THAT(
      of("stallTimeoutSeconds: 9", true),
      warns_only("spec.stallTimeoutSeconds: needs a sidecar image that supports it, and the chart's"));
  EXPECT_THAT(of("encryption: tls", true), warns_only("spec.encryption: needs a sidecar image"));
  EXPECT_THAT(of("aggregation: {compression: bfloat16}", true),
              warns_only("spec.aggregation.compression: needs a sidecar image"));
}

TEST(Warnings, CompressionAndEncryptionAreForWhatTheSidecarsCarryBetweenPods) {
  const auto of = [](const std::string& workers, const char* mode) {
    return warnings_of(
        cat(workers, "encryption: tls\naggregation: {compression: bfloat16, mode: ", mode, '}'));
  };
  const auto say = [](const char* of_compression, const char* of_encryption) {
    return ElementsAre(StartsWith(cat("spec.aggregation.compression: has no effect", of_compression)),
                       StartsWith(cat("spec.encryption: has no effect", of_encryption)));
  };
  const std::string two_pods = "workers: [{cpuRanks: 1, replicas: 2}]\n";
  EXPECT_THAT(of(two_pods, "sidecar"), IsEmpty());
  EXPECT_THAT(of("workers: [{cpuRanks: 1, minReplicas: 1}]\nrestartStrategy: InPlace\n", "sidecar"),
              IsEmpty());
  EXPECT_THAT(of("workers: [{cpuRanks: 2}]\n", "sidecar"),
              say(", since nothing crosses", ", since nothing crosses"));
  EXPECT_THAT(of(two_pods, "none"), say(", since with mode: none", " on tensors, which with mode: none"));
  EXPECT_THAT(of(kMixed, "sidecar"), say(" on tensors on a GPU", " on tensors on a GPU"));
  EXPECT_THAT(warnings_of(kOnGpus + "encryption: none\naggregation: {compression: none}"), IsEmpty());
}

TEST(Warnings, AJobIsNotToldToRemoveWhatItHasFromTheChart) {
  Json object =
      *resolved_job("workers: [{cpuRanks: 2}]\nencryption: tls\naggregation: {compression: bfloat16}")
           .job.source;
  object["status"]["defaults"]["fixed"] = Json::array({"/aggregation/compression", "/encryption"});
  EXPECT_THAT(find_warnings(parse_job(std::make_shared<const Json>(object))), IsEmpty());
}

TEST(Warnings, OnlyGpuRanksAreWatched) {
  EXPECT_THAT(warnings_of(kUnwatched), warns_only("spec.aggregation.watch: has no effect"));
  EXPECT_THAT(warnings_of(kMixed + kUnwatched), IsEmpty());
}

TEST(Warnings, ExcludingAddsNothingToPinning) {
  EXPECT_THAT(warnings_of("aggregation: {placement: {policy: pinned, ranks: [0], exclude: [1]}}"),
              warns_only("spec.aggregation.placement.exclude: has no effect"));
  EXPECT_THAT(warnings_of("aggregation: {placement: {exclude: [1], reserved: {'1': 1Gi}}}"), IsEmpty())
      << "split_model counts what is reserved on any rank";
}

TEST(Warnings, FatalExitCodesNeedRestartsAndTheRanksOwnCodes) {
  const std::string torchrun = kPerPod + trainer_with("command: [/bin/torchrun, train.py]");
  EXPECT_THAT(warnings_of("{fatalExitCodes: [2], backoffLimit: 0}"),
              warns_only("spec.fatalExitCodes: has no effect on restarts"));
  EXPECT_THAT(warnings_of(torchrun + "fatalExitCodes: [2]"), ElementsAre(HasSubstr("torchrun exits with 1")));
  EXPECT_THAT(warnings_of(torchrun + "fatalExitCodes: [1]"), IsEmpty());
  EXPECT_THAT(warnings_of(kPerPod + "fatalExitCodes: [2]"), IsEmpty());
  EXPECT_THAT(warnings_of("backoffLimit: 0"), IsEmpty());
}

TEST(Warnings, CpuRanksCannotUseAGpuThatTheirContainerAsksFor) {
  EXPECT_THAT(warnings_of(trainer_with("command: [x], resources: {limits: {nvidia.com/gpu: 1}}")),
              warns_only("spec.template.spec.containers[0].resources.limits.nvidia.com/gpu: has no effect"));
  EXPECT_THAT(warnings_of("workers: [{cpuRanks: 1, resources: {limits: {nvidia.com/mig-1g.5gb: 1}}}]"),
              warns_only("spec.workers[0].resources.limits.nvidia.com/mig-1g.5gb: has no effect"));
  EXPECT_THAT(warnings_of(trainer_with("command: [x], resources: {limits: {nvidia.com/gpu: 0, cpu: 1}}")),
              IsEmpty());
  for (const char* name : {"CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"}) {
    EXPECT_THAT(warnings_of(trainer_sets(name)), ElementsAre(HasSubstr("CPU ranks see no GPU")));
    EXPECT_THAT(warnings_of(trainer_sets(name, "none")), IsEmpty());
    EXPECT_THAT(warnings_of(kOnGpus + trainer_sets(name, "none")),
                ElementsAre(HasSubstr("gives this job its")));
  }
}

TEST(Warnings, NameTheTrainersVariablesThatTheLauncherReplaces) {
  const auto named = [](const char* name) {
    return warns_only(cat("spec.template.spec.containers[0].env[0]: ", name, " has no effect"));
  };
  for (const char* name : {"GRADKEEL_SOCKET", "GRADKEEL_ATTEMPT", "GRADKEEL_METRICS_URL", "GRADKEEL_SECRET"})
    EXPECT_THAT(warnings_of(trainer_sets(name)), named(name));
  for (const char* name :
       {"PET_NNODES", "PET_NPROC_PER_NODE", "PET_NODE_RANK", "PET_MASTER_ADDR", "PET_MASTER_PORT"}) {
    EXPECT_THAT(warnings_of(kPerPod + trainer_sets(name)), named(name));
    EXPECT_THAT(warnings_of(trainer_sets(name)), IsEmpty());
  }
  EXPECT_THAT(warnings_of(trainer_sets("TORCHELASTIC_USE_AGENT_STORE")),
              named("TORCHELASTIC_USE_AGENT_STORE"));
  EXPECT_THAT(warnings_of(trainer_sets("TORCHELASTIC_RUN_ID")), IsEmpty());
  for (const char* name : {"PYTHONPATH", "OMP_NUM_THREADS", "NCCL_DEBUG", "PET_MAX_RESTARTS"})
    EXPECT_THAT(warnings_of(kPerPod + trainer_sets(name)), IsEmpty());
}

TEST(Warnings, NameTheSidecarsVariablesThatItReplacesOrNeverReads) {
  const auto named = [](const char* name) {
    return warns_only(cat("spec.sidecar.env[0]: ", name, " has no"));
  };
  for (const char* name :
       {"GRADKEEL_NODE", "GRADKEEL_SECRET", "NCCL_COMM_BLOCKING", "NCCL_COMM_ID",
        "NCCL_LAUNCH_ORDER_IMPLICIT", "CUDA_DEVICE_MAX_CONNECTIONS", "NVIDIA_VISIBLE_DEVICES"})
    EXPECT_THAT(warnings_of(kOnGpus + sidecar_sets(name, "void")), named(name));
  EXPECT_THAT(warnings_of(sidecar_sets("NCCL_DEBUG")), named("NCCL_DEBUG"));
  EXPECT_THAT(warnings_of(kOnGpus + kModeNone + sidecar_sets("NCCL_DEBUG")), named("NCCL_DEBUG"));
  EXPECT_THAT(warnings_of(kMixed + sidecar_sets("NCCL_DEBUG")), IsEmpty());
  EXPECT_THAT(warnings_of(kOnGpus + kModeNone + sidecar_sets("NCCL_MULTI_RANK_GPU_ENABLE")), IsEmpty());
}

// The rendered pod is the reference, so a label that rendering comes to set needs its warning too.
TEST(Warnings, NameExactlyTheMetadataThatDoesNotReachThePod) {
  const auto job_with = [](const Json& pod_metadata) {
    Json job = job_json("{workers: [{node: a, gpus: [0]}], template: {spec: {hostNetwork: true}}}");
    job["metadata"]["labels"] = yaml("{kueue.x-k8s.io/queue-name: q, kueue.x-k8s.io/priority-class: p}");
    job["spec"]["template"]["metadata"] = pod_metadata;
    render::ResolvedJob resolved(parse_job(std::make_shared<const Json>(job)));
    resolved.gpus = assign(resolved.job, resolved.layout, GpuAllocation::kDirect, inventory_of());
    resolved.ports.use({24000, 24002});
    return resolved;
  };
  const auto metadata_of = [](const render::ResolvedJob& resolved) {
    return Json(render::pod(resolved, 0, Json::object())["metadata"]);
  };
  Json all = metadata_of(job_with(yaml("{labels: {team: a}, annotations: {note: b}}")));
  all.erase("ownerReferences");
  const Json paths = all.flatten();
  for (const auto& entry : paths.items()) {
    const Json::json_pointer path(entry.key());
    Json written;
    written[path] = "mine";
    const render::ResolvedJob resolved = job_with(written);
    EXPECT_EQ(find_warnings(resolved.job).size(), metadata_of(resolved)[path] == "mine" ? 0 : 1)
        << entry.key();
  }
  EXPECT_THAT(warnings_of("template: {metadata: {generateName: a}}"),
              warns_only("spec.template.metadata.gen"));
  EXPECT_THAT(
      warnings_of("template: {metadata: {namespace: team, labels: {kueue.x-k8s.io/pod-group-name: a}}}"),
      IsEmpty());
}

TEST(Warnings, IncludeMisspeltPodFields) {
  EXPECT_THAT(warnings_of("template: {spec: {nodeSelecter: {}}}"), ElementsAre(HasSubstr("nodeSelector?")));
}

TEST(Warnings, UnderTheDevicePluginTheSidecarHasNoResourcesOrMountsOfItsOwn) {
  const auto under_plugin = [](const std::string& spec) {
    return container_warnings(resolved_job(spec).job, true);
  };
  const std::string resources = "sidecar: {resources: {limits: {cpu: 2}}}";
  EXPECT_THAT(under_plugin(kOnGpus + resources), warns_only("spec.sidecar.resources: has no effect"));
  EXPECT_THAT(under_plugin(kMixed + resources), IsEmpty());
  EXPECT_THAT(warnings_of(kOnGpus + resources), IsEmpty());

  const auto mounting = [&](const std::string& mount) {
    return under_plugin(cat(kOnGpus, trainer_with("command: [x], volumeMounts: [{name: a, mountPath: /a}]"),
                            "sidecar: {volumeMounts: [{", mount, "}]}"));
  };
  for (const char* hidden : {"name: b, mountPath: /a", "name: b, mountPath: /dev/shm"})
    EXPECT_THAT(mounting(hidden), warns_only("spec.sidecar.volumeMounts[0]: has no effect"));
  for (const char* seen : {"name: a, mountPath: /a", "name: b, mountPath: /b"})
    EXPECT_THAT(mounting(seen), IsEmpty());
}

}  // namespace
}  // namespace gradkeel::api
