// Groups that are used at the same time, and groups that fail alone. The random tests are seeded by their
// parameters.

#include <filesystem>
#include <latch>
#include <random>

#include "support/eventually.h"
#include "support/job_in_process.h"

namespace gradkeel {
namespace {

using Ints = std::vector<int32_t>;

constexpr int64_t kHalfAnHourMs = 1'800'000;
constexpr size_t kSeveralSteps = kSlotBytes / sizeof(int32_t) + 5;

TestGroup independent(const TestRank& me, const std::string& name, const std::vector<int>& ranks = {},
                      int64_t timeout_ms = kHalfAnHourMs) {
  TestGroup group = me.group(name.c_str(), ranks, timeout_ms);
  gradkeel_group_set_independent(group.handle.get());
  return group;
}

Pending start_sum(const TestGroup& group, Ints& values) {
  return group.start({.op = GRADKEEL_ALLREDUCE, .type = GRADKEEL_INT32}, {buffer(values)}, {buffer(values)});
}

void expect_sum_of_ones(const TestGroup& group, size_t count, int ranks) {
  Ints values(count, 1);
  EXPECT_EQ(group.sum(values), "ok");
  EXPECT_TRUE(values == Ints(count, ranks));
}

class IndependentGroups : public testing::TestWithParam<const char*> {
 protected:
  JobInProcess job{GetParam()};
};
INSTANTIATE_TEST_SUITE_P(, IndependentGroups, testing::Values("3", "2,1", "1x3"));

TEST_P(IndependentGroups, AThreadsCallOvertakesAnotherThreadsThatWaits) {
  job.on_each_rank([](const TestRank& me) {
    const std::array groups{me.group("a", {}), me.group("b", {})};
    Ints first(kSeveralSteps, 1);
    const Pending waiting = start_sum(groups[me.rank % 2], first);
    std::jthread([&] { expect_sum_of_ones(groups[1 - me.rank % 2], kSeveralSteps, 3); }).join();
    EXPECT_EQ(waiting.wait(), "ok");
    EXPECT_TRUE(first == Ints(kSeveralSteps, 3));
  });
}

TEST_P(IndependentGroups, OneThreadMayStartThemInAnyOrder) {
  job.on_each_rank([](const TestRank& me) {
    std::vector<int> order{0, 1, 2, 3, 4};
    std::ranges::shuffle(order, std::mt19937(me.rank));
    std::deque<Ints> values;
    std::deque<Pending> sums;
    for (const int number : order)
      sums.push_back(start_sum(independent(me, cat(number)), values.emplace_back(kSeveralSteps, number)));
    for (size_t index = 0; index < order.size(); ++index) {
      EXPECT_EQ(sums[index].wait(), "ok");
      EXPECT_TRUE(values[index] == Ints(kSeveralSteps, 3 * order[index]));
    }
  });
}

// A group's calls are drawn alike on all its ranks. How and when each rank makes them is drawn by that rank.
TEST_P(IndependentGroups, ThreadsWithRandomCallsGetTheRightSums) {
  const std::vector<std::vector<int>> member_lists{{0, 1, 2}, {0, 1, 2}, {2, 0}, {1, 0}};
  job.on_each_rank([&](const TestRank& me) {
    std::deque<std::jthread> threads;
    for (size_t number = 0; number < member_lists.size(); ++number) {
      const std::vector<int>& members = member_lists[number];
      if (std::ranges::count(members, me.rank) == 0) continue;
      threads.emplace_back([&, number] {
        const TestGroup group = me.group(cat(number).c_str(), members);
        std::mt19937 shared(number);
        std::mt19937 own(100 + 10 * number + me.rank);
        std::deque<std::tuple<Ints, int32_t, std::optional<Pending>>> unfinished;
        for (int call = 0; call < 60; ++call) {
          const size_t count = std::array<size_t, 4>{0, 1, 1000, 3 * kSeveralSteps}[shared() % 4];
          const auto value = static_cast<int32_t>(shared() % 1000);
          auto& [values, sum, pending] =
              unfinished.emplace_back(Ints(count, value + me.rank), 0, std::nullopt);
          for (const int rank : members) sum += value + rank;
          pending = start_sum(group, values);
          if (own() % 4 == 0) std::this_thread::sleep_for(std::chrono::microseconds(own() % 500));
          if (own() % 3 == 0 && call < 59) continue;
          for (; !unfinished.empty(); unfinished.pop_front()) {
            const auto& [result, expected, work] = unfinished.front();
            ASSERT_EQ(work->wait(), "ok");
            ASSERT_TRUE(result == Ints(result.size(), expected)) << "group " << number << ", call " << call;
          }
        }
      });
    }
  });
}

TEST_P(IndependentGroups, CallsOnTheSameMemoryKeepTheirOrder) {
  job.on_each_rank([](const TestRank& me) {
    const std::array groups{independent(me, "a"), independent(me, "b")};
    Ints values(2 * kSeveralSteps, 1);
    std::deque<Pending> sums;
    for (size_t call = 0; call < 4; ++call) sums.push_back(start_sum(groups[call % 2], values));
    EXPECT_EQ(sums.back().wait(), "ok");
    EXPECT_TRUE(values == Ints(values.size(), 81));
  });
}

TEST_P(IndependentGroups, WithoutTheSettingAThreadsCallsEndInTheOrderSubmitted) {
  const std::array ranks{job.connect(0), job.connect(1)};
  const Pending first = ranks[0].group("pair", {0, 1}).start({.op = GRADKEEL_BARRIER});
  const Pending second = ranks[0].group("alone", {0}).start({.op = GRADKEEL_BARRIER});
  EXPECT_EQ(independent(ranks[0], "free", {0}).barrier(), "ok");
  EXPECT_EQ(second.wait(20), "pending");
  EXPECT_EQ(ranks[1].group("pair", {0, 1}).barrier(), "ok");
  EXPECT_EQ(second.wait(), "ok");
  EXPECT_EQ(first.wait(0), "ok");
}

TEST_P(IndependentGroups, ATimeoutFailsItsGroupOnEveryRankAndNoOther) {
  std::latch timed_out(2);
  job.on_each_rank([&](const TestRank& me) {
    const TestGroup failing = independent(me, "failing", {}, 50);
    Ints values(kSeveralSteps, 1);
    if (me.rank < 2) {
      // Only rank 0 keeps the timeout, once the other is there too.
      gradkeel_group_set_timeout(failing.handle.get(), kHalfAnHourMs);
      Ints unsent{1};
      const Pending send =
          failing.start({.op = GRADKEEL_SEND, .type = GRADKEEL_INT32, .peer = 2}, {buffer(unsent)});
      const TestGroup pair = independent(me, "pair", {0, 1});
      if (me.rank == 0) {
        EXPECT_EQ(pair.barrier(), "ok");
        gradkeel_group_set_timeout(failing.handle.get(), 50);
      }
      const std::array calls{start_sum(failing, values), failing.start({.op = GRADKEEL_BARRIER})};
      if (me.rank == 1) {
        EXPECT_EQ(pair.barrier(), "ok");
      }
      for (const Pending& work : {calls[0], calls[1], send}) EXPECT_THAT(work.wait(), HasSubstr("rank 2"));
      timed_out.count_down();
    }
    timed_out.wait();
    EXPECT_THAT(failing.sum(values), HasSubstr("allreduce #0 (65541 x int32, sum) timed out after 50 ms"));
    EXPECT_TRUE(values == Ints(kSeveralSteps, 1));
    for (const size_t count : {size_t{1}, 3 * kSeveralSteps}) expect_sum_of_ones(me.world, count, 3);
  });
}

// The timeout of 1 ms runs while rank 2 waits a random time, so it can come at any stage of the calls.
// Whichever way they end, a result that is given is right, and the world can be used.
TEST_P(IndependentGroups, ATimeoutThatRacesWithTheLateRankLeavesNothingBroken) {
  job.on_each_rank([](const TestRank& me) {
    std::mt19937 random(7);  // NOLINT(*-random-generator-seed): a test must repeat
    for (int round = 0; round < 4; ++round) {
      const TestGroup racing = independent(me, cat(round), {}, 1);
      const Milliseconds delay(100 + random() % 250);
      if (me.rank == 2) std::this_thread::sleep_for(delay);
      Ints values(8 * kSeveralSteps, 1);
      Ints sent(8 * kSeveralSteps, me.rank);
      Ints received(sent.size());
      const int before = (me.rank + 2) % 3;
      const Pending sum = start_sum(racing, values);
      const Pending send = racing.start(
          {.op = GRADKEEL_SEND, .type = GRADKEEL_INT32, .peer = (me.rank + 1) % 3}, {buffer(sent)});
      const Pending receive =
          racing.start({.op = GRADKEEL_RECV, .type = GRADKEEL_INT32, .peer = before}, {}, {buffer(received)});
      for (const Pending& work : {sum, send, receive})
        EXPECT_THAT(work.wait(), testing::AnyOf("ok", HasSubstr("timed out after 1 ms")));
      EXPECT_TRUE(sum.wait() != "ok" || values == Ints(values.size(), 3));
      EXPECT_TRUE(receive.wait() != "ok" || received == Ints(received.size(), before));

      expect_sum_of_ones(me.world, 2 * kSeveralSteps, 3);
      const Pending again = me.world.start(
          {.op = GRADKEEL_SEND, .type = GRADKEEL_INT32, .peer = (me.rank + 1) % 3}, {buffer(sent)});
      EXPECT_EQ(
          me.world.run({.op = GRADKEEL_RECV, .type = GRADKEEL_INT32, .peer = before}, {}, {buffer(received)}),
          "ok");
      EXPECT_EQ(again.wait(), "ok");
      EXPECT_TRUE(received == Ints(received.size(), before));
    }
  });
}

TEST_P(IndependentGroups, RanksThatCanDoNothingButWaitForEachOtherAreNamed) {
  job.on_each_rank([](const TestRank& me) {
    const TestGroup group = independent(me, me.rank == 1 ? "other" : "one");
    const gradkeel_call barrier{.size = sizeof(gradkeel_call), .op = GRADKEEL_BARRIER};
    gradkeel_work* work = nullptr;
    ASSERT_EQ(gradkeel_submit(group.handle.get(), &barrier, &work), GRADKEEL_OK);
    while (gradkeel_wait(work, 50) == GRADKEEL_PENDING) gradkeel_set_blocked(me.client.get(), &work, 1);
    EXPECT_THAT(
        gradkeel_last_error(),
        testing::ContainsRegex("would wait for each other for ever: .* on another group of ranks 0-2"));
    gradkeel_work_release(work);
  });
}

TEST(ManyGroups, ShareQueuesWhenMoreAreInUseThanThereAreRegions) {
  const JobInProcess job("2");
  const std::array ranks{job.connect(0), job.connect(1)};
  std::deque<Ints> values;
  std::deque<Pending> sums;
  for (const TestRank& me : ranks) {
    for (size_t group = 0; group < kMaxRegions + 10; ++group)
      sums.push_back(start_sum(independent(me, cat(group)), values.emplace_back(1, group)));
  }
  for (size_t index = 0; index < sums.size(); ++index) {
    ASSERT_EQ(sums[index].wait(), "ok");
    EXPECT_EQ(values[index][0], static_cast<int32_t>(2 * (index % (kMaxRegions + 10))));
  }
}

TEST(ManyGroups, ThatTimeOutLeakNoThread) {
  const JobInProcess job("2");
  const std::array ranks{job.connect(0), job.connect(1)};
  const auto threads = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
  };
  const auto time_out = [&](int round) {
    EXPECT_THAT(independent(ranks[0], cat(round), {}, 1).barrier(), HasSubstr("timed out"));
  };
  time_out(0);
  const auto before = threads();
  for (int round = 1; round < 5; ++round) time_out(round);
  EXPECT_TRUE(eventually([&] { return threads() <= before; }));
}

// A rank's client reads nothing while one of its threads waits for room to offer a send.
TEST(AnotherRegion, IsGivenToARankThatMustSendMoreBeforeItReads) {
  const JobInProcess job("1");
  const SidecarConnection connection = join_sidecar(job.socket(0), {.rank = 0});
  const Channel& channel = connection.channel;
  const auto fill_socket = [&] {
    const TransferMessage to_itself{.kind = TransferMessage::Kind::kOffer};
    const auto offer = [&] { return channel.send(MessageType::kTransfer, bytes_of(to_itself), -1, false); };
    for (int count = 0; count < 2000; ++count) {
      if (!eventually(offer)) return false;
    }
    return true;
  };
  ASSERT_TRUE(fill_socket());
  const Request request{Request::Kind::kOpenRegion, 1};
  channel.send(MessageType::kRequest, bytes_of(request));
  ASSERT_TRUE(fill_socket());
  Message message = channel.receive().value();
  while (message.type == MessageType::kTransfer) message = channel.receive().value();
  EXPECT_EQ(message.type, MessageType::kAnswer);
  EXPECT_GE(message.attachment.get(), 0);
}

TEST(GroupsOnGpus, AreNotHeldUpByAGroupOnTheHostNorFailedByItsTimeout) {
  JobInProcess("1,1", Ranks::kOnGpus).on_each_rank([](const TestRank& me) {
    const TestGroup on_gpu = independent(me, "gpu");
    const TestGroup on_host = independent(me, "host").as_given();
    EXPECT_EQ(on_gpu.barrier(), "ok");
    Ints values{1};
    std::optional<Pending> early;
    if (me.rank == 0) early = start_sum(on_host, values);
    expect_sum_of_ones(on_gpu, 100, 2);
    EXPECT_EQ((early ? *early : start_sum(on_host, values)).wait(), "ok");
    EXPECT_EQ(values[0], 2);
    if (me.rank == 0) {
      EXPECT_THAT(independent(me, "short", {}, 20).barrier(), HasSubstr("timed out"));
    }
    expect_sum_of_ones(on_gpu, 100, 2);
  });
}

TEST(GroupsOnGpus, InOppositeOrdersAreNamedAtOnce) {
  JobInProcess("2", Ranks::kOnGpus).on_each_rank([](const TestRank& me) {
    Ints values{1};
    EXPECT_THAT(independent(me, cat(me.rank)).sum(values), HasSubstr("would wait for each other for ever"));
  });
}

}  // namespace
}  // namespace gradkeel
