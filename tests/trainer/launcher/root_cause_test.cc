#include "trainer/launcher/root_cause.h"

#include "common/text/text.h"
#include "support/errors.h"
#include "trainer/launcher/tail.h"

namespace gradkeel {
namespace {

using Kind = Cause::Kind;

class RootCauseTest : public testing::Test {
 protected:
  void fail(int rank, int code) {
    tracker.on_process_failed({code, cat("rank ", rank, " exited"), "  oops", 0, rank}, now);
  }
  Cause cause() const { return tracker.cause().value_or(Cause{.text = "none"}); }

  const Clock::time_point now = Clock::now();
  const Cause rank_2_left{.kind = Kind::kRankLeft, .text = "rank 2 has left", .rank = 2};
  RootCauseTracker tracker;
};

TEST_F(RootCauseTest, TheFirstFailureStaysTheCause) {
  fail(1, 7);
  fail(0, 143);
  EXPECT_EQ(std::tuple(cause().kind, cause().rank, cause().code, tracker.code()),
            std::tuple(Kind::kRankFailed, 1, 7, 7));
  EXPECT_EQ(cause().text, "rank 1 exited\nIts last output:\n  oops");
  EXPECT_EQ(tracker.summary(), "rank 1 exited");
}

TEST_F(RootCauseTest, AGroupsTimeoutIsTheCauseOnlyIfTheRankHasNotCaughtIt) {
  const auto cause_after = [&](bool went_on, Clock::duration later, int rank, int code) {
    RootCauseTracker own;
    own.on_group_error(0, Cause{.kind = Kind::kHang, .text = "timed out", .rank = 2}, now);
    if (went_on) own.on_group_error(0, std::nullopt, now);
    own.on_collective_failure({.kind = Kind::kRankLeft, .text = "it has left", .rank = rank});
    own.on_process_failed({code, "it exited", "", 0, rank}, now + later);
    return own.summary();
  };
  EXPECT_EQ(cause_after(false, 5s, 0, 1), "timed out");
  EXPECT_EQ(cause_after(true, 5s, 0, 1), "it exited");
  EXPECT_EQ(cause_after(false, 1h, 0, 1), "it exited");
  EXPECT_EQ(cause_after(false, 5s, 1, 1), "it exited");
  EXPECT_EQ(cause_after(false, 5s, 0, 137), "it exited");
}

TEST_F(RootCauseTest, AHeldFailureIsTheCauseUnlessTheSidecarNamesACulprit) {
  RootCauseTracker explained;
  for (RootCauseTracker* each : {&tracker, &explained}) {
    EXPECT_TRUE(each->hold({134, "rank 0 was killed", "  timeout", 0, 0}));
    EXPECT_FALSE(each->hold({1, "rank 2 exited", "", 0, 2}));
    each->on_process_failed({1, "rank 2 exited", "", 0, 2}, now);
    each->set_cause(Cause::now(Kind::kRankFailed, "a rank of another pod exited after that"), 1);
    EXPECT_FALSE(each->cause());
  }
  tracker.release(std::nullopt, now);
  EXPECT_EQ(std::tuple(cause().kind, tracker.summary()), std::tuple(Kind::kRankFailed, "rank 0 was killed"));

  explained.release(Cause{.kind = Kind::kHang, .text = "waiting for rank 1", .rank = 1}, now);
  const Cause culprit = explained.cause().value_or(Cause{});
  EXPECT_EQ(std::tuple(culprit.kind, culprit.rank, explained.code()), std::tuple(Kind::kHang, 1, 134));
  EXPECT_EQ(culprit.text, "waiting for rank 1\nThen rank 0 was killed\nIts last output:\n  timeout");
}

TEST_F(RootCauseTest, AFailedCollectiveEndsNothingButIsTheCauseOfExitsThatFollow) {
  tracker.on_collective_failure({.text = "ranks disagree"});
  tracker.stop_waiting();
  EXPECT_EQ(cause().text, "none");
  fail(0, 1);
  EXPECT_EQ(tracker.summary(), "ranks disagree\nThen rank 0 exited");
}

TEST_F(RootCauseTest, ARankThatIsSlowToExitIsStillTheCause) {
  tracker.on_collective_failure(rank_2_left);
  fail(0, 1);
  EXPECT_EQ(cause().text, "none");
  fail(2, 42);
  EXPECT_EQ(std::tuple(cause().kind, cause().rank, cause().code), std::tuple(Kind::kRankFailed, 2, 42));
}

TEST_F(RootCauseTest, ARankThatHasLeftGetsTwoSecondsToExit) {
  tracker.on_collective_failure(rank_2_left);
  fail(0, 1);
  EXPECT_EQ(tracker.wait_until(), now + 2s);
  tracker.stop_waiting();
  EXPECT_EQ(std::pair(cause().kind, cause().rank), std::pair(Kind::kRankLeft, 2));
}

TEST_F(RootCauseTest, RanksThatDieOfAnInterruptionAreNotToBlame) {
  tracker.set_cause({Kind::kInterrupted, "stopped"}, 0);
  fail(0, 143);
  EXPECT_EQ(std::pair(cause().kind, tracker.code()), std::pair(Kind::kInterrupted, 143));
}

TEST(Tail, KeepsTheLastLinesAsTheyLooked) {
  Tail tail;
  for (int line = 0; line < 10'000; ++line) tail.feed(cat("line ", line, '\n'));
  tail.feed("10%\r99%\r\n\n\033[1;31mred\033[0m \xff");
  EXPECT_THAT(tail.lines(), testing::StartsWith("  line 9992\n"));
  EXPECT_THAT(tail.lines(), testing::EndsWith("  line 9999\n  99%\n  red ?"));
  tail.feed(std::string(100'000, 'x'));
  EXPECT_LT(tail.lines().size(), 1000);
}

TEST(ErrorSignature, IsTheSameForRanksWithOneBug) {
  EXPECT_EQ(error_signature(1, "  step 3\n  [rank0]: KeyError: 'loss'"),
            error_signature(143, "  [rank17]: KeyError: 'loss'"));
  EXPECT_NE(error_signature(1, "  KeyError: 'loss'"), error_signature(1, "  RuntimeError: connection reset"));
  EXPECT_EQ(error_signature(3, "  step 3"), "code 3");
  EXPECT_EQ(error_signature(137, "  step 3"), "");
}

}  // namespace
}  // namespace gradkeel
