#include <gmock/gmock.h>

#include <numeric>
#include <set>

#include "support/virtual_restarts.h"

namespace gradkeel {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Pair;
using RestartPhase = RestartStatus::Phase;

Cause rank_failure(int worker, int code = 1, int64_t time_ms = 1000) {
  return {Cause::Kind::kRankFailed, cat("rank ", worker, " exited"), code, worker, worker, time_ms};
}

class Restarts : public testing::Test, protected VirtualRestarts {
 protected:
  explicit Restarts(bool is_replaceable = true)
      : VirtualRestarts({.backoff_limit = 3, .fatal_exit_codes = {42}, .is_replaceable = is_replaceable}) {
    set_list({0, 1, 2});
    pass(0s);
  }

  // The attempt that each pod runs, or -1.
  std::vector<int> attempts() const {
    std::vector<int> each;
    each.reserve(pods.size());
    for (const auto& [name, own] : pods) each.push_back(own.running ? own.running->attempt : -1);
    return each;
  }

  void fail_after_training(int number, int code = 1) {
    pass(1h);
    end_ranks(number, rank_failure(number, code));
    settle();
  }
};

TEST_F(Restarts, AFailureRestartsEveryMemberUnderTheNextNumber) {
  EXPECT_THAT(attempts(), ElementsAre(0, 0, 0));
  EXPECT_EQ(pod(2).running.value().master.to_string(), "10.0.0.0:29500");
  fail_after_training(1);
  EXPECT_THAT(attempts(), ElementsAre(1, 1, 1));
  EXPECT_EQ(status().phase, RestartPhase::kRunning);
  EXPECT_EQ(status().counts, (RestartCounts{1, {{"RankFailed", 1}}}));
  EXPECT_THAT(status().failures, ElementsAre(FailedAttempt{0, rank_failure(1), "pod-1"}));
  EXPECT_THAT(pod(2).follower.restarts(), ElementsAre(Pair("RankFailed", 1)));
}

TEST_F(Restarts, NoneStartsWhileAnyStillStops) {
  pod(2).stops_when_told = false;
  fail_after_training(0);
  EXPECT_THAT(attempts(), ElementsAre(-1, -1, 0));
  EXPECT_EQ(status().phase, RestartPhase::kStopping);
  EXPECT_EQ(status().stop_cause, rank_failure(0));
  end_ranks(2, rank_failure(0));
  settle();
  EXPECT_THAT(attempts(), ElementsAre(1, 1, 1));
}

TEST_F(Restarts, TheFirstCauseIsTheLikeliestAndThenTheEarliest) {
  pass(1h);
  end_ranks(0, Cause{Cause::Kind::kRankLeft, "a rank left", 1, 2, 2, 1});
  end_ranks(1, rank_failure(1, 1, 30));
  end_ranks(2, rank_failure(2, 137, 20));
  settle();
  EXPECT_EQ(status().failures.at(0).cause, rank_failure(2, 137, 20));
}

TEST_F(Restarts, AnErrorThatEveryMemberHasIsMarkedAlike) {
  for (const char* last_error : {"KeyError", "OSError", ""}) {
    pass(1h);
    for (int number = 0; number < 3; ++number)
      end_ranks(number, rank_failure(0), number == 2 || *last_error == '\0' ? last_error : "KeyError");
    settle();
    EXPECT_EQ(status().failures.back().alike_everywhere, last_error == std::string("KeyError"));
  }
}

TEST_F(Restarts, ACrashLoopBacksOffFromEachAttemptsStart) {
  for (const auto delay : {1000ms, 2000ms, 4000ms}) {
    pass(300ms);
    end_ranks(1, rank_failure(1));
    settle();
    EXPECT_EQ(pod(2).notice.value().delay, delay - 300ms);
    EXPECT_EQ(pod(0).coordinator.value().next_tick(), now + delay - 300ms);
    pass(delay - 301ms);
    EXPECT_EQ(status().phase, RestartPhase::kBackingOff);
    EXPECT_FALSE(pod(2).holds_attempt);
    pass(1ms);
    EXPECT_EQ(status().phase, RestartPhase::kRunning);
  }
}

class RestartsWithSaves : public testing::Test, protected VirtualRestarts {
 protected:
  RestartsWithSaves() : VirtualRestarts({.backoff_limit = 8, .is_replaceable = true}) {
    set_list({0, 1, 2});
    pass(0s);
  }

  void save(int coordinator = 0) {
    pod(coordinator).coordinator.value().on_saved(status(coordinator).attempt);
  }

  // Fails the attempt that has just begun, and waits for the next. Returns the back-off.
  Milliseconds fail() {
    end_ranks(1, rank_failure(1));
    settle();
    const Milliseconds delay = pod(2).notice.value().delay;
    pass(delay);
    return delay;
  }
};

TEST_F(RestartsWithSaves, TheBackOffCountsOnlyFailuresSinceTheLastSaveAndTheLimitCountsAll) {
  for (const auto delay : {1s, 2s, 4s}) EXPECT_EQ(fail(), delay);
  save();
  for (const auto delay : {1s, 2s, 4s}) EXPECT_EQ(fail(), delay);
  for (int attempt = 6; attempt < 8; ++attempt) {
    save();
    EXPECT_EQ(fail(), 1s);
  }
  save();
  fail();
  EXPECT_EQ(pod(2).exit.value().end, JobEnd::kBackoffLimitExceeded);
}

TEST_F(RestartsWithSaves, ASaveOfAnEarlierAttemptChangesNothing) {
  fail();
  pod(0).coordinator.value().on_saved(0);
  EXPECT_EQ(fail(), 2s);
}

TEST_F(RestartsWithSaves, ANewCoordinatorKnowsOfTheSaveAndCountsTheOperatorsFailuresSince) {
  for (int attempt = 0; attempt < 4; ++attempt) fail();
  save();
  fail();
  remove(0);
  set_list({3, 1, 2}, {.by_operator = {1, {{"OutOfMemory", 1}}}});
  pass(0s);
  EXPECT_EQ(status(3).counts.saved_version, 1);
  EXPECT_EQ(fail(), 4s);
  save(3);
  EXPECT_EQ(status(3).counts.saved_version, 2);
  EXPECT_EQ(fail(), 1s);
}

TEST_F(Restarts, TheLimitCountsTheOperatorsFailuresToo) {
  set_list({0, 1, 2}, {.by_operator = {2, {{"OutOfMemory", 2}}}});
  settle();
  fail_after_training(1);
  EXPECT_EQ(pod(1).notice.value().failures, 3);
  fail_after_training(2);
  for (const auto& [name, own] : pods) {
    EXPECT_EQ(own.exit.value().end, JobEnd::kBackoffLimitExceeded);
    EXPECT_EQ(own.exit.value().cause, rank_failure(2));
    EXPECT_EQ(own.exit.value().counts, (RestartCounts{2, {{"RankFailed", 1}}}));
  }
}

TEST_F(Restarts, AFatalExitCodeEndsTheJob) {
  fail_after_training(2, 42);
  EXPECT_EQ(pod(0).exit.value().end, JobEnd::kFatalExitCode);
  EXPECT_EQ(status().counts, RestartCounts());
}

TEST_F(Restarts, MembersThatHaveSucceededWaitAndRunAgain) {
  end_ranks(0, std::nullopt);
  settle();
  EXPECT_TRUE(pod(0).holds_attempt);
  EXPECT_FALSE(pod(0).exit);
  EXPECT_EQ(status().phase, RestartPhase::kRunning);
  fail_after_training(1);
  EXPECT_THAT(attempts(), ElementsAre(1, 1, 1));
  for (int number = 0; number < 3; ++number) end_ranks(number, std::nullopt);
  settle();
  EXPECT_EQ(pod(2).exit.value().end, JobEnd::kSucceeded);
  EXPECT_EQ(pod(2).exit.value().cause, rank_failure(1));
}

TEST_F(Restarts, TheOthersWaitForAMemberThatHasGoneAndCountNothing) {
  end_ranks(0, rank_failure(0));  // as when its peer's socket closes
  remove(1);
  pass(24h);
  EXPECT_THAT(attempts(), ElementsAre(-1, -1));
  EXPECT_EQ(status().phase, RestartPhase::kWaiting);
  EXPECT_THAT(status().missing, ElementsAre("pod-1"));
  set_list({0, 3, 2});
  settle();
  EXPECT_THAT(attempts(), ElementsAre(1, 1, 1));
  EXPECT_EQ(pod(3).running.value().worker, 1);
  EXPECT_EQ(status().counts, RestartCounts());
  EXPECT_THAT(status().missing, IsEmpty());
}

TEST_F(Restarts, ANewCoordinatorCarriesOnFromWhatTheMembersRemember) {
  fail_after_training(1);
  fail_after_training(2);
  remove(0);
  settle();
  EXPECT_THAT(attempts(), ElementsAre(-1, -1));
  set_list({3, 1, 2});
  settle();
  EXPECT_THAT(attempts(), ElementsAre(3, 3, 3));
  EXPECT_EQ(status(3).counts, (RestartCounts{2, {{"RankFailed", 2}}}));
  EXPECT_EQ(pod(1).running.value().master.host, "10.0.0.3");
}

TEST_F(Restarts, TheListRemembersForMembersThatAreAllNew) {
  for (int number = 0; number < 3; ++number) remove(number);
  set_list({3}, {.next_attempt = 7, .by_sidecars = {3, {{"Hang", 3}}}});
  settle();
  EXPECT_THAT(attempts(), ElementsAre(7));
  end_ranks(3, rank_failure(0));
  settle();
  EXPECT_EQ(pod(3).exit.value().end, JobEnd::kBackoffLimitExceeded);
}

TEST_F(Restarts, ANewListInterruptsTheAttemptAtNoCost) {
  pod(1).stops_when_told = false;
  set_list({0, 1, 2, 3});
  settle();
  EXPECT_EQ(pod(1).told_to_stop.value().kind, Cause::Kind::kInterrupted);
  EXPECT_FALSE(pod(3).running);
  pod(1).stops_when_told = true;
  settle();
  EXPECT_THAT(attempts(), ElementsAre(1, 1, 1, 1));
  EXPECT_EQ(pod(0).running.value().ranks.world_size(), 4);
  EXPECT_EQ(status().counts, RestartCounts());
}

TEST_F(Restarts, ACutStopsBothSidesAndCountsOnceIfItHeals) {
  pass(1h);
  cut_off(2);
  pass(1h);
  EXPECT_THAT(attempts(), ElementsAre(-1, -1, -1));
  pod(2).is_cut_off = false;
  settle();
  EXPECT_THAT(attempts(), ElementsAre(1, 1, 1));
  EXPECT_THAT(status().counts.by_cause, ElementsAre(Pair("WorkerLost", 1)));
}

TEST_F(Restarts, ACutThatTheOperatorHasCountedIsNotCountedAgainIfItHeals) {
  cut_off(2);
  settle();
  pod(0).coordinator.value().withdraw();
  pod(2).is_cut_off = false;
  pass(1h);
  EXPECT_THAT(attempts(), ElementsAre(-1, -1, -1));
  EXPECT_EQ(status().counts, RestartCounts());
  set_list({0, 1});
  settle();
  EXPECT_THAT(attempts(), ElementsAre(1, 1, -1));
}

TEST_F(Restarts, AMemberThatLeavesIsListedWithItsOwnCause) {
  const Cause own{Cause::Kind::kGpuUnhealthy, "Xid 79"};
  end_ranks(1, rank_failure(1));
  end_ranks(2, own, "", true);
  settle();
  EXPECT_EQ(status().missing_count, 1);
  EXPECT_THAT(status().departures, ElementsAre(Pair("pod-2", own)));
}

TEST_F(Restarts, ALauncherThatNeverStopsItsRanksIsGivenUp) {
  pod(2).stops_when_told = false;
  Follower& follower = pod(2).follower;
  for (int second = 0; second < 1000; ++second) ASSERT_FALSE(follower.on_second_passed().tell_coordinator);
  fail_after_training(0);
  for (int second = 0; second < 120; ++second) ASSERT_FALSE(follower.on_second_passed().tell_coordinator);
  const MemberState state = follower.on_second_passed().tell_coordinator.value();
  EXPECT_EQ(state.phase, MemberState::Phase::kLeft);
  EXPECT_EQ(state.cause.value().text, "the launcher of pod-2 has not stopped its ranks within 120 s");
}

TEST_F(Restarts, ANewListDoesNotCutTheBackOffShort) {
  end_ranks(1, rank_failure(1));
  settle();
  set_list({0, 1, 2, 3});
  pass(999ms);
  EXPECT_EQ(status().phase, RestartPhase::kBackingOff);
  pass(1ms);
  EXPECT_THAT(attempts(), ElementsAre(1, 1, 1, 1));
}

TEST_F(Restarts, AMemberRefusesAnOlderListAndOneForAnotherWorker) {
  Invitation invitation = pod(1).follower.invitation().value();
  set_list({0, 1, 2});
  settle();
  EXPECT_FALSE(pod(1).follower.accepts(invitation, "pod-1", 1));
  invitation.list.version = version;
  EXPECT_TRUE(pod(1).follower.accepts(invitation, "pod-1", 1));
  EXPECT_THROW(pod(1).follower.accepts(invitation, "pod-1", 2), Error);
  EXPECT_THROW(pod(2).follower.accepts(invitation, "pod-2", 1), Error);
}

TEST_F(Restarts, OnlyThisAttemptAndLaterOnesMayConnect) {
  fail_after_training(1);
  const Follower& follower = pod(1).follower;
  EXPECT_FALSE(follower.expects_attempt(0));
  EXPECT_TRUE(follower.expects_attempt(1));
  EXPECT_TRUE(follower.expects_attempt(2));
  end_ranks(1, rank_failure(1));
  EXPECT_FALSE(follower.expects_attempt(1));
}

class RestartsWithoutAnOperator : public Restarts {
 protected:
  RestartsWithoutAnOperator() : Restarts(false) {}
};

TEST_F(RestartsWithoutAnOperator, AMemberThatLeavesMakesAllExitWithItsCause) {
  const Cause cause{Cause::Kind::kInterrupted, "signal 2", 130};
  end_ranks(1, cause, "", true);
  settle();
  EXPECT_THAT(attempts(), ElementsAre(-1, -1, -1));
  EXPECT_EQ(pod(2).exit.value().end, std::nullopt);
  EXPECT_EQ(pod(2).exit.value().cause, cause);
}

TEST_F(RestartsWithoutAnOperator, MembersExitOnceTheCoordinatorIsLost) {
  remove(0);
  settle();
  EXPECT_THAT(attempts(), ElementsAre(-1, -1));
  EXPECT_EQ(pod(1).exit.value().cause.value().kind, Cause::Kind::kWorkerLost);
}

TEST(RestartsAtTheStart, AMemberThatNeverComesIsNamedAtTheTimeout) {
  VirtualRestarts job({.start_timeout = 60s});
  job.add(1);
  job.pod(1).is_cut_off = true;
  job.set_list({0, 1});
  job.pass(59s);
  EXPECT_FALSE(job.pod(0).exit);
  job.pass(1s);
  EXPECT_THAT(job.pod(0).exit.value().cause.value().text, HasSubstr("pod-1 was not ready within 60 s"));
  EXPECT_TRUE(job.pod(0).coordinator.value().has_untold_members());
  job.pod(1).is_cut_off = false;
  job.settle();
  EXPECT_TRUE(job.pod(1).exit);
}

TEST(RestartMessages, AreAtMostFiveForEachMemberAndOfOneSize) {
  for (const int size : {4, 64, 1024}) {
    VirtualRestarts job({.backoff_limit = 1, .is_replaceable = true});
    std::vector<int> numbers(size);
    std::iota(numbers.begin(), numbers.end(), 0);
    job.set_list(numbers);
    job.settle();
    job.pass(1h);
    job.messages = job.bytes = 0;
    job.end_ranks(1, rank_failure(1));
    job.settle();
    ASSERT_EQ(job.pod(size - 1).running.value().attempt, 1);
    EXPECT_LE(job.messages, 5U * size);
    EXPECT_LE(job.bytes, 1000U * size);
  }
}

// The test plays an operator that keeps its rule: it leaves a pod out only once that pod's ranks have
// stopped.
TEST(RestartsUnderRandomFaults, NeverRunTwoAttemptsAndAlwaysRecover) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    VirtualRestarts job({.backoff_limit = 1000, .is_replaceable = true});
    std::vector<int> listed{0, 1, 2};
    int next_number = 3;
    int failures = 0;
    job.set_list(listed);
    for (int turn = 0; turn < 300; ++turn) {
      const auto place = static_cast<int>(random() % listed.size());
      const int number = listed[place];
      const auto event = random() % 60;
      if (event < 3 && job.pod(number).running) {
        job.end_ranks(number, rank_failure(job.pod(number).running.value().worker));
        ++failures;
      } else if (event == 3 && !job.pod(number).is_cut_off) {
        job.cut_off(number);
        ++failures;
      } else if (event >= 4 && event < 12) {
        job.pod(number).is_cut_off = false;
      } else if (event == 12 && listed.size() > 1) {
        job.remove(number);
        listed.erase(listed.begin() + place);
        if (random() % 2 == 0) listed.insert(listed.begin() + place, next_number++);
        job.set_list(listed);
      } else if (event == 13) {
        listed.insert(listed.begin() + place, next_number++);
        job.set_list(listed);
      }
      job.now += 1min;
      job.step(&random);

      std::set<std::pair<int, std::string>> running;
      for (const auto& [name, own] : job.pods) {
        if (own.running && !own.told_to_stop)
          running.emplace(own.running->attempt, own.running->master.host + own.running->ranks.to_string());
        ASSERT_EQ(std::ranges::adjacent_find(own.starts, std::greater_equal(), &AttemptStart::attempt),
                  own.starts.end());
      }
      ASSERT_LE(running.size(), 1U);
    }
    for (auto& [name, own] : job.pods) own.is_cut_off = false;
    job.pass(1h);
    job.pass(1h);
    for (int worker = 0; const int number : listed) {
      ASSERT_EQ(job.pod(number).running.value().attempt, job.status(listed[0]).attempt);
      ASSERT_EQ(job.pod(number).running.value().worker, worker++);
    }
    EXPECT_LE(job.status(listed[0]).counts.failures, failures);
  }
}

}  // namespace
}  // namespace gradkeel
