// What someone between two sidecars can see and do, and what becomes of workers whose LinkSettings differ.
#include <future>

#include "sidecar/snapshot/test_pod.h"
#include "support/job_in_process.h"
#include "support/relay.h"

namespace gradkeel {
namespace {

using Towards = Relay::Towards;

constexpr LinkSettings kWithTls{.encryption = Encryption::kTls};
constexpr LinkSettings kWithBfloat16{.compression = Compression::kBfloat16};
constexpr std::string_view kMarker = "the model's precious weights";

std::string many_markers() {
  std::string text;
  while (text.size() < 200'000) text += kMarker;
  return text;
}

class Eavesdropper : public testing::TestWithParam<Encryption> {
 protected:
  const LinkSettings links{.encryption = GetParam()};
  const bool can_read = GetParam() == Encryption::kNone;
};
INSTANTIATE_TEST_SUITE_P(, Eavesdropper, testing::Values(Encryption::kNone, Encryption::kTls),
                         [](const auto& each) { return std::string(name_of(each.param)); });

TEST_P(Eavesdropper, ReadsATensorOnlyWithoutTls) {
  std::deque<Relay> relays;
  const JobInProcess job(JobShape{"1,1", Ranks::kOnCpus, links});
  for (const Address& address : job.addresses) relays.emplace_back(address);
  for (int worker = 0; worker < 2; ++worker) {
    Membership relayed = job.membership(worker);
    relayed.attempt = 1;
    relayed.address_of = [&](int other) { return relays.at(other).address(); };
    job.servers[worker]->restart(relayed);
  }
  const std::string text = many_markers();
  job.on_each_rank([&](const TestRank& me) {
    std::vector<char> tensor(text.size());
    if (me.rank == 0) text.copy(tensor.data(), text.size());
    EXPECT_EQ(
        me.world.run({.op = GRADKEEL_BROADCAST, .type = GRADKEEL_UINT8}, {buffer(tensor)}, {buffer(tensor)}),
        "ok");
    EXPECT_TRUE(std::ranges::equal(tensor, text));
  });
  EXPECT_GT(relays[0].bytes_seen() + relays[1].bytes_seen(), text.size());
  EXPECT_EQ(relays[0].has_seen(kMarker) || relays[1].has_seen(kMarker), can_read);
}

TEST_P(Eavesdropper, ReadsASnapshotOnlyWithoutTls) {
  snapshot::Config config = snapshot::TestPod::patient();
  config.links = links;
  snapshot::TestPod owner("a", config);
  snapshot::TestPod partner("b", config);
  Relay relay({kLoopback, partner.port.member.port});
  partner.port.member.port = relay.address().port;
  snapshot::start_attempt(0, {&owner, &partner});
  const snapshot::TestPart part{"1", 0, 3 * snapshot::kMiB + 1};
  owner.client.save(part, "", 1);
  EXPECT_EQ(owner.client.copy_of(part), "done");
  EXPECT_TRUE(partner.client.has(part));
  EXPECT_GT(relay.bytes_seen(), part.bytes);
  EXPECT_EQ(relay.has_seen(part.content().substr(5000, 32)), can_read);
  EXPECT_EQ(relay.has_seen(part.label().note), can_read);
}

Membership one_of_two(int worker, LinkSettings links, const Address& other = {}) {
  return {"job-id", 0,    "the job's secret", RankMap({1, 1}), worker, [other](int) { return other; },
          "",       links};
}

// Worker 0, which only listens.
struct ListeningWorker {
  explicit ListeningWorker(LinkSettings links, Fd listener = listen_tcp({kLoopback}))
      : address(local_address(listener.get())),
        transport(one_of_two(0, links), std::move(listener), failure,
                  {.on_stop = [this](const Cause& cause) { stopped.set_value(cause.to_string()); }}) {}

  const Address address;
  AttemptFailure failure;
  std::promise<std::string> stopped;
  Transport transport;
};

std::string error_of_dialling(const Membership& membership) {
  return error_of([&] { dial(credentials_of(membership), 0, membership.address_of(0), 120s); });
}

TEST(Tampering, AFlippedBitEndsAnEncryptedConnectionAndDeliversNothing) {
  ListeningWorker listener(kWithTls);
  const Relay relay(listener.address, {{Towards::kListener, 50'000}});
  Connection connection(dial(credentials_of(one_of_two(1, kWithTls)), 0, relay.address(), 120s), 0);
  const std::string text = many_markers();
  connection.write(FrameKind::kTagged, {}, std::array{as_bytes(text)}, kNever);
  EXPECT_THAT(listener.stopped.get_future().get(), HasSubstr("damaged or changed on the way"));
  EXPECT_THROW(listener.transport.receive(1, {}, kNever), Error);
}

TEST(Tampering, TheEncryptionInAHandshakeCannotBeChangedOnTheWay) {
  constexpr size_t kInProof = handshake::kNonceBytes + HandshakeClaim::kBytes - 1;
  constexpr size_t kInReply = handshake::kChallengeBytes + kLinkSettingsBytes;
  for (const LinkSettings& listeners : {LinkSettings(), kWithTls}) {
    for (const Relay::Flips& flips :
         {Relay::Flips{{Towards::kListener, kInProof}}, Relay::Flips{{Towards::kDialler, kInReply}}}) {
      const ListeningWorker listener(listeners);
      const Relay relay(listener.address, flips);
      EXPECT_THAT(error_of_dialling(one_of_two(1, kWithTls, relay.address())),
                  HasSubstr("has a different secret"));
    }
  }
}

TEST(Tls, NeedsTheJobsSecret) {
  const ListeningWorker listener(kWithTls);
  Membership outsider = one_of_two(1, kWithTls, listener.address);
  outsider.secret = "a guess";
  EXPECT_THAT(error_of_dialling(outsider), HasSubstr("has a different secret"));
}

std::string await_bytes(ByteStream& stream, size_t size) {
  std::string bytes(size, '\0');
  for (size_t done = 0; !stream.fill(std::as_writable_bytes(std::span(bytes)), done);)
    stream.wait_readable(kNever);
  return bytes;
}

void send_short(ByteStream& stream, const std::string& bytes) {
  ASSERT_EQ(stream.write_some(std::array{as_bytes(bytes)}), bytes.size());
}

// Proves the secret to worker 0, claims TLS, and leaves the TLS handshake undone.
std::unique_ptr<ByteStream> dial_without_starting_tls(const Address& address) {
  auto stream = std::make_unique<SocketStream>(connect_tcp(address, kNever));
  const Credentials own = credentials_of(one_of_two(1, kWithTls));
  send_short(*stream,
             handshake::make_proof(own.secret, await_bytes(*stream, handshake::kChallengeBytes), own.claim));
  EXPECT_EQ(await_bytes(*stream, handshake::kReplyBytes)[0], static_cast<char>(handshake::Result::kAccepted));
  return stream;
}

TEST(Downgrade, AListenerHangsUpOnADiallerThatGoesOnInPlainText) {
  const snapshot::TestPeerPort port("a", credentials_of(one_of_two(0, kWithTls)),
                                    [](std::unique_ptr<ByteStream>) {});
  const std::unique_ptr<ByteStream> stream = dial_without_starting_tls({kLoopback, port.member.port});
  send_short(*stream, to_frame(HeartbeatMessage{}));
  EXPECT_THROW(await_bytes(*stream, 1 << 20), Error);
  EXPECT_EQ(port.accepted, 0);
}

TEST(Downgrade, ADiallerGivesUpOnAListenerThatGoesOnInPlainText) {
  const Fd listener = listen_tcp({kLoopback});
  auto error = std::async(std::launch::async, error_of_dialling,
                          one_of_two(1, kWithTls, local_address(listener.get())));
  wait_ready(listener.get(), POLLIN, kNever);
  SocketStream stream(accept_tcp(listener.get()));
  const Credentials own = credentials_of(one_of_two(0, kWithTls));
  const std::string challenge = handshake::make_challenge();
  send_short(stream, challenge);
  const std::string proof = await_bytes(stream, handshake::kProofBytes);
  send_short(stream, handshake::check_proof(own.secret, challenge, proof, own.claim, 2).reply +
                         to_frame(HeartbeatMessage{}));
  EXPECT_THAT(error.get(), HasSubstr("the TLS handshake has failed"));
}

TEST(Tls, AHandshakeThatStallsHoldsUpNoOther) {
  const Credentials own = credentials_of(one_of_two(0, kWithTls));
  const snapshot::TestPeerPort port("a", own, [](std::unique_ptr<ByteStream>) {});
  const Address address{kLoopback, port.member.port};
  const std::unique_ptr<ByteStream> stalled = dial_without_starting_tls(address);
  EXPECT_EQ(error_of_dialling(one_of_two(1, kWithTls, address)), "no error");
  EXPECT_TRUE(eventually([&] { return port.accepted == 1; }));
  // The listener has not had to give up the first for that.
  std::array<std::byte, 4096> unread{};
  size_t done = 0;
  EXPECT_EQ(error_of([&] { stalled->fill(unread, done); }), "no error");
}

TEST(WorkersThatDiffer, BothFailAtOnceWithTheSettingAndBothValues) {
  const auto expect = [](LinkSettings one, const char* about_one, LinkSettings other,
                         const char* about_other) {
    ListeningWorker listener(one);
    AttemptFailure failure;
    Transport dialler(one_of_two(1, other, listener.address), Fd(), failure);
    EXPECT_THAT(error_of([&] { dialler.send(0, {}, std::array{as_bytes(kMarker)}, kNever); }),
                HasSubstr(about_one));
    EXPECT_THAT(error_of([&] { dialler.receive(0, {}, kNever); }), HasSubstr(about_one));
    EXPECT_THAT(error_of([&] { listener.transport.receive(1, {}, kNever); }), HasSubstr(about_other));
  };
  const auto expect_both_ways = [&](LinkSettings links, const char* about_it, const char* about_none) {
    expect(links, about_it, {}, about_none);
    expect({}, about_none, links, about_it);
  };
  expect_both_ways(kWithTls, "has encryption: tls where this worker has none",
                   "has encryption: none where this worker has tls");
  expect_both_ways(kWithBfloat16, "has compression: bfloat16 where this worker has none",
                   "has compression: none where this worker has bfloat16");
  expect(kWithTls, "has compression: none where this worker has bfloat16, and has encryption: tls where",
         kWithBfloat16,
         "has compression: bfloat16 where this worker has none, and has encryption: none where");
}

}  // namespace
}  // namespace gradkeel
