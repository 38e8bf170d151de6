// Copies and hand-overs between pods, over loopback. To stop a part halfway, the test plays one of the ends.
#include <future>

#include "sidecar/snapshot/test_pod.h"

namespace gradkeel::snapshot {
namespace {

using Answer = PartAnswer::Kind;
using testing::StartsWith;

// More than the kernel buffers for a connection whose other end does not read.
constexpr uint64_t kLargePart = 24 * kMiB;

// A pod whose answers the test gives.
class ScriptedReceiver {
 public:
  PartStream next_stream() {
    std::unique_ptr<ByteStream> stream;
    EXPECT_TRUE(eventually([&] {
      const std::scoped_lock lock(mutex_);
      stream = std::move(latest_);
      return stream != nullptr;
    }));
    return {std::move(stream), 120s, {}};
  }

  void join(TestPod& sender, int attempt = 0) const {
    sender.service.start_attempt({attempt, 0, {sender.port.member, port_.member}});
  }

 private:
  std::mutex mutex_;
  std::unique_ptr<ByteStream> latest_;
  TestPeerPort port_{"scripted",
                     PartStream::credentials("secret", {}, "job-id", "scripted", PartStream::kReceiver),
                     [this](std::unique_ptr<ByteStream> stream) {
                       const std::scoped_lock lock(mutex_);
                       latest_ = std::move(stream);
                     }};
};

PartStream stream_to(const TestPod& pod) {
  const Member& member = pod.port.member;
  return {dial(PartStream::credentials("secret", {}, "job-id", member.name, PartStream::kSender),
               PartStream::kReceiver, {member.host, member.port}),
          120s,
          {}};
}

PartAnswer answer_on(PartStream& stream) {
  while (true) {
    if (PartAnswer answer = stream.receive<PartAnswer>(); answer.kind != Answer::kWait) return answer;
  }
}

// Offers the part, and sends the first half of it.
void send_half(PartStream& stream, const TestPart& part, const std::string& keep,
               PartOffer::Kind kind = PartOffer::Kind::kCopy) {
  stream.send(PartOffer{kind, part.label(), keep});
  ASSERT_EQ(answer_on(stream).kind, Answer::kSend);
  stream.send_bytes(as_bytes(part.content().substr(0, part.bytes / 2)), [] {});
}

void send_rest(PartStream& stream, const TestPart& part) {
  stream.send_bytes(as_bytes(part.content().substr(part.bytes / 2)), [] {});
}

// Takes the part's bytes and the confirmation. Throws Error if the sender hangs up first.
void take_part(PartStream& stream, const TestPart& part) {
  stream.receive_bytes({{.label = part.label()}, std::make_shared<Buffer>(part.bytes)}, [] {});
  stream.receive<PartConfirmation>();
}

// "kept", "staying: WHY" or "gone: WHY".
std::string hand_over(const TestPod& from, const TestPart& part, int worker, bool send) {
  const auto reply = from.connect().succeed(part.request("hand_over", {{"worker", worker}, {"send", send}}));
  if (reply.at("kept") == true && reply.at("staying") == true) return "kept";
  return (reply.at("staying") == true ? "staying: " : "gone: ") + reply.at("why").get<std::string>();
}

class SnapshotCopies : public testing::Test {
 protected:
  SnapshotCopies() { start_attempt(0, {&first, &second}); }

  TestPod first{"a"};
  TestPod second{"b"};
};

TEST_F(SnapshotCopies, GoBothWaysOverOneConnectionEachAndTakeTwoBuffersForEachRank) {
  constexpr uint64_t kBytes = kMiB + 3;
  std::string keep;
  for (const std::string save : {"1", "2", "3", "4", "5"}) {
    for (const int rank : {0, 1}) first.client.save({save, rank, kBytes}, keep, 1);
    second.client.save({save, 2, 0}, keep, 0);
    for (const int rank : {0, 1}) EXPECT_EQ(first.client.copy_of({save, rank}), "done");
    EXPECT_EQ(second.client.copy_of({save, 2}), "done");
    for (const int rank : {0, 1}) EXPECT_TRUE(second.client.has({save, rank, kBytes}));
    keep = save;
  }
  EXPECT_EQ(first.client.parts(),
            "4/0 own of 1, 4/1 own of 1, 4/2 copy of 1, 5/0 own of 1, 5/1 own of 1, 5/2 copy of 1");
  EXPECT_EQ(second.client.held(), 4 * capacity_for(kBytes) + 2 * capacity_for(0));
  EXPECT_EQ(first.port.accepted, 1);
  EXPECT_EQ(second.port.accepted, 1);
}

TEST_F(SnapshotCopies, APartnerKeepsItsPlaceInAListWhenWorkersAreRenumbered) {
  first.client.save({"1"}, "", 1);
  EXPECT_EQ(first.client.copy_of({"1"}), "done");
  TestPod third("c");
  start_attempt(1, {&second, &third, &first});
  EXPECT_EQ(first.client.parts(), "1/0 own of 0");
  EXPECT_EQ(second.client.parts(), "1/0 copy of 2");
  start_attempt(2, {&third, &first});
  EXPECT_EQ(first.client.parts(), "1/0 own");
  EXPECT_EQ(first.client.copy_of({"1"}), "none");
}

TEST_F(SnapshotCopies, APartnerWithoutRoomSaysHowMuchIsLacking) {
  const TestPart part{"1", 0, 8 * kMiB};
  second.room = capacity_for(part.bytes) - 5 * kMiB;
  first.client.save(part, "", 1);
  EXPECT_THAT(first.client.copy_of(part),
              testing::AllOf(StartsWith("failed: worker 1 "), HasSubstr("5.00 MiB of memory is lacking")));
  EXPECT_TRUE(first.client.has(part));
  EXPECT_EQ(second.client.held(), 0);
  EXPECT_EQ(first.failed_copies(), 1);
  first.client.save({"2"}, "1", 1);
  EXPECT_EQ(first.client.copy_of({"2"}), "done");
}

TEST_F(SnapshotCopies, OneFromAnotherAttemptIsRefusedAndDropsNothing) {
  second.client.save({"1", 1}, "");
  second.service.start_attempt({1, 1, {first.port.member, second.port.member}});
  first.client.save({"2"}, "", 1);
  EXPECT_THAT(first.client.copy_of({"2"}), HasSubstr("not in attempt 0"));
  EXPECT_EQ(second.client.parts(), "1/1 own");
}

TEST_F(SnapshotCopies, APodWithAnotherSecretOrNameGetsNone) {
  TestPod stranger("c", {.secret = "another secret"});
  Member earlier_owner = second.port.member;
  earlier_owner.name = "earlier owner of the address";
  first.service.start_attempt({0, 0, {first.port.member, stranger.port.member, earlier_owner}});
  for (const int partner : {1, 2}) first.client.save({"1", partner}, "", partner);
  EXPECT_THAT(first.client.copy_of({"1", 1}), HasSubstr("has a different secret"));
  EXPECT_THAT(first.client.copy_of({"1", 2}), StartsWith("failed"));
  EXPECT_EQ(stranger.port.accepted + second.port.accepted, 0);
}

TEST_F(SnapshotCopies, OneThatIsCutOffOrNotConfirmedDoesNotCount) {
  first.client.save({"1"}, "", 1);
  EXPECT_EQ(first.client.copy_of({"1"}), "done");
  for (const TestPart& part : {TestPart{"cut"}, TestPart{"unconfirmed"}}) {
    {
      PartStream stream = stream_to(second);
      send_half(stream, part, "1");
      if (part.save == "unconfirmed") send_rest(stream, part);
    }
    // A hand-over waits for a part that is on its way, so its answer shows how that has ended.
    PartStream asking = stream_to(second);
    asking.send(PartOffer{PartOffer::Kind::kHandOverIfHeld, part.label()});
    EXPECT_EQ(answer_on(asking).why, "it has no copy of the part");
  }
  EXPECT_EQ(second.client.parts(), "1/0 copy of 0");
  EXPECT_TRUE(second.client.has({"1"}));
  EXPECT_EQ(second.client.held(), 2 * capacity_for(1000));
}

TEST_F(SnapshotCopies, OneThatIsOvertakenWritesNothingToTheBufferThatItHasLost) {
  PartStream stream = stream_to(second);
  send_half(stream, {"1"}, "");
  first.client.save({"2"}, "", 1);
  EXPECT_EQ(first.client.copy_of({"2"}), "done");
  EXPECT_NE(error_of([&] {
              send_rest(stream, {"1"});
              stream.send(PartConfirmation{});
              answer_on(stream);
            }),
            "no error");
  EXPECT_EQ(second.client.held(), capacity_for(1000));
  EXPECT_TRUE(second.client.has({"2"}));
}

TEST_F(SnapshotCopies, ANewAttemptEndsOneThatIsComingIn) {
  PartStream stream = stream_to(second);
  send_half(stream, {"1"}, "");
  start_attempt(1, {&first, &second});
  EXPECT_THAT(error_of([&] { answer_on(stream); }), testing::AnyOf(HasSubstr("closed"), HasSubstr("reset")));
  EXPECT_EQ(second.client.parts(), "");
}

TEST_F(SnapshotCopies, AnOfferThatIsOutOfBoundsIsRefused) {
  PartStream stream = stream_to(second);
  const auto refusal = [&](const PartOffer& offer) {
    stream.send(offer);
    return answer_on(stream).why;
  };
  EXPECT_THAT(refusal({.label = TestPart{"1", 0, UINT64_MAX}.label()}), HasSubstr("may have at most"));
  EXPECT_THAT(refusal({.label = TestPart{"1", 9}.label()}), HasSubstr("has no rank 9"));
  EXPECT_THAT(refusal({.label = TestPart{"1"}.label(), .worker = 2}), HasSubstr("with a worker 2"));
  stream.send(PartConfirmation{});
  EXPECT_THAT(error_of([&] { answer_on(stream); }), HasSubstr("closed"));
}

TEST_F(SnapshotCopies, APartThatIsOverwrittenWhileItIsSentIsNeverConfirmed) {
  ScriptedReceiver receiver;
  receiver.join(first);
  const TestPart part{"1", 0, kLargePart};
  const uint64_t buffer = first.client.save(part, "", 1);
  PartStream stream = receiver.next_stream();
  EXPECT_EQ(stream.receive<PartOffer>().label, part.label());
  stream.send(PartAnswer{Answer::kSend});
  ASSERT_TRUE(stream.wait_readable(kNever));
  EXPECT_EQ(first.client.copy_of(part, 0.01), "sending");
  EXPECT_EQ(first.client.write({"2", 0, kLargePart}, ""), buffer);
  EXPECT_THAT(error_of([&] { take_part(stream, part); }), HasSubstr("closed"));
  EXPECT_EQ(first.failed_copies(), 0);
}

TEST_F(SnapshotCopies, ANewAttemptEndsOneThatIsGoingOutAndTheNextGetsThrough) {
  ScriptedReceiver receiver;
  receiver.join(first);
  first.client.save({"1"}, "", 1);
  PartStream old = receiver.next_stream();
  old.receive<PartOffer>();
  receiver.join(first, 1);
  EXPECT_EQ(first.client.copy_of({"1"}), "failed: a new attempt has begun");
  EXPECT_THAT(error_of([&] { old.receive<PartOffer>(); }), HasSubstr("closed"));

  first.client.save({"2"}, "1", 1);
  PartStream stream = receiver.next_stream();
  const auto offer = stream.receive<PartOffer>();
  EXPECT_EQ(std::pair(offer.attempt, offer.keep), std::pair(1, std::string("1")));
  stream.send(PartAnswer{Answer::kSend});
  take_part(stream, {"2"});
  EXPECT_EQ(first.client.copy_of({"2"}, 0), "sending");
  stream.send(PartAnswer{Answer::kKept});
  EXPECT_EQ(first.client.copy_of({"2"}), "done");
  EXPECT_EQ(first.failed_copies(), 0);
}

TEST_F(SnapshotCopies, APartnerThatHangsUpFailsOnlyThatCopy) {
  ScriptedReceiver receiver;
  receiver.join(first);
  first.client.save({"1"}, "", 1);
  receiver.next_stream().receive<PartOffer>();
  EXPECT_EQ(first.client.copy_of({"1"}), "failed: worker 1 has not taken it: the connection was closed");
  first.client.save({"2"}, "1", 1);
  EXPECT_EQ(receiver.next_stream().receive<PartOffer>().label.id.save, "2");
}

// Whether the wait that runs out is the handshake's or the next depends on the machine's load.
TEST(SnapshotStalls, EndACopyAndAHandOver) {
  TestPod pod("a", {.secret = "secret", .longest_stall = 200ms, .longest_hand_over_stall = 200ms});
  ScriptedReceiver receiver;
  receiver.join(pod);
  pod.client.save({"1"}, "", 1);
  const auto names_the_stall =
      testing::AnyOf(HasSubstr("no progress for 200 ms"), HasSubstr("does not answer"));
  EXPECT_THAT(pod.client.copy_of({"1"}), testing::AllOf(StartsWith("failed"), names_the_stall));
  EXPECT_THAT(hand_over(pod, {"1"}, 1, true), testing::AllOf(StartsWith("gone"), names_the_stall));
}

TEST(SnapshotStalls, DoNotKeepASidecarFromStopping) {
  std::optional<TestPod> pod(std::in_place);
  ScriptedReceiver receiver;
  receiver.join(*pod);
  pod->client.save({"1"}, "", 1);
  PartStream outgoing = receiver.next_stream();
  outgoing.receive<PartOffer>();
  PartStream incoming = stream_to(*pod);
  send_half(incoming, {"1", 1}, "");
  const PartStream idle = stream_to(*pod);
  const TestClient waiting = pod->connect();
  write_all(waiting.socket.get(), TestPart{"1"}.request("wait", {{"seconds", 1e300}}).dump() + '\n');
  const std::future<void> stopped = std::async(std::launch::async, [&] { pod.reset(); });
  EXPECT_EQ(stopped.wait_for(100s), std::future_status::ready);
}

using SnapshotHandOvers = SnapshotCopies;

TEST_F(SnapshotHandOvers, MarkACopyAndSendBytesOnlyIfAsked) {
  first.client.save({"1", 0}, "", 1);
  first.client.save({"1", 1}, "");
  EXPECT_EQ(first.client.copy_of({"1", 0}), "done");
  start_attempt(1, {&second});
  second.client.save({"2", 0}, "1");
  EXPECT_EQ(hand_over(first, {"1", 0}, 1, false), "kept");
  EXPECT_EQ(hand_over(first, {"1", 1}, 1, false),
            "staying: worker 1 has not taken it: it has no copy of the part");
  EXPECT_EQ(hand_over(first, {"1", 1}, 1, true), "kept");
  EXPECT_EQ(second.client.parts(), "1/0 handed_over, 1/1 handed_over, 2/0 own");
  EXPECT_TRUE(second.client.has({"1", 1}));
}

TEST_F(SnapshotHandOvers, LeaveAPodsOwnPartItsOwn) {
  first.client.save({"1"}, "", 1);
  EXPECT_EQ(first.client.copy_of({"1"}), "done");
  EXPECT_EQ(hand_over(second, {"1"}, 0, true), "kept");
  EXPECT_EQ(first.client.parts(), "1/0 own of 1");
}

TEST_F(SnapshotHandOvers, AreRefusedByAPodThatLacksRoomOrIsLeaving) {
  first.client.save({"1", 0}, "", 1);
  first.client.save({"1", 1}, "");
  EXPECT_EQ(first.client.copy_of({"1", 0}), "done");
  second.room = 0;
  EXPECT_THAT(hand_over(first, {"1", 1}, 1, true),
              testing::AllOf(StartsWith("staying"), HasSubstr("is lacking")));
  second.client.succeed({{"op", "leave"}});
  EXPECT_EQ(hand_over(first, {"1", 0}, 1, false), "gone: worker 1 has not taken it: it is leaving the job");
  EXPECT_EQ(second.client.parts(), "1/0 copy of 0");
}

TEST_F(SnapshotHandOvers, AreRefusedIfThePodLeavesBeforeTheLastByte) {
  PartStream stream = stream_to(second);
  send_half(stream, {"1"}, "", PartOffer::Kind::kHandOver);
  second.client.succeed({{"op", "leave"}});
  send_rest(stream, {"1"});
  stream.send(PartConfirmation{});
  EXPECT_EQ(answer_on(stream).kind, Answer::kLeaving);
  EXPECT_EQ(second.client.held(), 0);
}

TEST_F(SnapshotHandOvers, OfOnePartByTwoPodsAreBothKeptThoughAnAttemptBegins) {
  PartStream earlier = stream_to(second);
  send_half(earlier, {"1"}, "", PartOffer::Kind::kHandOver);
  PartStream later = stream_to(second);
  later.send(PartOffer{PartOffer::Kind::kHandOver, TestPart{"1"}.label()});
  EXPECT_EQ(later.receive<PartAnswer>().kind, Answer::kWait);
  start_attempt(1, {&second});
  send_rest(earlier, {"1"});
  earlier.send(PartConfirmation{});
  EXPECT_EQ(answer_on(earlier).kind, Answer::kKept);
  EXPECT_EQ(answer_on(later).kind, Answer::kKept);
  EXPECT_TRUE(second.client.has({"1"}));
}

TEST_F(SnapshotHandOvers, APodThatIsLeavingTakesCopiesUntilItsPartsAreRead) {
  second.client.succeed({{"op", "leave"}});
  first.client.save({"1"}, "", 1);
  EXPECT_EQ(first.client.copy_of({"1"}), "done");
  EXPECT_TRUE(second.client.has({"1"}));
  first.client.save({"2"}, "", 1);
  EXPECT_THAT(first.client.copy_of({"2"}), HasSubstr("leaving the job"));
  EXPECT_TRUE(second.client.has({"1"}));
  EXPECT_EQ(first.failed_copies(), 0);
}

}  // namespace
}  // namespace gradkeel::snapshot
