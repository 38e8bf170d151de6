#include "operator/decide/bad_nodes.h"

#include "support/errors.h"
#include "support/inventory.h"

namespace gradkeel::control {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::IsEmpty;

constexpr auto kBlamed = Avoided::Reason::kBlamed;

// A job that restarts in place, with the failures that it has had.
struct FailingJob {
  explicit FailingJob(const std::string& workers = "[{gpuCount: 1, replicas: 3}]",
                      GpuAllocation allocation = GpuAllocation::kDra)
      : resolved(assigned("restartStrategy: InPlace\nworkers: " + workers, allocation)) {}

  void fail(const NodeOrGpu& blamed, bool alike_everywhere = false) {
    const Cause cause{Cause::Kind::kRankFailed, "rank 1 exited with code 1\nTraceback"};
    note_failed_attempt(bad, resolved, nodes,
                        {attempt++, cause, blamed.node.empty() ? "" : "pod", alike_everywhere}, blamed);
  }
  void fail_twice(const NodeOrGpu& blamed) {
    fail(blamed);
    fail(blamed);
  }
  void lose_pod(const std::string& node, Failure::Kind kind) {
    note_failed_pod(bad, resolved, nodes, node, {kind, 0, "the pod failed"});
  }
  void break_gpu(const std::string& node, const std::string& text) {
    note_unhealthy_gpu(bad, resolved, node, text);
  }

  std::vector<std::string> avoided() const {
    std::vector<std::string> all;
    all.reserve(bad.avoided.size());
    for (const auto& [what, reason, message] : bad.avoided)
      all.push_back(
          cat(what.node, what.gpu.empty() ? "" : "/", what.gpu, reason == kBlamed ? "" : " unhealthy"));
    return all;
  }
  const std::string& message() const { return bad.avoided.at(0).message; }

  render::ResolvedJob resolved;
  std::set<std::string> nodes{"a", "b", "c"};
  BadNodes bad;
  int attempt = 0;
};

TEST(BadNodes, ANodeIsAvoidedOnceItIsBlamedTwiceInARow) {
  FailingJob job;
  job.fail({"a"});
  EXPECT_THAT(job.avoided(), IsEmpty());
  job.fail({"a"});
  job.fail({"a"});
  EXPECT_THAT(job.avoided(), ElementsAre("a"));
  EXPECT_EQ(job.message(),
            "node a was blamed for two failures in a row: later pods avoid it while they have a choice. "
            "Cause: rank 1 exited with code 1");
}

TEST(BadNodes, AnotherFailureInBetweenEndsTheRun) {
  for (const char* between : {"b", ""}) {
    FailingJob job;
    for (const char* node : {"a", between, "a"}) job.fail({node});
    EXPECT_THAT(job.avoided(), IsEmpty()) << between;
  }
}

TEST(BadNodes, FailuresThatBlameNobodyAvoidNothing) {
  FailingJob job;
  job.fail_twice({});
  EXPECT_THAT(job.avoided(), IsEmpty());
}

TEST(BadNodes, AFailureThatIsPolledAgainCountsOnce) {
  FailingJob job;
  job.fail({"a"});
  job.bad = read_bad_nodes(write_bad_nodes(job.bad));
  job.attempt = 0;
  job.fail({"a"});
  EXPECT_THAT(job.avoided(), IsEmpty());
}

TEST(BadNodes, OneGpuIsAvoidedOnlyIfBothFailuresWereItsOwn) {
  const auto after = [](const char* first, const char* second) {
    FailingJob job;
    job.fail({"a", first});
    job.fail({"a", second});
    return job.avoided();
  };
  EXPECT_THAT(after("GPU-a1", "GPU-A1"), ElementsAre("a/GPU-a1"));
  EXPECT_THAT(after("GPU-a1", "GPU-a2"), ElementsAre("a"));
  EXPECT_THAT(after("", "GPU-a2"), ElementsAre("a"));
  EXPECT_THAT(after("GPU-a1') || true", "GPU-a1') || true"), ElementsAre("a"));
}

TEST(BadNodes, APodsOwnFailureCountsAndADisruptionNeitherCountsNorEndsTheRun) {
  using enum Failure::Kind;
  FailingJob job;
  job.fail({"a"});
  const BadNodes before = job.bad;
  for (const Failure::Kind kind : {kNodeLost, kEvicted, kPodDeleted, kSlowStart, kInvalid})
    job.lose_pod("a", kind);
  EXPECT_EQ(job.bad, before);
  job.lose_pod("a", kSidecarFailed);
  EXPECT_THAT(job.avoided(), ElementsAre("a"));
}

TEST(BadNodes, AFailureThatIsAlikeEverywhereLeavesOnlyUnhealthyGpusAvoided) {
  FailingJob job;
  job.fail_twice({"a"});
  job.break_gpu("b", "GPU 1 (GPU-b1) reported Xid 79");
  job.fail({"a"}, true);
  job.fail({"a"}, true);
  job.fail({"a"});
  EXPECT_THAT(job.avoided(), ElementsAre("b/GPU-b1 unhealthy"));
}

TEST(BadNodes, NoneIsAvoidedWhileEveryNodeHasBeenBlamedRecently) {
  FailingJob job;
  job.fail_twice({"a"});
  job.fail_twice({"b"});
  EXPECT_THAT(job.avoided(), ElementsAre("a", "b"));
  job.fail_twice({"c"});
  job.fail_twice({"a"});
  EXPECT_THAT(job.avoided(), IsEmpty());
  for (size_t i = 0; i < BadNodes::kMaxRecentBlame; ++i) job.fail({"c"});
  EXPECT_THAT(job.avoided(), ElementsAre("c"));
}

TEST(BadNodes, AJobOnOneNodeAvoidsItUntilItFailsOnAnotherToo) {
  FailingJob job("[{gpuCount: 2}]");
  job.nodes = {"a"};
  job.fail_twice({"a"});
  EXPECT_THAT(job.avoided(), ElementsAre("a"));
  job.nodes = {"b", ""};
  job.fail({"b"});
  EXPECT_THAT(job.avoided(), IsEmpty());
}

TEST(BadNodes, AnUnhealthyGpuIsAvoidedAtOnce) {
  const std::string uuid = "GPU-5f1c9a2e-7b3d-4c8a-9e61-0d2b7f4a8c35";
  FailingJob job;
  for (int i = 0; i < 2; ++i) job.break_gpu("a", cat("GPU 2 (", uuid, ") reported Xid 79"));
  job.break_gpu("b", "NVML does not answer");
  EXPECT_THAT(job.avoided(), ElementsAre(cat("a/", uuid, " unhealthy"), "b unhealthy"));
  EXPECT_THAT(job.message(), AllOf(HasSubstr("do not get this GPU"), HasSubstr("Xid 79")));
  EXPECT_THAT(job.bad.avoided[1].message,
              HasSubstr("a GPU of node b is unhealthy: later GPU pods do not go"));
}

TEST(BadNodes, TheMessageSaysWhichWorkerHasNoChoice) {
  using enum GpuAllocation;
  const auto message = [](const std::string& worker, const char* gpu, GpuAllocation allocation = kDra) {
    FailingJob job(cat("[{cpuRanks: 1}, ", worker, ']'), allocation);
    job.fail_twice({"a", gpu});
    return job.message();
  };
  const auto has_choice = Not(HasSubstr("no choice"));
  EXPECT_THAT(message("{node: a, cpuRanks: 1}", ""),
              HasSubstr("spec.workers[1] names its node and so has no choice"));
  EXPECT_THAT(message("{node: b, cpuRanks: 1}", ""), has_choice);
  EXPECT_THAT(message("{node: a, gpus: [1]}", "GPU-a1"), HasSubstr("spec.workers[1] names its GPUs"));
  EXPECT_THAT(message("{node: a, gpus: [1]}", "GPU-a2"), has_choice);
  EXPECT_THAT(message("{node: a, gpuCount: 1}", "GPU-a1"), has_choice);
  EXPECT_THAT(message("{node: a, gpuCount: 1}", "GPU-a1", kDevicePlugin), HasSubstr("names its node"));
}

TEST(BadNodes, AJobUnderRecreateRecordsNothing) {
  FailingJob job;
  job.resolved.job.restarts_in_place = false;
  job.fail_twice({"a"});
  job.lose_pod("a", Failure::Kind::kPodFailed);
  job.break_gpu("a", "GPU-a1");
  EXPECT_EQ(job.bad, BadNodes());
}

TEST(BadNodes, TheRecordIsBoundedAndKeepsUnhealthyGpusLongest) {
  FailingJob job;
  job.break_gpu("a", "GPU-a1 " + std::string(100'000, '\xff'));
  for (int node = 0; node < 100; ++node) job.fail_twice({cat("node-", node)});
  EXPECT_EQ(job.bad.avoided.size(), BadNodes::kMaxAvoided);
  EXPECT_EQ(job.avoided().front(), "a/GPU-a1 unhealthy");
  EXPECT_EQ(job.avoided().back(), "node-99");
  const std::string stored = write_bad_nodes(job.bad).dump();
  EXPECT_LT(stored.size(), 8000);
  EXPECT_EQ(read_bad_nodes(Json::parse(stored)), job.bad);
}

TEST(BadNodes, ReadingAnEditedStatusDropsWhatIsMalformed) {
  EXPECT_EQ(read_bad_nodes(Json()), BadNodes());
  EXPECT_EQ(read_bad_nodes(yaml("{avoided: [3, {uuid: GPU-a1}], lastAttempt: x}")), BadNodes());
  EXPECT_THAT(read_bad_nodes(yaml("avoided: [{node: a, uuid: \"GPU-1']\", reason: GpuUnhealthy}]")).avoided,
              ElementsAre(Avoided{{"a"}, Avoided::Reason::kGpuUnhealthy}));
}

TEST(BadNodes, EachChangeMakesOneEvent) {
  FailingJob job;
  job.fail_twice({"a"});
  const BadNodes avoiding = job.bad;
  const std::vector<BadNodeChange> began = changes_between({}, avoiding);
  ASSERT_EQ(began.size(), 1);
  EXPECT_TRUE(began[0].is_warning);
  EXPECT_EQ(began[0].message, job.message());

  job.fail({"a"});
  EXPECT_THAT(changes_between(avoiding, job.bad), IsEmpty());

  job.fail({"a"}, true);
  const std::vector<BadNodeChange> ended = changes_between(avoiding, job.bad);
  ASSERT_EQ(ended.size(), 1);
  EXPECT_FALSE(ended[0].is_warning);
  EXPECT_THAT(ended[0].message, HasSubstr("node a is no longer avoided: every node fails"));
}

}  // namespace
}  // namespace gradkeel::control
