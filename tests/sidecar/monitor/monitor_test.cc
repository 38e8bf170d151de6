// Monitors of whole jobs whose calls the sidecar serves, in virtual time.

#include "sidecar/monitor/monitor.h"

#include "support/errors.h"
#include "support/logged_rank.h"
#include "support/virtual_job.h"

namespace gradkeel {
namespace {

using Kind = Cause::Kind;
using testing::StartsWith;

const std::vector kAll{0, 1, 2};

class MonitorTest : public VirtualJob {
 protected:
  void connect(int rank) {
    Worker& worker = workers.at(rank);
    worker.monitor.ranks().launch();
    worker.monitor.ranks().connect(rank, {1, ranks_.at(rank).log, nullptr, [&] { return worker.is_frozen; }});
  }
  void start_job(const Timeouts& timeouts = {}) {
    make(timeouts);
    for (const int rank : kAll) connect(rank);
    run_for(1s);
  }
  LoggedRank& rank(int number) { return ranks_.at(number); }

 private:
  std::array<LoggedRank, 3> ranks_{LoggedRank(3), LoggedRank(3), LoggedRank(3)};
};

GRADKEEL_IN_BOTH_KINDS_OF_ATTEMPT(MonitorTest);

TEST_P(MonitorTest, AJobThatWaitsOnlyBrieflySendsNoReportAfterItsStart) {
  start_job({.hang = 1s});
  EXPECT_EQ(std::exchange(reports, 0), is_coordinated() ? 0 : 3);
  for (int step = 0; step < 2000; ++step) {
    for (const int number : kAll) rank(number).start(kAll);
    run_for(500ms);
    for (const int number : kAll) rank(number).finish();
  }
  EXPECT_EQ(reports, 0);
  EXPECT_FALSE(failure);
  for (const Worker& worker : workers) EXPECT_EQ(worker.all_launched, 1);
}

TEST_P(MonitorTest, ALateRankIsNamedByEveryWorkerUntilItComes) {
  start_job({.late = 60s});
  rank(0).start(kAll);
  rank(1).start(kAll);
  run_for(59s);
  EXPECT_EQ(workers[0].warning, "");
  EXPECT_EQ(workers[0].waiting, 59s - Monitor::kTickPeriod);
  run_for(3s);
  for (const Worker& worker : workers) {
    EXPECT_THAT(worker.warning,
                HasSubstr(" in barrier #0 for rank 2\nRank 2 is running, but has not made the call"));
    EXPECT_THAT(worker.warning,
                HasSubstr("Stack of rank 2:\nin load_batch\nLast output of rank 2:\nepoch 3"));
  }

  rank(2).start(kAll);
  for (const int number : kAll) rank(number).finish();
  run_for(1s);
  for (const Worker& worker : workers) EXPECT_EQ(worker.warning, "");
  EXPECT_EQ(workers[0].waiting, 0s);
  EXPECT_FALSE(failure);
}

TEST_P(MonitorTest, TheJobsTimeoutBlamesTheAbsentRankAndSoonStopsTheJob) {
  start_job({.hang = 30min});
  rank(0).start(kAll, {}, 1s);
  rank(2).start(kAll, {}, 1s);
  const Cause cause = expect_failure(30min, 30min + 2s);
  EXPECT_EQ(std::pair(cause.kind, cause.rank), std::pair(Kind::kHang, 1));
  EXPECT_THAT(cause.text, HasSubstr("waiting for rank 1\n"));
  run_for(1900ms);
  EXPECT_FALSE(is_stopped);
  run_for(200ms);
  EXPECT_TRUE(is_stopped);
}

TEST_P(MonitorTest, AScriptsOwnTimeoutFailsOnlyItsGroup) {
  start_job();
  rank(0).start({0, 1}, {}, 10s);
  run_for(9900ms);
  EXPECT_TRUE(failed_groups.empty());
  run_for(1h);
  ASSERT_EQ(failed_groups.size(), 1);
  EXPECT_EQ(failed_groups[0].group, digest_of(std::array{0, 1}));
  EXPECT_THAT(failed_groups[0].cause.text, StartsWith("barrier #0 timed out after 10 s waiting for rank 1"));
  EXPECT_FALSE(failure || is_stopped);
}

TEST_P(MonitorTest, AScriptsOwnTimeoutOnAGpuFailsTheJobButLeavesItTimeToAct) {
  start_job();
  rank(0).start({0, 1}, {.on_gpu = 1}, 10s);
  EXPECT_THAT(expect_failure(10s, 12s).text, HasSubstr("timed out after 10 s waiting for rank 1"));
  run_for(29s);
  EXPECT_FALSE(is_stopped);
  run_for(2s);
  EXPECT_TRUE(is_stopped);
}

TEST_P(MonitorTest, ARankThatStaysStuckAfterTheOneThatTimedOutHasLeftEndsTheJob) {
  start_job();
  rank(0).start({0, 1}, {}, 10s);
  run_for(1min);
  finish(0);
  const Cause cause = expect_failure(30s, 32s);
  EXPECT_EQ(std::tuple(cause.kind, cause.rank, is_stopped), std::tuple(Kind::kHang, 1, true));
}

TEST_P(MonitorTest, SoDoesTheSecondOfTwoLateRanksWhenTheFirstHasLeftToo) {
  start_job();
  rank(0).start(kAll, {}, 10s);
  run_for(1min);
  finish(0);
  finish(1);
  const Cause cause = expect_failure(30s, 32s);
  EXPECT_EQ(std::tuple(cause.rank, cause.worker, is_stopped), std::tuple(2, 2, true));
  EXPECT_THAT(cause.text, StartsWith("barrier #0 timed out after 10 s waiting for ranks 1-2"));
  EXPECT_THAT(cause.text, testing::EndsWith("Rank 2 has finished no call since"));
}

TEST_P(MonitorTest, ARankThatWasLateOnceIsLeftAloneWhenItHasGoneOn) {
  start_job();
  rank(0).start({0, 1}, {}, 10s);
  run_for(1min);
  finish(0);
  rank(1).start({1});
  rank(1).finish();
  run_for(10min);
  EXPECT_FALSE(failure);
}

TEST_P(MonitorTest, ACollectiveThatMakesProgressNeverTimesOut) {
  start_job({.hang = 10s});
  for (const int number : kAll) rank(number).start(kAll);
  for (int step = 0; step < 100; ++step) {
    run_for(9s);
    for (const int number : kAll) ++rank(number).progress.steps_elsewhere;
  }
  EXPECT_THAT(expect_failure(10s, 12s).text, HasSubstr("every sidecar answers, but no data moves"));
}

TEST_P(MonitorTest, RanksThatDisagreeAreFoundWithNoTimeout) {
  start_job();
  rank(0).start(kAll);
  rank(1).start(kAll, {.bytes = 8, .op = Op::kAllReduce, .type = DType::kInt32});
  EXPECT_EQ(expect_failure(0s, 1s).text,
            "ranks disagree: rank 0 called barrier #0; rank 1 called allreduce #0 (2 x int32, sum)");
}

TEST_P(MonitorTest, ADeadlockOfGroupsIsFoundWithNoTimeout) {
  start_job();
  rank(0).start({0, 1});
  rank(1).start({1, 2});
  rank(2).start({0, 2});
  for (const int number : kAll) rank(number).block();
  EXPECT_THAT(expect_failure(0s, 1s).text, HasSubstr("would wait for each other for ever"));
}

TEST_P(MonitorTest, CallsOnGpusInOppositeOrdersAreADeadlockWhateverOtherThreadsDo) {
  start_job();
  rank(0).start({0, 1}, {.on_gpu = 1}, 5s);
  rank(1).start({1, 0}, {.on_gpu = 1}, 5s);
  EXPECT_THAT(expect_failure(0s, 1s).text, HasSubstr("would wait for each other for ever"));
}

TEST_P(MonitorTest, ACycleThatAThreadMayStillBreakOnlyWarnsUntilNoneCan) {
  start_job();
  rank(0).start({0, 1});
  rank(1).start({1, 0});
  rank(0).block();
  run_for(12s);
  EXPECT_THAT(
      workers[2].warning,
      HasSubstr("a deadlock unless another thread makes a missing call: rank 0 called barrier #0 among "
                "ranks 0-1; rank 1 called barrier #0 on another group of ranks 0-1\n"));
  rank(0).writer.clear_blocked();
  run_for(1s);
  rank(1).block();
  run_for(10min);
  EXPECT_FALSE(failure);
  rank(0).block();
  EXPECT_THAT(expect_failure(0s, 500ms).text, HasSubstr("would wait for each other for ever"));
}

TEST_P(MonitorTest, ACycleWithAShortTimeoutIsLeftToThatTimeoutWhichNamesIt) {
  start_job();
  rank(0).start({0, 1}, {}, 5s);
  rank(1).start({1, 0}, {}, 30min);
  for (const int number : {0, 1}) rank(number).block();
  run_for(1min);
  EXPECT_FALSE(failure);
  ASSERT_EQ(failed_groups.size(), 1);
  EXPECT_THAT(failed_groups[0].cause.text, HasSubstr("The ranks wait for each other in different groups"));
}

TEST_P(MonitorTest, ABlockedRankIsNotDeadlockedWhileAnyOfItsCallsCanEnd) {
  start_job();
  LoggedRank second(3);
  rank(0).start({0, 1});
  second.start({0, 2});
  rank(1).start({1, 0});
  rank(0).block(1);
  rank(1).block();
  run_for(5s);
  EXPECT_FALSE(failure) << "one of rank 0's logs is not known yet";
  workers[0].monitor.ranks().open_log(0, 1, second.log, nullptr);
  run_for(1min);
  EXPECT_FALSE(failure) << "rank 2 may still come";
  rank(2).start({1, 2});
  rank(2).block();
  EXPECT_THAT(expect_failure(0s, 1s).text, HasSubstr("would wait for each other for ever"));
}

TEST_P(MonitorTest, AReceiveCanKeepItsTimeoutInAJobThatHasALongerOne) {
  start_job({.hang = 1h});
  CallLogWriter::WaitCursor cursor;
  for (const Clock::time_point end = now + 5s; now < end; run_for(CallLog::kConfirmPeriod))
    rank(0).writer.confirm_wait(cursor, {.timeout_ms = 2000, .keeps_timeout = 1, .group = 9}, std::array{2},
                                now);
  ASSERT_EQ(failed_groups.size(), 1);
  EXPECT_EQ(std::pair(failed_groups[0].group, failed_groups[0].cause.rank), std::pair(uint64_t{9}, 2));
  EXPECT_FALSE(failure);
}

TEST_P(MonitorTest, ARankThatLeavesAfterItsCallIsNotMissedButOneThatLeavesBeforeIs) {
  start_job();
  for (const int number : kAll) rank(number).start(kAll);
  workers[1].monitor.ranks().disconnect(1);  // before the monitor has read of its call
  run_for(10s);
  EXPECT_FALSE(failure);
  rank(0).finish();
  rank(0).start(kAll);
  EXPECT_EQ(expect_failure(0s, 200ms).text, "rank 1 has exited, but rank 0 waits for it in barrier #1");
}

TEST_P(MonitorTest, TheFirstRankToLeaveIsMissedAtOnceAndALaterOneOnceTheWaitIsLong) {
  start_job();
  finish(2);
  run_for(1s);
  finish(1);
  rank(0).start({0, 1});
  EXPECT_EQ(expect_failure(0s, is_coordinated() ? 1s : 200ms).text,
            "rank 1 has exited, but rank 0 waits for it in barrier #0");

  workers.clear();
  failure.reset();
  start_job();
  finish(1);
  EXPECT_EQ(expect_failure(0s, 200ms).kind, Kind::kRankLeft);
}

TEST_P(MonitorTest, ARankThatLeavesDuringALongWaitIsMissedAtOnce) {
  start_job();
  rank(0).start({0, 1});
  run_for(1s);
  finish(1);
  EXPECT_EQ(expect_failure(0s, 200ms).kind, Kind::kRankLeft);
}

TEST_P(MonitorTest, TheHangTimeoutAppliesToARankThatConnectedAfterAnEarlierReport) {
  make({.hang = 10s});
  for (const int number : {0, 1}) connect(number);
  workers[2].monitor.ranks().launch();
  rank(0).start({0, 1});
  run_for(2s);
  rank(1).start({0, 1});
  for (const int number : {0, 1}) rank(number).finish();
  run_for(1min);
  connect(2);
  run_for(1min);
  rank(0).start({0, 2});
  EXPECT_EQ(expect_failure(10s, 10500ms).rank, 2);
}

TEST_P(MonitorTest, ACoordinatedAttemptSendsNoReportOnceItHasFailed) {
  start_job({.late = 1s});
  rank(0).start(kAll);
  run_for(3s);
  ASSERT_NE(workers[1].warning, "");
  failure = Cause{};
  reports = 0;
  for (const int number : kAll) workers[number].monitor.ranks().disconnect(number);
  run_for(1min);
  EXPECT_EQ(reports, is_coordinated() ? 0 : 3);
  for (Worker& worker : workers) {
    EXPECT_EQ(worker.warning, "");
    EXPECT_FALSE(worker.monitor.is_busy());
    EXPECT_EQ(worker.monitor.final_report(now).has_value(), !is_coordinated());
  }
}

TEST_P(MonitorTest, AWorkerThatDoesNotAnswerIsLostAndNoRankIsAtFault) {
  start_job({.hang = 10s});
  workers[1].is_cut_off = true;
  rank(0).start({0, 1});
  const Cause cause = expect_failure(11s, 12s);
  EXPECT_EQ(std::pair(cause.kind, cause.worker), std::pair(Kind::kWorkerLost, 1));
}

TEST_P(MonitorTest, AFrozenRankIsBlamedAndItsOwnWaitIsNotTimed) {
  start_job({.hang = 10s});
  rank(0).start({0, 1});
  workers[0].is_frozen = true;
  run_for(1min);
  EXPECT_FALSE(failure);
  rank(1).start({0, 1});
  EXPECT_THAT(expect_failure(10s, 12s).text, HasSubstr("Rank 0 is frozen by a signal or a debugger"));
}

TEST_P(MonitorTest, TimeInWhichTheWholeJobWasFrozenDoesNotCount) {
  start_job({.hang = 10s});
  rank(0).start({0, 1});
  run_for(5s);
  now += 24h;
  expect_failure(10s, 12s);
}

TEST_P(MonitorTest, TheStartTimeoutRunsOnlyOnceThePodHasPulledItsImage) {
  make({.hang = 10s, .start = 5min});
  connect(0);
  rank(0).start({0, 1});
  if (!is_coordinated()) run_for(20min);  // a coordinator starts no attempt before every launcher runs
  EXPECT_FALSE(failure);
  workers[1].monitor.ranks().launch();
  EXPECT_THAT(expect_failure(5min, 5min + 2s).text, HasSubstr("has not reached init_process_group"));
}

TEST_P(MonitorTest, AReceiveTimesOutOnlyWhileItsRankConfirmsIt) {
  start_job();
  CallLogWriter::WaitCursor cursor;
  const auto wait_for = [&](Clock::duration length) {
    for (const Clock::time_point end = now + length; now < end && !failure; run_for(CallLog::kConfirmPeriod))
      rank(0).writer.confirm_wait(cursor, {.timeout_ms = 10'000, .tag = 7}, std::array{2}, now);
  };
  wait_for(9s);
  run_for(1min);
  EXPECT_FALSE(failure);
  wait_for(13s);
  EXPECT_THAT(failure.value_or(Cause{}).text,
              StartsWith("rank 0 timed out after 10 s receiving from rank 2 with tag 7"));
}

}  // namespace
}  // namespace gradkeel
