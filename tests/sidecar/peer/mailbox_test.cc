// Posted receives, over a real socket, with the test's thread as the one that reads it.

#include "sidecar/peer/mailbox.h"

#include <sys/socket.h>

#include "common/text/text.h"
#include "support/errors.h"

namespace gradkeel {
namespace {

class PostedReceives : public testing::Test {
 protected:
  static constexpr int kWorker = 1;
  static constexpr size_t kHalf = 5000;

  PostedReceives() {
    std::array<int, 2> ends{};
    if (::socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) != 0) throw_errno("cannot make sockets");
    sender = Fd(std::get<0>(ends));
    connection.emplace(std::make_unique<SocketStream>(Fd(std::get<1>(ends))), kWorker);
  }

  static std::string header(const Tag& tag, uint32_t bytes = 2 * kHalf) {
    return to_wire(FrameHeader{tag, bytes});
  }

  // Into `first` and `second`.
  std::shared_ptr<PostedReceive> post(const Tag& tag) {
    const std::vector<std::span<std::byte>> parts{std::as_writable_bytes(std::span(first)),
                                                  std::as_writable_bytes(std::span(second))};
    auto receive = std::make_shared<PostedReceive>(kWorker, tag, parts, [this] { ++wakes; });
    mailbox.post(receive);
    return receive;
  }

  void arrive(const std::string& bytes) {
    write_all(sender.get(), bytes);
    const auto claim = [&](const FrameHeader& of) { return mailbox.claim(kWorker, of); };
    while (std::optional<Frame> frame = connection->read(claim)) {
      if (!frame->is_delivered) mailbox.put(kWorker, frame->header.tag, std::move(frame->payload));
    }
  }

  const std::string blank = std::string(kHalf, '-');
  const std::string as = std::string(kHalf, 'a');
  const std::string bs = std::string(kHalf, 'b');
  std::string first = blank;
  std::string second = blank;
  int wakes = 0;
  std::optional<uint64_t> lost_group;
  Mailbox mailbox{[this](int /*worker*/, uint64_t group) { return group == lost_group; }};
  Fd sender;
  std::optional<Connection> connection;
};

TEST_F(PostedReceives, AMessageIsWrittenStraightToItsPartsAndWakesOnlyItsReceiver) {
  const auto other = post({.step = 1});
  const auto receive = post({.step = 2});
  arrive(header({.step = 2}) + as + "b");
  EXPECT_FALSE(receive->is_over());
  arrive(bs.substr(1));
  ASSERT_TRUE(receive->has_arrived());
  EXPECT_FALSE(receive->take_payload());
  EXPECT_EQ(first + second, as + bs);
  EXPECT_FALSE(other->is_over());
  EXPECT_EQ(wakes, 1);
}

TEST_F(PostedReceives, MessagesThatBeganBeforeTheirReceivesAreKeptInOrder) {
  arrive(header({}) + as + as + header({}) + bs);
  const auto whole = post({});
  const auto begun = post({});
  arrive(bs);
  ASSERT_TRUE(whole->has_arrived() && begun->has_arrived());
  EXPECT_EQ(whole->take_payload().value().text(), as + as);
  EXPECT_EQ(begun->take_payload().value().text(), bs + bs);
  EXPECT_EQ(first + second, blank + blank);
}

TEST_F(PostedReceives, AMessageOfAnotherSizeIsNotWrittenToTheParts) {
  const auto receive = post({});
  arrive(header({}, 3 * kHalf) + as + as + as);
  EXPECT_EQ(receive->take_payload().value().size(), 3 * kHalf);
  EXPECT_EQ(first + second, blank + blank);
}

TEST_F(PostedReceives, NothingIsWrittenAfterAWithdrawalAndTheNextMessageIsWhole) {
  const auto withdrawn = post({});
  arrive(header({}) + as);
  mailbox.withdraw(*withdrawn);
  arrive(bs + header({.step = 1}, 4) + "next");
  EXPECT_FALSE(withdrawn->has_arrived());
  EXPECT_EQ(first + second, as + blank);
  EXPECT_EQ(post({.step = 1})->take_payload().value().text(), "next");
}

TEST_F(PostedReceives, AGroupThatFailsEndsItsOwnReceivesInMidMessage) {
  const auto other = post({.group = 1});
  const auto failed = post({.group = 2});
  arrive(header({.group = 2}) + as);
  lost_group = 2;
  mailbox.drop(2);
  EXPECT_EQ(wakes, 1);
  arrive(bs);
  EXPECT_TRUE(failed->is_over() && !failed->has_arrived());
  EXPECT_EQ(second, blank);
  EXPECT_FALSE(other->is_over());
  EXPECT_TRUE(post({.group = 2})->is_over());
}

}  // namespace
}  // namespace gradkeel
