#include <gmock/gmock.h>

#include <atomic>
#include <csignal>
#include <future>

#include "common/http/http.h"
#include "common/text/text.h"
#include "operator/controller/gpu_discovery.h"
#include "operator/controller/sidecar_questions.h"

namespace gradkeel::control {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

Pod pod_behind(const http::Server& sidecar) {
  Pod pod{{{"pod", "uid", "team/job"}}};
  pod.sidecar_address = "127.0.0.1";
  pod.metrics_port = sidecar.port();
  return pod;
}

TEST(SidecarPoller, KeepsTheFirstMessageOfADelayUntilItEnds) {
  std::atomic<int> asked = 0;
  std::atomic<bool> late = true;
  std::signal(SIGPIPE, SIG_IGN);
  const auto answer = [&] {
    return late ? http::Response{503, cat("rank 1, for ", ++asked, " s", std::string(1 << 20, ' '))}
                : http::Response{200, ""};
  };
  const http::Server sidecar("127.0.0.1", 0, {{"/late", answer}});
  std::atomic<int> changes = 0;
  SidecarPoller poller(training_question(4ms), [&](const std::string&) { ++changes; });
  const Pod pod = pod_behind(sidecar);
  poller.watch(pod);
  while (asked < 3) std::this_thread::sleep_for(1ms);
  EXPECT_EQ(poller.watch(pod).late_ranks, "rank 1, for 1 s");
  EXPECT_EQ(changes, 1);
  late = false;
  while (changes < 2) std::this_thread::sleep_for(1ms);
  EXPECT_EQ(poller.watch(pod).late_ranks, std::nullopt);
}

TEST(SidecarPoller, FollowsEachStepButQueuesTheJobOnlyForTheFirst) {
  std::atomic<int64_t> step = 0;
  const auto late = [] { return http::Response{200, ""}; };
  const auto progress = [&] {
    const int64_t next = step++;
    return next < 3 ? http::Response{404, "not yet"} : http::Response{200, to_document(Progress{next})};
  };
  const http::Server sidecar("127.0.0.1", 0, {{"/late", late}, {kProgressPath, progress}});
  std::atomic<int> changes = 0;
  SidecarPoller poller(training_question(4ms), [&](const std::string&) { ++changes; });
  const Pod pod = pod_behind(sidecar);
  while (poller.watch(pod).progress.value_or(Progress()).step < 8) std::this_thread::sleep_for(1ms);
  EXPECT_EQ(changes, 1);
  EXPECT_TRUE(poller.known(pod.owner_key).progress);
  poller.forget(pod.owner_key);
  EXPECT_EQ(poller.known(pod.owner_key), TrainingObservation());
}

TEST(SidecarPoller, TellsACoordinatorThatIsCutOffFromOneThatMakesNoSense) {
  const RestartStatus running{RestartStatus::Phase::kRunning, 1, 4, 1};
  std::atomic<bool> garbled = false;
  const auto answer = [&] { return http::Response{200, garbled ? "{" : to_document(running)}; };
  std::unique_ptr<const http::Server> first(new http::Server("127.0.0.1", 0, {{kRestartStatusPath, answer}}));
  std::atomic<int> seconds_answer = kFollowingStatus;
  std::atomic<int> asked = 0;
  const auto follow = [&] {
    ++asked;
    return http::Response{seconds_answer, ""};
  };
  const http::Server second("127.0.0.1", 0, {{kRestartStatusPath, follow}});
  const Pod coordinator = pod_behind(*first);
  const Pod other = pod_behind(second);
  SidecarPoller poller(coordinator_question(6ms), [](const std::string&) {});
  const auto wait_for = [&](const CoordinatorObservation& expected) {
    while (poller.watch(coordinator, &other) != expected) std::this_thread::sleep_for(1ms);
  };
  wait_for({running});
  garbled = true;
  wait_for({.is_silent = true});
  first.reset();
  while (asked < 2) std::this_thread::sleep_for(1ms);
  EXPECT_FALSE(poller.watch(coordinator, &other).is_cut_off) << "the others still hear it";
  seconds_answer = 404;
  wait_for({.is_silent = true, .is_cut_off = true});
  Pod next = other;
  next.uid = "another";
  EXPECT_EQ(poller.watch(next, nullptr), CoordinatorObservation())
      << "nothing of the last pod's carries over";
}

TEST(GpuDiscovery, TakesTheRanksInOrderWhereTheyMayChange) {
  const auto answer = [] {
    return http::Response{200, R"({"gpus": [{"rank": 7, "uuid": "GPU-b"}, {"rank": 6, "uuid": "GPU-a"}]})"};
  };
  const http::Server sidecar("127.0.0.1", 0, {{"/gpus", answer}});
  std::promise<void> answered;
  GpuDiscovery discovery([&](const std::string&) { answered.set_value(); });
  discovery.ask(pod_behind(sidecar), std::nullopt, 2);
  answered.get_future().get();
  EXPECT_THAT(discovery.answer(pod_behind(sidecar)),
              ElementsAre(Gpu{std::nullopt, "GPU-a"}, Gpu{std::nullopt, "GPU-b"}));
}

TEST(GpuDiscovery, AsksAgainUntilTheAnswerIsForThePodsRanks) {
  std::atomic<int> asked = 0;
  const auto answer = [&] {
    return http::Response{
        200, ++asked == 1
                 ? R"({"gpus": [{"rank": 0, "uuid": "GPU-f"}]})"
                 : R"({"gpus": [{"rank": 4, "uuid": "GPU-b"}, {"rank": 3, "uuid": "GPU-a", "index": 6}]})"};
  };
  const http::Server sidecar("127.0.0.1", 0, {{"/gpus", answer}});
  std::promise<std::string> answered;
  GpuDiscovery discovery([&](const std::string& key) { answered.set_value(key); });
  const Pod pod = pod_behind(sidecar);
  discovery.ask(pod, 3, 2);
  EXPECT_EQ(answered.get_future().get(), "team/job");
  EXPECT_THAT(discovery.answer(pod), ElementsAre(Gpu{6, "GPU-a"}, Gpu{std::nullopt, "GPU-b"}));
  discovery.keep_only("team/job", {});
  EXPECT_THAT(discovery.answer(pod), IsEmpty());
}

}  // namespace
}  // namespace gradkeel::control
