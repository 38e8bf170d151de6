#include "operator/kube/events.h"
#include "operator/kube/store.h"
#include "operator/kube/thread_pool.h"
#include "operator/kube/watcher.h"
#include "operator/kube/work_queue.h"
#include "support/errors.h"
#include "support/jobs.h"

namespace gradkeel::kube {
namespace {

using testing::ElementsAre;

class CacheTest : public testing::Test {
 protected:
  static Json object(const std::string& name, int version) {
    return {{"metadata", {{"namespace", "n"}, {"name", name}, {"resourceVersion", std::to_string(version)}}}};
  }

  std::vector<uint64_t> changes;
  Cache<uint64_t> cache{version_of, [this](const uint64_t& version) { changes.push_back(version); }};
};

TEST(ManagedFields, AreCutOutWhateverTheirStringsHold) {
  const auto cut = [](const Json& object) { return Json::parse(without_managed_fields(object.dump())); };
  Json object = {{"metadata", {{"annotations", {{"a", ",\"managedFields\":[1]"}}}, {"name", "n"}}}};
  const Json without = object;
  EXPECT_EQ(cut(object), without);
  object["metadata"]["managedFields"] = Json::array({"]", "\"]", "\\", Json::array({"["})});
  EXPECT_EQ(cut(object), without);
  EXPECT_EQ(without_managed_fields(",\"managedFields\":[[]"), ",\"managedFields\":[[]");
}

TEST_F(CacheTest, AnOptionalResourceIsEmptyUntilTheClusterServesIt) {
  std::atomic<bool> served = false;
  const Json list = {{"metadata", {{"resourceVersion", "7"}}}, {"items", {object("a", 5)}}};
  const auto answer = [&] {
    return served ? http::Response{200, list.dump() + '\n'} : http::Response{404, "not found"};
  };
  const http::Server server("127.0.0.1", 0, {{"/apis/new/v1/things", answer}});
  Client client({"http://127.0.0.1:" + std::to_string(server.port()), "n", [] { return Credentials(); }});
  const Watcher watcher(client, {"/apis/new/v1", "things", true}, "", cache);
  while (!watcher.synced()) std::this_thread::sleep_for(1ms);
  EXPECT_FALSE(cache.find("n/a"));
  served = true;
  while (!cache.find("n/a")) std::this_thread::sleep_for(1ms);
}

TEST_F(CacheTest, AWriteIsReadBackAndALateEventDoesNotUndoIt) {
  cache.put_written(object("a", 5));
  cache.put(object("a", 4));
  EXPECT_EQ(cache.find("n/a"), 5);
  EXPECT_THAT(changes, ElementsAre(5));
}

TEST_F(CacheTest, ALateAnswerDoesNotReviveADeletedObject) {
  cache.put(object("a", 5));
  cache.erase(object("a", 6));
  cache.put_written(object("a", 5));
  EXPECT_FALSE(cache.find("n/a"));
}

TEST_F(CacheTest, AListDropsWhatWasDeletedButNotWhatIsNewer) {
  cache.put(object("deleted", 1));
  cache.put(object("listed", 2));
  cache.put_written(object("newer", 9));
  cache.keep_only({"n/listed"}, 8);
  EXPECT_THAT(cache.with_prefix("n/"), ElementsAre(2, 9));
  EXPECT_EQ(changes.back(), 1);
}

TEST(WorkQueueTest, AKeyWaitsOnceAndIsNotHandedToTwo) {
  WorkQueue queue;
  for (const char* key : {"a", "a", "b"}) queue.add(key);
  EXPECT_EQ(queue.take({}), "a");
  queue.add("a");
  queue.add("c");
  EXPECT_EQ(queue.take({}), "b");
  EXPECT_EQ(queue.take({}), "c");
  queue.finish("a", true);
  EXPECT_EQ(queue.take({}), "a");
}

TEST(WorkQueueTest, AFailedKeyComesBackByItself) {
  WorkQueue queue({1ms, 2ms});
  queue.add("a");
  queue.finish(queue.take({}).value(), false);
  EXPECT_EQ(queue.take({}), "a");
}

TEST(WorkQueueTest, AFailingKeyDoesNotHoldUpOthers) {
  WorkQueue queue({1h, 2h});
  queue.add("bad");
  queue.finish(queue.take({}).value(), false);
  queue.add("good");
  EXPECT_EQ(queue.take({}), "good");
}

TEST(WorkQueueTest, ATimerWakesAWaitingThreadAndIsCancelledWhenItsKeyIsTakenEarlier) {
  WorkQueue queue;
  for (const char* key : {"a", "b"}) queue.add(key);
  queue.finish(queue.take({}).value(), true, Clock::now() + 20ms);
  queue.add("a");
  EXPECT_EQ(queue.take({}), "b");
  queue.finish(queue.take({}).value(), true);
  const std::jthread later([&] { queue.finish("b", true, Clock::now() + 40ms); });
  EXPECT_EQ(queue.take({}), "b");
}

TEST(ThreadPoolTest, SendsRequestsTogetherUnlessTheFirstIsRefused) {
  ThreadPool pool(3);
  std::atomic<int> inside = 0;
  pool.for_each(5, [&](size_t index) {
    if (index > 0) ++inside;
    while (index > 0 && inside < 4) std::this_thread::sleep_for(1ms);
  });
  for (const size_t refused : {0, 3}) {
    std::atomic<size_t> sent = 0;
    const auto request = [&](size_t index) {
      ++sent;
      if (index >= refused) throw Error("refused");
    };
    EXPECT_EQ(error_of([&] { pool.for_each(100, request); }), "refused");
    EXPECT_LE(sent, refused == 0 ? 1 : refused + 4);
  }
}

TEST(ApiErrorTest, TellsRefusalsApartThatShareACode) {
  using Kind = ApiError::Kind;
  const auto kind = [](int code, const std::string& body) { return ApiError(code, yaml(body)).kind; };
  EXPECT_EQ(kind(409, "reason: AlreadyExists"), Kind::kAlreadyExists);
  EXPECT_EQ(kind(409, "reason: Conflict"), Kind::kConflict);
  EXPECT_EQ(kind(422, "message: Pod is invalid"), Kind::kInvalid);
  EXPECT_EQ(kind(422, "message: ValidatingAdmissionPolicy p denied request"), Kind::kOther);
  EXPECT_EQ(kind(400, "message: admission webhook w denied the request"), Kind::kOther);
  EXPECT_EQ(kind(504, "details: {causes: [{reason: ResourceVersionTooLarge}]}"), Kind::kVersionLost);
  EXPECT_EQ(kind(504, "message: Timeout"), Kind::kOther);
}

TEST(BackoffTest, GrowsWithJitterWithinItsBounds) {
  Backoff backoff(800ms, 30s);
  EXPECT_LE(backoff.next(), 1200ms);
  std::set<Milliseconds> pauses;
  for (int i = 0; i < 50; ++i) pauses.insert(backoff.next());
  EXPECT_GE(*pauses.begin(), 1600ms);
  EXPECT_GE(*pauses.rbegin(), 20s);
  EXPECT_LE(*pauses.rbegin(), 30s);
  EXPECT_GT(pauses.size(), 20);
  backoff.reset();
  EXPECT_LE(backoff.next(), 1200ms);
}

TEST(EventRateLimiterTest, AllowsEachKeyABurstAndThenOneEveryFewMinutes) {
  EventRateLimiter limiter;
  const Clock::time_point start;
  int allowed = 0;
  for (int i = 0; i < 100; ++i) allowed += limiter.allow("a", start) ? 1 : 0;
  EXPECT_EQ(allowed, 25);
  EXPECT_TRUE(limiter.allow("b", start));
  EXPECT_TRUE(limiter.allow("a", start + 5min));
  EXPECT_FALSE(limiter.allow("a", start + 5min));
}

TEST(Timestamp, ReadsZonesAndFractions) {
  EXPECT_EQ(timestamp(parse_timestamp("2030-01-02T03:04:05.678+01:30").value()), "2030-01-02T01:34:05Z");
  EXPECT_EQ(timestamp(parse_timestamp("2030-01-02T03:04:05Z").value() + 42us, true),
            "2030-01-02T03:04:05.000042Z");
  EXPECT_FALSE(parse_timestamp("soon"));
  EXPECT_GT(parse_timestamp("9999-01-01T00:00:00Z"), parse_timestamp("2100-01-01T00:00:00Z"));
  EXPECT_LT(parse_timestamp("0001-01-01T00:00:00Z"), parse_timestamp("2000-01-01T00:00:00Z"));
}

}  // namespace
}  // namespace gradkeel::kube
