// What a server keeps and what it frees, when an attempt ends and when ranks release a group.

#include <filesystem>

#include "support/eventually.h"
#include "support/job_in_process.h"

namespace gradkeel {
namespace {

void expect_sum(const TestGroup& group, int ranks) {
  std::vector<int32_t> values(100, 1);
  EXPECT_EQ(group.sum(values), "ok");
  EXPECT_THAT(values, testing::Each(ranks));
}

void sum_on_each_rank(const JobInProcess& job) {
  job.on_each_rank([](const TestRank& me) { expect_sum(me.world, me.size); });
}

void restart(JobInProcess& job, int attempt) {
  for (int worker = 0; worker < job.ranks.workers(); ++worker) {
    Membership next = job.membership(worker);
    next.attempt = attempt;
    job.servers[worker]->restart(next);
  }
}

auto entries_in(const char* folder) { return std::distance(std::filesystem::directory_iterator(folder), {}); }

class Restart : public testing::TestWithParam<JobShape> {
 protected:
  JobInProcess job{GetParam()};
};
INSTANTIATE_TEST_SUITE_P(, Restart,
                         testing::Values(JobShape{"2"}, JobShape{"2,1"},
                                         JobShape{.layout = "2,1", .links = {.encryption = Encryption::kTls}},
                                         JobShape{"1,1", Ranks::kOnGpus}),
                         shape_name);

TEST_P(Restart, LeavesTheErrorBehindAndServesAtTheSameAddresses) {
  for (int attempt = 1; attempt <= 3; ++attempt) {
    job.on_each_rank([](const TestRank& me) {
      expect_sum(me.world, me.size);
      // In host memory: a failed call on a GPU leaves its stream blocked, and ranks may share a context here.
      std::vector<int32_t> values(1 + me.rank);
      EXPECT_THAT(me.world.as_given().sum(values), HasSubstr("ranks disagree"));
    });
    restart(job, attempt);
  }
  sum_on_each_rank(job);
}

TEST_P(Restart, EndsTheWaitsOfTheAttemptBefore) {
  {
    const TestRank waiting = job.connect(0);
    const Pending barrier = waiting.world.start({.op = GRADKEEL_BARRIER});
    restart(job, 1);
    EXPECT_EQ(barrier.wait(), "this attempt of the job has ended");
  }
  sum_on_each_rank(job);
}

TEST(Restarts, LeakNoThreadAndNoDescriptor) {
  JobInProcess job("2");
  const auto held = [] { return std::pair(entries_in("/proc/self/task"), entries_in("/proc/self/fd")); };
  sum_on_each_rank(job);
  restart(job, 1);
  const auto [threads, descriptors] = held();
  for (int attempt = 2; attempt < 20; ++attempt) {
    sum_on_each_rank(job);
    restart(job, attempt);
  }
  EXPECT_TRUE(eventually([&] { return held().first <= threads && held().second <= descriptors; }));
}

class Communicators : public testing::Test {
 protected:
  void SetUp() override {
    if (simulator() == nullptr) GTEST_SKIP() << "only the simulator counts communicators";
    job.emplace("2,1", Ranks::kOnGpus);
    for (int rank = 0; rank < 3; ++rank) ranks.push_back(job->connect(rank));
  }

  // A group of the same members for each rank.
  std::vector<TestGroup> make_groups(const char* name) const {
    std::vector<TestGroup> groups;
    groups.reserve(ranks.size());
    for (const TestRank& rank : ranks) groups.push_back(rank.group(name, {2, 1, 0}));
    return groups;
  }
  static void use(const std::vector<TestGroup>& groups) {
    std::deque<std::jthread> threads;
    for (const TestGroup& group : groups) threads.emplace_back([&] { expect_sum(group, 3); });
  }
  static bool fall_to(int count) {
    return eventually([&] { return simulator()->live_communicators() == count; });
  }

  std::optional<JobInProcess> job;
  std::deque<TestRank> ranks;
};

TEST_F(Communicators, AreFreedWhenTheRanksReleaseTheirGroup) {
  for (int round = 0; round < 5; ++round) {
    {
      const std::vector<TestGroup> groups = make_groups("g");
      use(groups);
      ASSERT_EQ(simulator()->live_communicators(), 3);
    }
    ASSERT_TRUE(fall_to(0));
  }
}

TEST_F(Communicators, AreFreedOnRequestAndTheHandlesStayValid) {
  const std::vector<TestGroup> groups = make_groups("g");
  for (int round = 0; round < 3; ++round) {
    use(groups);
    ASSERT_EQ(simulator()->live_communicators(), 3);
    for (const TestGroup& group : groups) gradkeel_group_free_resources(group.handle.get());
    ASSERT_TRUE(fall_to(0));
  }
}

TEST_F(Communicators, AreKeptForAnotherGroupOfTheSameMembers) {
  const std::vector<TestGroup> kept = make_groups("kept");
  use(kept);
  const size_t made = simulator()->records("communicator").size();
  ASSERT_GT(made, 0);
  use(make_groups("released"));
  use(kept);
  EXPECT_EQ(simulator()->records("communicator").size(), made);
}

TEST_F(Communicators, AreMadeAnewEverywhereIfOnePodHasFreedItsOwn) {
  std::vector<TestGroup> first = make_groups("first");
  use(first);
  first[2] = {};
  ASSERT_TRUE(fall_to(2));
  const std::vector<TestGroup> second = make_groups("second");
  use(second);
  EXPECT_TRUE(fall_to(3));
  use(second);
}

TEST_F(Communicators, AreFreedWhenTheRanksDisconnect) {
  use({ranks[0].world, ranks[1].world, ranks[2].world});
  ranks.clear();
  EXPECT_TRUE(fall_to(0));
}

TEST_F(Communicators, AreFreedWithTheirAttempt) {
  use({ranks[0].world, ranks[1].world, ranks[2].world});
  restart(*job, 1);
  EXPECT_EQ(simulator()->live_communicators(), 0);
}

}  // namespace
}  // namespace gradkeel
