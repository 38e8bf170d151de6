#include <sys/socket.h>

#include "support/job_in_process.h"

namespace gradkeel {
namespace {

using Ints = std::vector<int32_t>;

class Disagreement : public testing::TestWithParam<const char*> {
 protected:
  // Rank 1 makes the odd call; all must get the message, and keep their data.
  void expect(const gradkeel_call& odd_call, size_t odd_count, const std::string& message) {
    job.on_each_rank([&](const TestRank& me) {
      const bool odd = me.rank == 1;
      Ints data(odd ? odd_count : 4, me.rank + 1);
      const gradkeel_call call =
          odd ? odd_call : gradkeel_call{.op = GRADKEEL_REDUCE, .type = GRADKEEL_INT32};
      EXPECT_EQ(
          me.group("g", {}).run(call, {buffer(data)}, {buffer(data)}),
          "ranks disagree: ranks 0, 2 called reduce #0 (4 x int32, sum, root 0); rank 1 called " + message);
      EXPECT_EQ(data, Ints(data.size(), me.rank + 1));
      EXPECT_THAT(me.world.barrier(), HasSubstr("ranks disagree")) << "the first error sticks";
    });
  }

  JobInProcess job{GetParam()};
};
INSTANTIATE_TEST_SUITE_P(, Disagreement, testing::Values("3", "1,2", "1x3"));

TEST_P(Disagreement, OnTheCount) {
  expect({.op = GRADKEEL_REDUCE, .type = GRADKEEL_INT32}, 5, "reduce #0 (5 x int32, sum, root 0)");
}

TEST_P(Disagreement, OnTheType) {
  expect({.op = GRADKEEL_REDUCE, .type = GRADKEEL_FLOAT32}, 4, "reduce #0 (4 x float32, sum, root 0)");
}

TEST_P(Disagreement, OnTheOperation) { expect({.op = GRADKEEL_BARRIER}, 4, "barrier #0"); }

TEST_P(Disagreement, OnTheReductionAndRoot) {
  expect({.op = GRADKEEL_REDUCE, .type = GRADKEEL_INT32, .reduction = GRADKEEL_MAX, .peer = 2}, 4,
         "reduce #0 (4 x int32, max, root 2)");
}

TEST_P(Disagreement, OnAnAllToAllsSizesNamesThePair) {
  job.on_each_rank([&](const TestRank& me) {
    Ints one{1};
    Ints two{1, 1};
    Ints out(3);
    EXPECT_THAT(me.world.run({.op = GRADKEEL_ALLTOALL, .type = GRADKEEL_INT32},
                             {buffer(one), buffer(one), buffer(me.rank == 0 ? two : one)}, {buffer(out)}),
                HasSubstr("rank 0 sends 8 bytes to rank 2, which expects 4"));
    EXPECT_EQ(out, Ints(3));
  });
}

TEST(Absence, ATimeoutNamesWhoIsMissing) {
  for (const char* layout : {"3", "1x3"}) {
    EXPECT_THAT(JobInProcess(layout).connect(0).group("g", {}, 20).barrier(),
                testing::StartsWith("barrier #0 timed out after 20 ms waiting for ranks 1-2\n"));
  }
}

TEST(Absence, AWorkerThatNeverComesIsToldFromThoseBeyondIt) {
  JobInProcess job("1x4", Ranks::kOnCpus, {}, {}, {1});
  const TestRank last = job.connect(3);
  const TestRank third = job.connect(2);
  const Pending one = last.world.start({.op = GRADKEEL_BARRIER});
  const Pending other = third.world.start({.op = GRADKEEL_BARRIER});
  EXPECT_THAT(job.connect(0).group("world", {}, 1000).barrier(),
              HasSubstr("waiting for rank 1\nRank 1 has never been heard from"));
}

TEST(Absence, ALateRankIsAskedWhatItIsDoing) {
  const JobInProcess job("1,1");
  const TestRank late = job.connect(1);
  const std::jthread answerer([&] {
    while (gradkeel_await_inquiry(late.client.get()) == GRADKEEL_OK)
      gradkeel_answer_inquiry(late.client.get(), "reading");
  });
  EXPECT_THAT(job.connect(0).group("g", {}, 500).barrier(), HasSubstr("Stack of rank 1:\nreading\n"));
  gradkeel_abort(late.client.get(), "which ends the thread");
}

TEST(Absence, AWaitThatTimesOutLeavesTheWorkRunning) {
  const JobInProcess job("2");
  const TestRank first = job.connect(0);
  const Pending barrier = first.world.start({.flags = GRADKEEL_WILL_WAIT, .op = GRADKEEL_BARRIER});
  EXPECT_EQ(barrier.wait(10), "pending");
  EXPECT_EQ(job.connect(1).world.barrier(), "ok");
  EXPECT_EQ(barrier.wait(), "ok");
}

TEST(Absence, ARankThatHasExitedIsNotWaitedFor) {
  for (const char* layout : {"4", "1x4"}) {
    for (const int op : {GRADKEEL_BARRIER, GRADKEEL_SEND, GRADKEEL_RECV}) {
      const JobInProcess job(layout);
      job.connect(2);
      Ints data{0};
      EXPECT_THAT(job.connect(0).world.run({.op = op, .peer = 2}, {buffer(data)}, {buffer(data)}),
                  testing::StartsWith("rank 2 has exited, but rank 0 waits for it in "));
    }
  }
}

TEST(Absence, ARankThatEndsInACollectiveFailsOtherPods) {
  const JobInProcess job("1x4");
  const TestRank other_rank = job.connect(2);
  Ints data{0};
  const Pending waiting = other_rank.world.start({.op = GRADKEEL_RECV, .peer = 3}, {}, {buffer(data)});
  EXPECT_EQ(
      job.connect(0).group("pair", {0, 1}).start({.op = GRADKEEL_SEND, .peer = 1}, {buffer(data)}).wait(0),
      "pending");
  EXPECT_EQ(waiting.wait(), "rank 0 ended in the middle of an operation");
}

TEST(Absence, AStoppedSidecarFailsItsRanksAndThoseThatNeedIt) {
  JobInProcess job("1,1");
  const TestRank a = job.connect(0);
  const TestRank b = job.connect(1);
  const Pending barrier = a.world.start({.op = GRADKEEL_BARRIER});
  ASSERT_EQ(b.world.barrier(), "ok");
  ASSERT_EQ(barrier.wait(), "ok");
  job.servers[1].reset();
  EXPECT_EQ(b.world.barrier(), "the gradkeel sidecar was stopped");
  EXPECT_EQ(a.world.barrier(), "rank 1 has exited, but rank 0 waits for it in barrier #1");
}

TEST(Absence, AWorkerThatHasFinishedDisturbsNoOther) {
  JobInProcess job("1x3");
  job.on_each_rank([](const TestRank& me) { EXPECT_EQ(me.world.barrier(), "ok"); });
  job.servers[2].reset();
  const TestRank a = job.connect(0);
  const Pending barrier = a.group("rest", {0, 1}).start({.op = GRADKEEL_BARRIER});
  EXPECT_EQ(job.connect(1).group("rest", {0, 1}).barrier(), "ok");
  EXPECT_EQ(barrier.wait(), "ok");
}

TEST(Authentication, ARankHasOneProcessAndOneSidecar) {
  const JobInProcess job("1,1");
  const TestRank first = job.connect(0);
  EXPECT_THAT(error_of([&] { job.connect(0); }), HasSubstr("another process is already rank 0"));
  EXPECT_THAT(error_of([&] { TestRank(job.socket(0), 1); }),
              HasSubstr("rank 1 does not belong to worker 0 (rank 0)"));
  EXPECT_THAT(error_of([&] { join_sidecar(job.socket(0), {.version = 999}); }),
              HasSubstr("not the sidecar's version"));
}

TEST(Authentication, OutsidersAreRefusedAndDisturbNothing) {
  const JobInProcess job("1,1");
  std::deque<Fd> idle;
  for (int i = 0; i < 150; ++i) idle.push_back(connect_tcp(job.addresses[0], kNever));
  ::send(idle.back().get(), std::string(500, 'x').data(), 500, MSG_NOSIGNAL);
  Membership outsider = job.membership(1);
  outsider.secret = "a guess";
  AttemptFailure failure;
  EXPECT_THAT(error_of([&] { Transport(outsider, Fd(), failure).connect(0, kNever); }),
              HasSubstr("has a different secret"));
  job.on_each_rank([](const TestRank& me) { EXPECT_EQ(me.world.barrier(), "ok"); });
}

TEST(Authentication, AnOversizedFrameFromAWorkerIsRefusedUnread) {
  const JobInProcess job("1,1", Ranks::kOnCpus, {}, {}, {1});
  const Membership other = job.membership(1);
  const std::unique_ptr<ByteStream> stream =
      dial({other.secret, {stable_hash(other.job_id), stable_hash("1x2 "), 0, 1}, 2}, 0, job.addresses[0]);
  stream->write_some(std::array{as_bytes(std::string(FrameHeader::kBytes, '\xff'))});
  EXPECT_THAT(job.connect(0).world.barrier(), HasSubstr("it sent a frame of kind"));
}

TEST(BadCall, IsRefusedWithItsCauseAndHarmsNothing) {
  JobInProcess("2").on_each_rank([](const TestRank& me) {
    Ints three(3);
    Ints four(4);
    const auto refusal = [&](const gradkeel_call& call) {
      return me.world.run(call, {buffer(three)}, {buffer(four)});
    };
    EXPECT_EQ(refusal({.op = 99}), "there is no operation with the number 99");
    EXPECT_EQ(refusal({.op = GRADKEEL_ALLREDUCE}), "allreduce: sum has no meaning for bytes");
    EXPECT_THAT(refusal({.type = GRADKEEL_FLOAT32, .reduction = GRADKEEL_XOR}),
                HasSubstr("xor has no meaning for float32"));
    EXPECT_THAT(refusal({.type = GRADKEEL_INT32, .reduction = GRADKEEL_PREMUL_SUM, .factor = 0.5}),
                HasSubstr("whole factor"));
    EXPECT_THAT(refusal({.type = GRADKEEL_INT32}), HasSubstr("parts of 12 and 16 bytes"));
    EXPECT_THAT(refusal({.op = GRADKEEL_ALLTOALL, .type = GRADKEEL_INT32}),
                HasSubstr("not a whole number of int32"));
    EXPECT_THAT(refusal({.op = GRADKEEL_BROADCAST, .peer = 2}), HasSubstr("the root is 2"));
    EXPECT_THAT(refusal({.op = GRADKEEL_SEND, .peer = -1}), HasSubstr("the peer is -1"));
    EXPECT_THAT(error_of([&] { me.group("g", {0, 1, 0}); }), HasSubstr("names rank 0 twice"));
    EXPECT_THAT(error_of([&] { me.group("g", {1 - me.rank}); }), HasSubstr("not in"));
    EXPECT_EQ(me.world.sum(four), "ok");
  });
}

TEST(EarlierHeader, AProgramBuiltWithItStillWorks) {
  const JobInProcess job("1");
  const TestRank me = job.connect(0);
  // It ends after `factor`.
  const gradkeel_call barrier{.size = 64, .op = GRADKEEL_BARRIER};
  const Payload call(barrier.size);
  std::memcpy(call.data(), &barrier, call.size());
  gradkeel_work* work = nullptr;
  ASSERT_EQ(
      result_of(gradkeel_submit(me.world.handle.get(), reinterpret_cast<gradkeel_call*>(call.data()), &work)),
      "ok");
  EXPECT_EQ(result_of(gradkeel_wait(work, GRADKEEL_FOREVER)), "ok");
  gradkeel_work_release(work);
}

TEST(BadCall, WrittenStraightIntoSharedMemoryFailsTheJobNotTheSidecar) {
  const JobInProcess job("1");
  SidecarConnection connection = join_sidecar(job.socket(0), {.rank = 0});
  const Region region(1, std::move(connection.region));
  region.control().call.group_size = 1 << 30;
  ++region.control().calls_posted;
  region.control().for_sidecar.notify();
  EXPECT_THAT(connection.channel.receive().value().body, HasSubstr("rank 0 made an impossible call"));
}

}  // namespace
}  // namespace gradkeel
