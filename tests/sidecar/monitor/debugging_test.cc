// No timeout runs while a rank is in a debugger, in virtual time.

#include "support/errors.h"
#include "support/logged_rank.h"
#include "support/virtual_job.h"

namespace gradkeel {
namespace {

class DebuggingTest : public VirtualJob {
 protected:
  // Worker 1's rank is debugged for an hour, after one collective. Rank 0 may wait for it.
  void debug_for_an_hour(const Timeouts& timeouts, bool has_waiter) {
    make(timeouts, 2);
    for (const int rank : both_) {
      workers[rank].monitor.ranks().launch();
      workers[rank].monitor.ranks().connect(rank, {1, ranks_.at(rank).log, nullptr, [] { return false; }});
      ranks_.at(rank).start(both_);
      ranks_.at(rank).finish();
    }
    if (has_waiter) ranks_[0].start(both_, {}, 30s);
    run_for(5s);
    workers[1].monitor.set_debugging(true);
    run_for(1h);
    EXPECT_FALSE(failure);
    EXPECT_EQ(workers[0].warning, "");
    workers[1].monitor.set_debugging(false);
  }

 private:
  const std::vector<int> both_{0, 1};
  std::array<LoggedRank, 2> ranks_{LoggedRank(2), LoggedRank(2)};
};

GRADKEEL_IN_BOTH_KINDS_OF_ATTEMPT(DebuggingTest);

TEST_P(DebuggingTest, TheGroupsTimeoutStartsAgainAfterwards) {
  debug_for_an_hour({.late = 10s}, true);
  run_for(29s);
  EXPECT_TRUE(failed_groups.empty());
  run_for(4s);
  EXPECT_EQ(failed_groups.size(), 1);
}

TEST_P(DebuggingTest, TheHangTimeoutStartsAgainAfterwards) {
  debug_for_an_hour({.hang = 20s}, true);
  EXPECT_EQ(expect_failure(19s, 23s).kind, Cause::Kind::kHang);
}

TEST_P(DebuggingTest, TheStallTimeoutStartsAgainAfterwards) {
  debug_for_an_hour({.stall = 20s}, false);
  EXPECT_EQ(expect_failure(19s, 23s).kind, Cause::Kind::kStall);
}

TEST_P(DebuggingTest, ATimeoutsPostMortemIsNotCutShort) {
  debug_for_an_hour({.hang = 20s}, true);
  expect_failure(19s, 23s);
  workers[0].monitor.set_debugging(true);
  run_for(10min);
  EXPECT_FALSE(is_stopped);
  workers[0].monitor.set_debugging(false);
  run_for(3s);
  EXPECT_TRUE(is_stopped);
}

}  // namespace
}  // namespace gradkeel
