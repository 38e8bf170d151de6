// Which ranks move when they outnumber the CPUs, and that a move leaves no trace.

#include "trainer/client/spread_ranks.h"

#include <gmock/gmock.h>
#include <sched.h>

#include <thread>
#include <vector>

namespace gradkeel::client {
namespace {

std::vector<int> after_the_moves(const std::vector<int>& of_ranks, const std::vector<int>& allowed) {
  std::vector<int> cpus = of_ranks;
  for (size_t rank = 0; rank < cpus.size(); ++rank)
    cpus[rank] = emptier_cpu(of_ranks, rank, allowed).value_or(of_ranks[rank]);
  return cpus;
}

TEST(SpreadingRanks, MovesAsFewAsLeaveNoCpuWithMoreThanItsShare) {
  EXPECT_THAT(after_the_moves({4, 7, 7, 7}, {4, 7}), testing::ElementsAre(4, 4, 7, 7));
  EXPECT_THAT(after_the_moves({0, 0, 0, 0, 0}, {0, 1, 2}), testing::ElementsAre(1, 2, 1, 0, 0));
  EXPECT_THAT(after_the_moves({0, 1, 1}, {0, 1}), testing::ElementsAre(0, 1, 1));
}

TEST(SpreadingRanks, LeavesItToTheKernelIfThereIsACpuForEachOrNoChoice) {
  EXPECT_THAT(after_the_moves({0, 0}, {0, 1}), testing::Each(0));
  EXPECT_THAT(after_the_moves({3, 3, 3}, {3}), testing::Each(3));
}

TEST(SpreadingRanks, KeepsTheThreadsAffinityWhetherItWasNarrowedOrNot) {
  const auto affinity_survives = [] {
    cpu_set_t before{};
    cpu_set_t after{};
    ::sched_getaffinity(0, sizeof before, &before);
    move_to_cpu(::sched_getcpu());
    ::sched_getaffinity(0, sizeof after, &after);
    return CPU_EQUAL(&before, &after) != 0;
  };
  std::jthread([&] {
    EXPECT_TRUE(affinity_survives());
    cpu_set_t one{};
    CPU_SET(::sched_getcpu(), &one);
    ASSERT_EQ(::sched_setaffinity(0, sizeof one, &one), 0);
    EXPECT_TRUE(affinity_survives());
  }).join();
}

}  // namespace
}  // namespace gradkeel::client
