#include "common/worker/config.h"

#include "common/flags/flags.h"
#include "common/text/text.h"
#include "support/errors.h"

namespace gradkeel {
namespace {

using enum WorkerProgram;
using testing::ElementsAre;
using Words = std::vector<std::string>;

// No setting of the first release has its default.
WorkerConfig full_config() {
  return {.job_name = "job",
          .ranks = RankMap({1, 2, 2}),
          .per_pod = true,
          .own_gpu_only = true,
          .aggregates = false,
          .intercepts = true,
          .placement = {.exclude = {3}},
          .grace = std::chrono::seconds(0),
          .start_timeout = std::chrono::seconds(5),
          .hang_timeout = std::chrono::seconds(7),
          .job_id = "id",
          .attempt = 4,
          .worker = 2,
          .master = {"::1", 99},
          .peers = "p{}:1",
          .peer_fd = 8,
          .node = "n",
          .pod = "p",
          .socket_path = "/s",
          .termination_log = "/t",
          .metrics_host = "h",
          .metrics_port = 9,
          .gpus = "GPU-b,GPU-a",
          .gpu_indices = "3,2",
          .launcher_sees_only_its_gpus = true,
          .sidecar_sees_only_its_gpus = true};
}

WorkerConfig read_arguments(const Words& arguments, WorkerProgram program) {
  Flags flags("program", "");
  WorkerConfigFlags config(flags, program);
  flags.parse(arguments);
  return config.read();
}

// A valid document for the sidecar, with more members.
std::string document_with(std::string_view members) {
  return cat(R"({"job": "j", "jobId": "i", "ranks": "1,2", "socket": "/s")", members, '}');
}

TEST(WorkerConfig, TheDocumentKeepsItsKeys) {
  const std::string document =
      R"({"aggregation":"none","attempt":4,"gpuIndices":"3,2","gpuVisibility":"own","gpus":"GPU-b,GPU-a",)"
      R"("graceSeconds":0,"hangTimeoutSeconds":7,"intercept":true,"job":"job","jobId":"id","launch":"perPod",)"
      R"("launcherGpuView":"exact","master":"[::1]:99","metricsHost":"h","metricsPort":9,"node":"n",)"
      R"("peerFd":8,"peers":"p{}:1","placement":"balanced;;3;","pod":"p","ranks":"1,2x2",)"
      R"("sidecarGpuView":"exact","socket":"/s","startTimeoutSeconds":5,"terminationLog":"/t","worker":2})";
  EXPECT_EQ(to_document(full_config()), document);
  for (const WorkerProgram program : {kLauncher, kSidecar})
    EXPECT_EQ(to_document(from_document(document, program)), document);
}

TEST(WorkerConfig, TheReleasedFlagsAreWrittenAndRead) {
  const Words launcher = split(
      "--ranks 1,2x2 --worker 2 --attempt 4 --pod p --master [::1]:99 --socket /s --termination-log /t "
      "--launch perPod --grace 0 --start-timeout 5 --gpus GPU-b,GPU-a --gpu-view exact --gpu-indices 3,2 "
      "--gpu-visibility own --intercept",
      ' ');
  const Words sidecar = split(
      "--job job --job-id id --ranks 1,2x2 --worker 2 --attempt 4 --node n --socket /s --peers p{}:1 "
      "--peer-fd 8 --metrics-host h --metrics-port 9 --start-timeout 5 --hang-timeout 7 --gpus GPU-b,GPU-a "
      "--gpu-view exact --gpu-indices 3,2 --aggregation none --placement balanced;;3;",
      ' ');
  for (const auto& [program, words] : {std::pair{kLauncher, launcher}, std::pair{kSidecar, sidecar}}) {
    EXPECT_EQ(to_flags(full_config(), program), words);
    EXPECT_EQ(to_flags(read_arguments(words, program), program), words);
  }
}

TEST(WorkerConfig, BothProgramsLearnThatAJobIsNotWatched) {
  WorkerConfig config = full_config();
  config.watches = false;
  EXPECT_THAT(to_document(config), HasSubstr(R"("watch":"off")"));
  for (const WorkerProgram program : {kLauncher, kSidecar}) {
    EXPECT_FALSE(from_document(to_document(config), program).watches);
    EXPECT_FALSE(read_arguments(to_flags(config, program), program).watches);
    EXPECT_TRUE(read_arguments(to_flags(full_config(), program), program).watches);
  }
}

// A sidecar of an older release refuses a key or a flag that it does not know, so it cannot run in plain
// text.
TEST(WorkerConfig, CompressionAndEncryptionReachTheSidecarInBothForms) {
  WorkerConfig config = full_config();
  config.links = {Compression::kBfloat16, Encryption::kTls};
  EXPECT_EQ(from_document(to_document(config), kSidecar).links, config.links);
  EXPECT_THAT(join(to_flags(config, kSidecar), " "), HasSubstr("--compression bfloat16 --encryption tls"));
  EXPECT_EQ(read_arguments(to_flags(config, kSidecar), kSidecar).links, config.links);
  EXPECT_THAT(error_of([] { from_document(document_with(R"(, "encryption": "ssl")"), kSidecar); }),
              HasSubstr("encryption: must be none or tls, not ssl"));
}

TEST(WorkerConfig, DefaultsAreLeftOutAndMayBeSpeltOut) {
  const WorkerConfig config = read_arguments(
      split("--ranks 1 --worker 0 --attempt 0 --master m:1 --socket /s --pod p --launch perRank --grace 30 "
            "--start-timeout 600 --gpu-view wider --gpu-visibility pod",
            ' '),
      kLauncher);
  EXPECT_EQ(to_document(config), R"({"master":"m:1","pod":"p","ranks":"1","socket":"/s"})");
  EXPECT_EQ(join(to_flags(config, kLauncher), " "), "--ranks 1 --pod p --master m:1 --socket /s");
}

TEST(WorkerConfig, AFlagReplacesTheDocumentsSetting) {
  const WorkerConfig config =
      read_arguments({"--attempt", "5", "--config", to_document(full_config())}, kSidecar);
  EXPECT_EQ(std::pair(config.attempt, config.worker), std::pair(5, 2));
}

TEST(WorkerConfig, TextComesBackAsItWasWritten) {
  WorkerConfig config = full_config();
  config.job_name = "a\",\"worker\":\"0\\\n\t$(X) é";
  const WorkerConfig read = read_arguments(to_arguments(config, kSidecar), kSidecar);
  EXPECT_EQ(std::pair(read.job_name, read.worker), std::pair(config.job_name, 2));
}

TEST(WorkerConfig, ADocumentTooLongForOneArgumentGivesWayToFlags) {
  WorkerConfig config = full_config();
  EXPECT_THAT(to_arguments(config, kSidecar), ElementsAre("--config", to_document(config)));
  config.peers = config.gpus = std::string(70'000, 'x');
  EXPECT_EQ(to_arguments(config, kSidecar), to_flags(config, kSidecar));
}

TEST(WorkerConfig, ABadDocumentIsRefusedWithItsKeyAndCause) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "--config: is not JSON"},
      {R"({"job": })", "column 9"},
      {document_with(", \"node\": \"\xff\""), "--config: is not JSON"},
      {document_with("") + "x", "--config: is not JSON"},
      {std::string(100'000, '['), "--config: must be a JSON object"},
      {"null", "--config: must be a JSON object"},
      {std::string(200'000, ' '), "--config: must be shorter than 128 KiB"},
      {"{}", "--config: job is required"},
      {R"({"job": "j", "jobId": "i", "ranks": "1", "socket": ""})", "--config: socket is required"},
      {document_with(R"(, "job": "k")"), "--config: job: is given twice"},
      {document_with(R"(, "atempt": 1)"), "--config: atempt: unknown setting; did you mean attempt?"},
      {document_with(R"(, "zzzzzz": 1)"), "the sidecar's image may be older than the operator"},
      {document_with(R"(, "peers": ["a:1"])"), "--config: peers: must be a single value"},
      {document_with(R"(, "attempt": "1")"), R"(--config: attempt: must be a whole number, not "1")"},
      {document_with(R"(, "attempt": 1.5)"), "must be a whole number, not 1.5"},
      {document_with(R"(, "attempt": 1e999)"), "--config: is not JSON"},
      {document_with(R"(, "attempt": 18446744073709551615)"), "from 0 to 2147483647"},
      {document_with(R"(, "node": null)"), "--config: node: must be a string, not null"},
      {document_with(R"(, "node": "a\u0000b")"), "without a null character"},
      {document_with(R"(, "intercept": 1)"), "--config: intercept: must be true or false, not 1"},
      {document_with(R"(, "worker": 2)"), "--config: worker: must be a whole number from 0 to 1, not 2"},
      {document_with(R"(, "launch": "often")"), "--config: launch: must be perRank or perPod, not often"},
      {document_with(R"(, "master": "m")"), R"(--config: master: "m" is not HOST:PORT)"},
      {document_with(R"(, "placement": "balanced;;3;")"), "there is no rank 3"},
  };
  EXPECT_EQ(error_of([] { from_document(document_with(""), kSidecar); }), "no error");
  for (const auto& each : cases)
    EXPECT_THAT(error_of([&] { from_document(each.first, kSidecar); }), HasSubstr(each.second));
}

TEST(WorkerConfig, ABadFlagIsRefusedByItsName) {
  const auto refusal = [](const char* flags) {
    return error_of([&] { read_arguments(split(flags, ' '), kLauncher); });
  };
  EXPECT_EQ(refusal("--ranks 1 --pod p --socket /s"), "--master is required");
  EXPECT_EQ(refusal("--ranks 1 --pod p --socket /s --master m:1 --grace soon"),
            "--grace: must be a whole number from 0 to 2147483647, not soon");
  EXPECT_THAT(refusal("--ranks 1 --pod p --socket /s --master m:1 --hang-timeout 1"),
              HasSubstr("--hang-timeout"));
}

}  // namespace
}  // namespace gradkeel
