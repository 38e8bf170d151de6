#include "support/job_in_process.h"

namespace gradkeel {
namespace {

using Ints = std::vector<int32_t>;

Pending send(const TestGroup& group, int to, Ints& data, int tag = 0) {
  return group.start({.op = GRADKEEL_SEND, .type = GRADKEEL_INT32, .peer = to, .tag = tag}, {buffer(data)});
}

Pending receive(const TestGroup& group, int from, Ints& data, int tag = 0) {
  return group.start({.op = GRADKEEL_RECV, .type = GRADKEEL_INT32, .peer = from, .tag = tag}, {},
                     {buffer(data)});
}

// Two ranks in one pod, and in two.
class Transfer : public testing::TestWithParam<JobShape> {
 protected:
  JobInProcess job{GetParam()};
  TestRank a = job.connect(0);
  TestRank b = job.connect(1);
};
INSTANTIATE_TEST_SUITE_P(, Transfer,
                         testing::Values(JobShape{"2"}, JobShape{"1,1"},
                                         JobShape{.layout = "1,1", .links = {.encryption = Encryption::kTls}},
                                         JobShape{"2", Ranks::kOnGpus}, JobShape{"1,1", Ranks::kOnGpus}),
                         shape_name);

TEST_P(Transfer, BothSidesMayReceiveFirst) {
  for (const size_t count : {size_t{0}, size_t{1}, 3 * kSlotBytes + 1}) {
    Ints from_a(count);
    for (size_t i = 0; i < count; ++i) from_a[i] = static_cast<int32_t>(i);
    Ints from_b(count, 7);
    Ints at_a(count);
    Ints at_b(count);
    for (const Pending& work : {receive(a.world, 1, at_a), receive(b.world, 0, at_b),
                                send(a.world, 1, from_a), send(b.world, 0, from_b)}) {
      EXPECT_EQ(work.wait(), "ok");
    }
    EXPECT_TRUE(at_a == from_b && at_b == from_a) << count;
  }
}

TEST_P(Transfer, UnmatchedOnesBlockNothingAndMatchInOrder) {
  std::deque<Ints> data;
  std::deque<Pending> sends;
  for (int i = 0; i < 300; ++i) sends.push_back(send(a.world, 1, data.emplace_back(1, i), 1));
  Ints urgent{42};
  Ints got{0};
  const Pending other_tag = send(a.world, 1, urgent, 2);
  ASSERT_EQ(receive(b.world, 0, got, 2).wait(), "ok");
  EXPECT_EQ(got, urgent);
  const Pending barrier = a.world.start({.op = GRADKEEL_BARRIER});
  EXPECT_EQ(b.world.barrier(), "ok");
  EXPECT_EQ(sends.front().wait(0), "pending");
  for (int i = 0; i < 300; ++i) {
    ASSERT_EQ(receive(b.world, 0, got, 1).wait(), "ok");
    ASSERT_EQ(got[0], i);
  }
  for (const Pending& work : {sends.back(), other_tag, barrier}) EXPECT_EQ(work.wait(), "ok");
}

TEST_P(Transfer, AReceiveFromAnySourceKeepsToItsGroupAndLearnsTheSender) {
  Ints on_world{1};
  Ints on_reversed{2};
  Ints got{0};
  const Pending first = send(a.world, 1, on_world);
  const Pending second = send(a.group("reversed", {1, 0}), 0, on_reversed);
  const Pending any = receive(b.group("reversed", {1, 0}), GRADKEEL_ANY_SOURCE, got);
  ASSERT_EQ(any.wait(), "ok");
  EXPECT_EQ(got, on_reversed);
  EXPECT_EQ(any.source(), 1);
  ASSERT_EQ(receive(b.world, 0, got).wait(), "ok");
  for (const Pending& work : {first, second}) EXPECT_EQ(work.wait(), "ok");
}

TEST_P(Transfer, ASendWaitsForARankThatHasYetToConnect) {
  const JobInProcess late(GetParam().layout, GetParam().kind);
  const TestRank early = late.connect(0);
  Ints data{5};
  Ints got{0};
  const Pending sent = send(early.world, 1, data);
  EXPECT_EQ(sent.wait(20), "pending");
  EXPECT_EQ(receive(late.connect(1).world, 0, got).wait(), "ok");
  EXPECT_EQ(sent.wait(), "ok");
  EXPECT_EQ(got, data);
}

TEST_P(Transfer, ADifferentSizeFailsBothSides) {
  Ints three(3, 1);
  Ints two(2, 9);
  for (const Pending& work : {send(a.world, 1, three), receive(b.world, 0, two)}) {
    EXPECT_THAT(work.wait(),
                testing::ContainsRegex("rank 0 sends 3 x int32.* with tag 0, but rank 1 receives 2 x int32"));
  }
  EXPECT_EQ(two, Ints(2, 9));
}

TEST_P(Transfer, TheGroupsTimeoutApplies) {
  Ints data{0};
  EXPECT_THAT(receive(a.group("short", {}, 20), 1, data, 5).wait(),
              testing::StartsWith("rank 0 timed out after 20 ms receiving from rank 1 with tag 5\n"));
}

}  // namespace
}  // namespace gradkeel
