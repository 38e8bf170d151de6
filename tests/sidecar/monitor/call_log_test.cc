#include <thread>

#include "sidecar/monitor/process_log_reader.h"
#include "support/errors.h"
#include "support/logged_rank.h"

namespace gradkeel {
namespace {

constexpr int kWorld = 2000;
constexpr Signature kOnGpu{.on_gpu = 1};

class CallLogTest : public testing::Test {
 protected:
  std::vector<ObservedWait> read() { return reader.read(report, now); }
  uint64_t calls_among(const std::vector<int>& members) { return report.calls[digest_of(members)]; }
  CallReport last() const { return report.last.value_or(CallReport{}); }

  LoggedRank rank{kWorld};
  RankReport report;
  CallLogReader reader{rank.log, 0, report};
  Clock::time_point now;
};

TEST_F(CallLogTest, ShowsACallFromWhenItStartsUntilItFinishes) {
  const Signature reduce{.bytes = 16, .root = 1, .op = Op::kReduce, .type = DType::kInt32};
  rank.post({1999, 0, 64}, reduce, 5s);
  EXPECT_TRUE(read().empty());
  EXPECT_FALSE(report.last);

  ++rank.progress.calls_taken;
  const std::vector<ObservedWait> waits = read();
  ASSERT_EQ(waits.size(), 1);
  EXPECT_EQ(waits[0].wait.call.signature, reduce);
  EXPECT_EQ(waits[0].wait.call.members.list(), (std::vector{0, 64, 1999}));
  EXPECT_EQ(waits[0].wait.timeout, 5s);
  EXPECT_TRUE(report.in_call);

  rank.finish();
  EXPECT_TRUE(read().empty());
  EXPECT_FALSE(report.in_call);
  EXPECT_EQ(last().signature, reduce);
}

TEST_F(CallLogTest, ACallThatIsQueuedBehindAnotherIsNotCounted) {
  rank.start({0, 1});
  rank.post({0, 1});
  read();
  EXPECT_EQ(calls_among({0, 1}), 1);
}

TEST_F(CallLogTest, LosesNoCountWhenTheRingGoesRoundBetweenReadings) {
  rank.start({0, 1});
  for (size_t call = 0; call < 3 * CallLog::kCalls; ++call) rank.start({0, 2});
  read();
  EXPECT_EQ(calls_among({0, 1}), 1);
  EXPECT_EQ(calls_among({0, 2}), 3 * CallLog::kCalls);
  EXPECT_EQ(last().id.number, 3 * CallLog::kCalls - 1);
}

TEST_F(CallLogTest, FollowsMoreGroupsThanItHasEntries) {
  for (uint64_t round = 1; round <= 2; ++round) {
    for (int other = 1; other <= static_cast<int>(CallLog::kGroups) + 10; ++other) {
      rank.start({0, other});
      rank.finish();
      if (other % 100 != 1) continue;
      read();
      ASSERT_EQ(last().members.list(), (std::vector{0, other}));
      ASSERT_EQ(calls_among({0, other}), round);
    }
  }
}

TEST_F(CallLogTest, AReportDoesNotGrowWithEveryGroupThatARankHasEverUsed) {
  ProcessLogReader process(rank.log, 0, report);
  rank.start({0});
  for (int group = 0; group < 10'000; ++group) {
    rank.start({0, 1 + group % 100, 101 + group / 100});
    if (group % 100 == 0) process.read(report, now);
  }
  EXPECT_LT(report.calls.size(), 3 * CallLog::kGroups);
  rank.start({0});
  process.read(report, now);
  EXPECT_EQ(calls_among({0}), 2);
}

TEST_F(CallLogTest, ARanksNextProcessCountsOnFromTheLast) {
  rank.start({0, 1});
  read();
  LoggedRank next(kWorld);
  next.start({0, 1});
  CallLogReader(next.log, 0, report).read(report, now);
  EXPECT_EQ(calls_among({0, 1}), 2);
  EXPECT_EQ(last().id.number, 1);
}

TEST_F(CallLogTest, ARankThatIsAheadOfItsGpuWaitsInItsOldestAndItsLatestCall) {
  const auto numbers = [&] {
    std::vector<uint64_t> all;
    for (const ObservedWait& wait : read()) all.push_back(wait.wait.call.id.number);
    return all;
  };
  for (int call = 0; call < 4; ++call) rank.start({0, 1}, kOnGpu);
  EXPECT_THAT(numbers(), testing::ElementsAre(0, 3));
  EXPECT_TRUE(report.stream_behind);
  rank.progress.gpu_steps_staged = 4;
  rank.progress.gpu_steps_done = 2;
  EXPECT_THAT(numbers(), testing::ElementsAre(2, 3));
  EXPECT_FALSE(report.stream_behind);
  rank.progress.gpu_steps_done = 4;
  EXPECT_THAT(numbers(), testing::IsEmpty());
}

TEST_F(CallLogTest, AReceiveWhoseEntryIsHalfWrittenStaysAsItWas) {
  CallLogWriter::WaitCursor cursor;
  rank.writer.confirm_wait(cursor, {.tag = 7}, std::array{3}, now);
  const ObservedWait::Key key = read().at(0).key;
  auto& entry = rank.log.tables().waits[cursor.entry];
  ++reinterpret_cast<std::atomic<uint64_t>&>(entry);  // its version, as a writer leaves it midway
  ASSERT_FALSE(entry.load());
  EXPECT_EQ(read().at(0).key, key);
}

TEST_F(CallLogTest, AReceiveLastsUntilItEndsOrIsNoLongerConfirmed) {
  CallLogWriter::WaitCursor cursor;
  const auto confirm = [&] { rank.writer.confirm_wait(cursor, {.tag = 7}, std::array{3}, now); };
  confirm();
  EXPECT_EQ(read().at(0).wait.tag, 7);
  EXPECT_EQ(report.peer, 3);
  now += CallLog::kWaitExpiry;
  EXPECT_FALSE(read().at(0).is_confirmed);
  now += 1ms;
  EXPECT_TRUE(read().empty());
  confirm();
  EXPECT_TRUE(read().at(0).is_confirmed);
  rank.writer.end_wait(cursor);
  EXPECT_TRUE(read().empty());
  EXPECT_EQ(report.peer, -1);
}

TEST_F(CallLogTest, NoReadingMixesTwoCallsWhileTheRankWrites) {
  constexpr uint64_t kCalls = 50'000;
  const std::jthread writer([&] {
    for (uint64_t call = 0; call < kCalls; ++call) {
      const int other = 1 + static_cast<int>(call % (kWorld - 1));
      rank.start({0, other}, {.bytes = call, .root = other});
      rank.finish();
    }
  });
  while (last().signature.bytes < kCalls - 1) {
    read();
    if (!report.last) continue;
    const CallReport call = last();
    ASSERT_EQ(call.signature.root, 1 + call.signature.bytes % (kWorld - 1));
    ASSERT_EQ(call.members.list(), (std::vector{0, call.signature.root}));
    ASSERT_EQ(call.id.number, call.signature.bytes / (kWorld - 1));
  }
}

}  // namespace
}  // namespace gradkeel
