#include "sidecar/monitor/hang_analyzer.h"

#include "common/error/error.h"
#include "common/ipc/call.h"
#include "support/errors.h"

namespace gradkeel {
namespace {

using Presence = RankReport::Presence;

// Four workers of one rank, whose reports the tests write.
class HangAnalyzerTest : public testing::Test {
 protected:
  HangAnalyzerTest() {
    for (int rank = 0; rank < 4; ++rank)
      reports.push_back({.node = "n", .launched = true, .ranks = {{Presence::kConnected, 1}}});
  }

  RankReport& rank(int number) { return reports.at(number).ranks[0]; }

  Wait call(int number, const std::vector<int>& members, Op op = Op::kBarrier) {
    const uint64_t group = digest_of(members);
    const uint64_t earlier = rank(number).calls[group]++;
    const CallReport made{{group, earlier}, {.sequence = earlier, .op = op}, RankSet(members)};
    rank(number).last = made;
    rank(number).in_call = true;
    rank(number).blocked = 1;
    return {number, 1, made};
  }

  HangAnalyzer analyzer() const {
    HangAnalyzer analyzer(RankMap::parse("1x4"));
    for (int worker = 0; const Report& report : reports)
      analyzer.take(worker++, from_wire<Report>(to_wire(report)));
    return analyzer;
  }

  std::vector<Report> reports;
};

TEST_F(HangAnalyzerTest, AnExitMattersOnlyBeforeTheCall) {
  const Wait wait = call(0, {0, 1, 2});
  call(1, {0, 1, 2});
  rank(1).presence = rank(3).presence = Presence::kExited;
  EXPECT_FALSE(analyzer().find_exit(wait));
  rank(2).presence = Presence::kExited;
  EXPECT_EQ(analyzer().find_exit(wait).value_or(Cause{}).text,
            "rank 2 (node n) has exited, but rank 0 waits for it in barrier #0");
}

TEST_F(HangAnalyzerTest, ARanksNextProgramIsWaitedFor) {
  Wait wait = call(0, {0, 1});
  rank(1).presence = Presence::kDisconnected;
  EXPECT_TRUE(analyzer().find_exit(wait));
  wait.generation = 2;
  EXPECT_FALSE(analyzer().find_exit(wait));
}

TEST_F(HangAnalyzerTest, ACycleOfGroupsIsAConflictAndAChainIsNot) {
  const Wait wait = call(0, {0, 1});
  call(1, {1, 2});
  EXPECT_FALSE(analyzer().find_conflict(wait));
  call(2, {0, 2});
  EXPECT_THAT(
      analyzer().find_conflict(wait).value_or(Cause{}).text,
      testing::EndsWith("rank 0 called barrier #0 among ranks 0-1; rank 1 called barrier #0 among ranks 1-2; "
                        "rank 2 called barrier #0 among ranks 0, 2"));
}

TEST_F(HangAnalyzerTest, AnOutdatedReportMakesNoCycle) {
  call(1, {1, 0});
  call(0, {1, 0});
  EXPECT_FALSE(analyzer().find_conflict(call(0, {0, 1})));
}

TEST_F(HangAnalyzerTest, TwoThatDifferNeedNotWaitForAThird) {
  const Wait wait = call(0, {0, 1, 2});
  call(1, {0, 1, 2}, Op::kAllGather);
  EXPECT_THAT(analyzer().find_conflict(wait).value_or(Cause{}).text, HasSubstr("rank 1 called allgather #0"));
}

TEST_F(HangAnalyzerTest, TheBlameGoesToWhoeverHoldsUpTheAbsent) {
  const Wait wait = call(0, {0, 1});
  call(1, {1, 2});
  rank(2).peer = 3;
  rank(3).frozen = true;
  rank(3).gpu = "GPU-3";
  const Cause cause = analyzer().explain_timeout(wait, 5s, {});
  EXPECT_EQ(std::tuple(cause.kind, cause.rank, cause.worker), std::tuple(Cause::Kind::kHang, 3, 3));
  EXPECT_EQ(cause.text,
            "barrier #0 timed out after 5 s waiting for rank 1, held up in turn by rank 3\n"
            "Rank 3 (node n, GPU-3) is frozen by a signal or a debugger\n"
            "Last collective of ranks 0-1: barrier #0; ranks 2-3: none");
}

TEST_F(HangAnalyzerTest, AWorkerThatIsSilentOrUnstartedIsNoRanksFault) {
  const Wait wait = call(0, {0, 1});
  EXPECT_EQ(analyzer().explain_timeout(wait, 5s, {1}).kind, Cause::Kind::kWorkerLost);
  EXPECT_EQ(analyzer().start_of(wait), HangAnalyzer::Start::kOver);
  rank(1).presence = Presence::kAwaited;
  EXPECT_EQ(analyzer().start_of(wait), HangAnalyzer::Start::kUnderWay);
  reports[1].launched = false;
  EXPECT_EQ(analyzer().start_of(wait), HangAnalyzer::Start::kPulling);
  EXPECT_EQ(analyzer().explain_timeout(wait, 5s, {}).kind, Cause::Kind::kNeverArrived);
}

TEST_F(HangAnalyzerTest, ARankThatHasBeenMetHasStartedWhateverItsLastReportSays) {
  call(0, {0, 1});
  const Wait second = call(0, {0, 1});
  rank(1).presence = Presence::kAwaited;
  reports[1].launched = false;
  EXPECT_EQ(analyzer().start_of(second), HangAnalyzer::Start::kOver);
  EXPECT_EQ(analyzer().explain_timeout(second, 5s, {1}).kind, Cause::Kind::kWorkerLost);
}

}  // namespace
}  // namespace gradkeel
