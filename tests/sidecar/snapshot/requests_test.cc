// One sidecar's snapshot socket, as ranks use it and misuse it.
#include <filesystem>

#include "sidecar/snapshot/test_pod.h"

namespace gradkeel::snapshot {
namespace {

using Json = nlohmann::json;

TEST(SnapshotSocket, SaysWhereItRunsInTheLatestAttempt) {
  TestPod pod("a", {.node = "node-1", .worker = 2, .workers = 3, .in_place = true, .on_cluster = true});
  Json expected{{"protocol", 1}, {"job", "job-id"},  {"node", "node-1"},   {"worker", 2},
                {"workers", 3},  {"in_place", true}, {"on_cluster", true}, {"own_container", false}};
  EXPECT_EQ(pod.client.ask({{"op", "hello"}}), expected);
  pod.service.start_attempt({4, 1, {{"b"}, {"a"}}});
  expected.update({{"worker", 1}, {"workers", 2}});
  EXPECT_EQ(pod.client.ask({{"op", "hello"}}), expected);
  EXPECT_EQ(std::filesystem::status(pod.path).permissions(), std::filesystem::perms(0666));
}

TEST(SnapshotSocket, APartCountsOnceCommittedAndOutlivesItsConnectionAndAttempt) {
  TestPod pod;
  start_attempt(0, {&pod});
  pod.connect().save({"1"}, "");
  const uint64_t buffer = pod.connect().write({"2"}, "1");
  EXPECT_FALSE(pod.client.has({"2"}));
  start_attempt(1, {&pod});
  EXPECT_THAT(pod.client.ask(TestPart{"2"}.request("commit", {{"partner", -1}})).dump(),
              HasSubstr("is not writing"));
  EXPECT_EQ(pod.client.ask({{"op", "list"}}),
            Json::parse(R"({"parts": [{"name": "model", "save": "1", "rank": 0,
      "step": 7, "ranks": 4, "bytes": 1000, "note": "a note", "role": "own", "partner": -1}]})"));
  EXPECT_EQ(pod.client.save({"3"}, "1"), buffer);
  EXPECT_TRUE(pod.client.has({"1"}));
  EXPECT_TRUE(pod.client.has({"3"}));
  EXPECT_EQ(pod.client.copy_of({"3"}), "none");
  EXPECT_EQ(pod.client.copy_of({"no such save"}), "none");
}

TEST(SnapshotSocket, APartThatDoesNotFitIsRefusedWithTheShortfallAndTheKeptSaveStays) {
  TestPod pod;
  pod.client.save({"1"}, "");
  const TestPart large{"2", 0, 8 * kMiB};
  pod.room = capacity_for(large.bytes) - 3 * kMiB;
  EXPECT_EQ(pod.client.ask(large.begin_request("1"))["error"],
            "the sidecar cannot hold rank 0's part of step 7, which needs 8.07 MiB: 3.00 MiB of memory is "
            "lacking under the sidecar's limit of 1.00 GiB");
  EXPECT_FALSE(pod.client.descriptor);
  const Json room = pod.client.ask({{"op", "room"}, {"name", "model"}});
  EXPECT_EQ(room["held"], capacity_for(1000));
  EXPECT_EQ(room["rooms"][1], (Json{{"limit", TestPod::kLimit}, {"free", pod.room.load()}}));
  EXPECT_TRUE(pod.client.has({"1"}));

  pod.room += 3 * kMiB;
  pod.client.save(large, "1");
  pod.room = 0;
  pod.client.save({"3", 0, large.bytes}, "1");  // needs no new memory
}

TEST(SnapshotSocket, FeedsTheMetrics) {
  TestPod first("a");
  TestPod second("b");
  start_attempt(0, {&first, &second});
  EXPECT_THAT(first.metrics.scrape(), testing::Not(HasSubstr("gradkeel_snapshot")));
  first.client.save({"1"}, "", 1);
  EXPECT_EQ(first.client.copy_of({"1"}), "done");
  first.client.succeed(
      {{"op", "report"}, {"name", "model"}, {"event", "skipped"}, {"step", 8}, {"seconds", 0}});
  EXPECT_EQ(first.metric("gradkeel_snapshot_memory_bytes", "own"), capacity_for(1000));
  EXPECT_EQ(second.metric("gradkeel_snapshot_memory_bytes", "copy"), capacity_for(1000));
  EXPECT_EQ(first.metric("gradkeel_snapshot_step", "partner"), 7);
  EXPECT_EQ(first.metric("gradkeel_snapshot_skipped_saves_total"), 1);
}

TEST(SnapshotSocket, AMalformedRequestGetsAnErrorThatNamesTheCauseAndChangesNothing) {
  TestPod pod;
  pod.client.save({"1"}, "");
  pod.client.write({"2"}, "1");
  const auto begin_with = [](const char* key, const Json& value) {
    Json request = TestPart{"3"}.begin_request("");
    request[key] = value;
    return request.dump();
  };
  const auto report = [](const char* event, double seconds) {
    return Json{{"op", "report"}, {"name", ""}, {"event", event}, {"step", 1}, {"seconds", seconds}}.dump();
  };
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "one JSON object"},
      {"[]", "one JSON object"},
      {"{\"op\": \"\xff\"}", "one JSON object"},
      {"{\"op\": " + std::string(50000, '[') + std::string(50000, ']') + '}', "\"op\" must be text"},
      {std::string(kLongestRequest + 1, ' '), "at most 131072 bytes"},
      {"{}", "lacks \"op\""},
      {R"({"op": "erase"})", "no request \"erase\""},
      {R"({"op": "begin"})", "lacks \"name\""},
      {begin_with("name", std::string(257, 'n')), "\"name\" must be text of at most 256 bytes"},
      {begin_with("save", ""), "save must have 1 to 256 bytes"},
      {begin_with("note", std::string(kLongestNote + 1, 'n')), "\"note\" must be text of at most 16384"},
      {begin_with("keep", nullptr), "\"keep\" must be text"},
      {begin_with("keep", "3"), "both written and kept"},
      {begin_with("rank", -1), "\"rank\" must be a whole number"},
      {begin_with("rank", 4), "4 ranks has no rank 4"},
      {begin_with("ranks", int64_t{1} << 32), "\"ranks\" must be a whole number"},
      {begin_with("step", UINT64_MAX), "\"step\" must be a whole number"},
      {begin_with("bytes", 1.5), "\"bytes\" must be a whole number"},
      {begin_with("bytes", kLargestPart + 1), "\"bytes\" must be a whole number"},
      {TestPart{"1"}.request("commit", {{"partner", -1}}).dump(), "is not writing"},
      {TestPart{"2"}.request("commit", {{"partner", 0}}).dump(), "must be another worker"},
      {TestPart{"2"}.request("open").dump(), "no whole part"},
      {TestPart{"1"}.request("wait", {{"seconds", -1}}).dump(), "\"seconds\" must be a number"},
      {TestPart{"1"}.request("hand_over", {{"worker", 1}, {"send", 1}}).dump(), "true or false"},
      {TestPart{"1"}.request("hand_over", {{"worker", 1}, {"send", true}}).dump(), "only to another worker"},
      {report("exploded", 0), "event \"exploded\""},
  };
  for (const auto& [line, cause] : cases) {
    EXPECT_THAT(pod.client.ask_line(line).value("error", "no error"), HasSubstr(cause))
        << line.substr(0, 200);
    EXPECT_FALSE(pod.client.descriptor);
  }
  pod.client.succeed(TestPart{"2"}.request("commit", {{"partner", -1}}));
  EXPECT_EQ(pod.client.parts(), "1/0 own, 2/0 own");
}

TEST(SnapshotSocket, TheLongestNoteFitsHoweverItIsEscaped) {
  TestPod pod;
  Json request = TestPart{"1"}.begin_request("");
  request["note"] = std::string(kLongestNote, '\1');
  pod.client.succeed(request);
  pod.client.succeed(TestPart{"1"}.request("commit", {{"partner", -1}}));
  EXPECT_EQ(pod.client.ask({{"op", "list"}})["parts"][0]["note"], request["note"]);
}

TEST(SnapshotSocket, RequestsMayComeInPiecesOrTogetherAndOneClientHoldsUpNoOther) {
  TestPod pod;
  TestClient slow = pod.connect();
  write_all(slow.socket.get(), R"({"op": "li)");
  const TestClient deaf = pod.connect();
  const std::string hello = "{\"op\": \"hello\"}\n";
  while (::send(deaf.socket.get(), hello.data(), hello.size(), MSG_DONTWAIT) > 0) {
  }
  pod.client.save({"1"}, "");
  write_all(slow.socket.get(), "st\"}\n" + hello);
  EXPECT_EQ(slow.read_reply()["parts"].size(), 1);
  EXPECT_EQ(slow.read_reply()["protocol"], 1);
}

TEST(SnapshotSocket, TheNumberOfClientsIsBounded) {
  TestPod pod("a", {.most_clients = 2});
  std::optional<TestClient> second = pod.connect();
  second->succeed({{"op", "hello"}});
  EXPECT_THAT(pod.connect().read_reply().dump(), HasSubstr("2 clients"));
  second.reset();
  EXPECT_TRUE(eventually([&] {
    TestClient next = pod.connect();
    const std::string hello = "{\"op\": \"hello\"}\n";
    ::send(next.socket.get(), hello.data(), hello.size(), MSG_NOSIGNAL);
    return next.read_reply().contains("protocol");
  }));
}

}  // namespace
}  // namespace gradkeel::snapshot
