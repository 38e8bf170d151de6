// The bytes between sidecars. A test that fails here means that an older sidecar would misread a newer one:
// undo the change, or raise the version in kPeerProtocol.

#include "common/text/text.h"
#include "sidecar/peer/messages/messages.h"
#include "support/errors.h"

namespace gradkeel {
namespace {

// The spaces in `hex` only part the fields.
void expect_hex(std::string_view bytes, std::string hex) {
  std::erase(hex, ' ');
  EXPECT_EQ(to_hex(bytes), hex);
}

template <typename T>
void expect_bytes(const T& message, const std::string& hex) {
  const std::string bytes = to_wire(message);
  expect_hex(bytes, hex);
  if constexpr (requires { T::kBytes; }) {
    EXPECT_EQ(bytes.size(), T::kBytes);
  }
  EXPECT_EQ(to_wire(from_wire<T>(bytes)), bytes);
  EXPECT_THROW(from_wire<T>(bytes + 'x'), Error);
  for (size_t size = 0; size < bytes.size(); ++size) EXPECT_THROW(from_wire<T>(bytes.substr(0, size)), Error);
}

constexpr Signature kCall{0x11, 0x12, 0x13, 0x14, Op::kReduce, DType::kFloat16, Reduction::kMax, 1};
const std::string kCallHex = "1100000000000000 1200000000000000 1300000000000000 14000000 01 03 05 01";
const std::string kNoTagHex(48, '0');

Report full_report() {
  return {.node = "n1",
          .launched = true,
          .query = 7,
          .suspect = 3,
          .late_warning = "w",
          .ranks = {{.presence = RankReport::Presence::kConnected,
                     .generation = 2,
                     .frozen = true,
                     .in_call = true,
                     .peer = 1,
                     .gpu = "g",
                     .calls = {{0x21, 0x23}},
                     .last = CallReport{{0x21, 0x22}, kCall, RankSet({1, 3})},
                     .diagnostics = RankReport::Diagnostics{"s", "o"},
                     .is_watched = true,
                     .communicators = {{0x31, {4, 3, 9, {5, 6, 7}, 8, 2, true, false, true, false, kCall}}},
                     .latest_communicator = 0x31,
                     .watched_waits = {{kCall, {2}, true}},
                     .other_calls = {{{0x41, 0x42}, kCall, RankSet({3})}},
                     .blocked = 5}},
          .call_query = CallQuery{0x31, -1, 8},
          .answers = {{{0x32, 3, 0}, {{3, kCall, true}}}},
          .long_calls = {{{0x31, 7}, 0x1000}},
          .wants_presence = true,
          .failed_exits = 2,
          .is_idle = true,
          .stack_query = 3,
          .stacks = {{RankSet({2}), "s", "y"}},
          .is_debugging = true};
}

TEST(GoldenBytes, OfTheProtocolsName) { EXPECT_EQ(kPeerProtocol, "gradkeel0004"); }

TEST(GoldenBytes, OfAHandshakeClaim) {
  expect_bytes(HandshakeClaim{0x0102030405060708, 2, 3, 4, -1, {.encryption = Encryption::kTls}},
               "0807060504030201 0200000000000000 0300000000000000 04000000 ffffffff 00 01");
  expect_bytes(LinkSettings{.compression = Compression::kBfloat16}, "01 00");
}

TEST(GoldenBytes, OfAFrameHeader) {
  expect_bytes(FrameHeader{{1, 2, 3}, 0x0405, FrameKind::kTransfer},
               "0100000000000000 0200000000000000 0300000000000000 05040000 01000000");
}

TEST(GoldenBytes, OfACallDigest) {
  const std::string rest = "0200000000000000 0300000000000000 e803000000000000";
  expect_bytes(CallDigest{8, false, 2, 3, 1us}, "1100000000000000" + rest);
  expect_bytes(CallDigest{8, true, 2, 3, 1us}, "1000000000000000" + rest);
  expect_bytes(CallDigest{0, false, 2, 3, 1us}, "0000000000000000" + rest);
}

TEST(GoldenBytes, OfARanksCall) { expect_bytes(RankCall{9, kCall}, "09000000 00000000" + kCallHex); }

TEST(GoldenBytes, OfAnAllToAllsSizes) {
  expect_hex(list_to_wire<uint64_t>({1, 0x0203}), "0100000000000000 0302000000000000");
}

TEST(GoldenBytes, OfATransfer) {
  const TransferMessage transfer{1, 2, 3, 4, 5, 6, 7, 8, TransferMessage::Kind::kData, DType::kInt32,
                                 1, 3, 1};
  expect_bytes(transfer,
               "0100000000000000 0200000000000000 0300000000000000 0400000000000000 0500000000000000"
               "06000000 07000000 08000000 02 09 01 03 0100000000000000");
  EXPECT_EQ(to_wire(transfer).size(), kTransferBytes);
}

TEST(GoldenBytes, OfAReport) {
  expect_bytes(full_report(),
               "02000000 6e31  01  0700000000000000  03000000  01000000 77"  // up to the late warning
               "01000000  01 02000000 01 01 00 01000000  01000000 67"        // one rank, up to its GPU
               "01000000 2100000000000000 2300000000000000"                  // its calls
               "01 2100000000000000 2200000000000000" +                      // its last one
                   kCallHex +
                   "01000000 01000000 02000000 02000000"                               // that one's members
                   "01 01000000 73 01000000 6f"                                        // its diagnostics
                   "01  01000000 3100000000000000 04000000 03000000 0900000000000000"  // its communicator
                   "0500000000000000 0600000000000000 0700000000000000 0800000000000000 0200000000000000"
                   "01 00 01 00 01" +
                   kCallHex + "3100000000000000 01000000" + kCallHex +
                   "01000000 02000000 01"  // its watched wait
                   "01000000 4100000000000000 4200000000000000" +
                   kCallHex +
                   "01000000 03000000 01000000 01000000  0500000000000000"  // its other call, and `blocked`
                   "01 3100000000000000 ffffffff 0800000000000000"          // the query
                   "01000000 3200000000000000 03000000 0000000000000000 01000000 03000000" +
                   kCallHex +
                   "01"                                                   // an answer
                   "01000000 3100000000000000 0700000000000000 00100000"  // a long call
                   "01 0200000000000000 01 0300000000000000"              // up to the query for stacks
                   "01000000 01000000 02000000 01000000 01000000 01000000 73 01000000 79"  // a stack
                   "01");
}

TEST(GoldenBytes, OfEachControlFrame) {
  const Cause cause{Cause::Kind::kHang, "late", 1, 2, 3, 4};
  EXPECT_EQ(cause.to_string(), "late\ngradkeel-cause Hang code=1 rank=2 worker=3 time=4");
  const std::string size_hex = to_hex(bytes_of(static_cast<uint32_t>(cause.to_string().size())));
  expect_hex(to_frame(FailMessage{cause}), kNoTagHex + size_hex + "02000000" + to_hex(cause.to_string()));
  expect_hex(to_frame(StopMessage{cause}), kNoTagHex + size_hex + "03000000" + to_hex(cause.to_string()));
  expect_hex(to_frame(ReportMessage{5, 6, {}}),
             "0500000000000000 0600000000000000 0000000000000000 39000000 04000000"
             "00000000 00 0000000000000000 ffffffff 00000000 00000000 00 00000000 00000000"
             "00 0000000000000000 00 0000000000000000 00000000 00");
  expect_hex(to_frame(HeartbeatMessage{}), kNoTagHex + "00000000 05000000");
  expect_hex(to_frame(GoodbyeMessage{}), kNoTagHex + "00000000 06000000");
  expect_hex(to_frame(GroupFailMessage{5, 6, cause, {2, 7}}),
             "0500000000000000 0600000000000000 0000000000000000 46000000 07000000" + size_hex +
                 to_hex(cause.to_string()) + "02000000 02000000 07000000");
}

TEST(ControlFrame, IsReadAsItWasWritten) {
  const Cause cause{Cause::Kind::kHang, "late", 1, 2, 3, 4};
  const std::vector<ControlMessage> messages{
      FailMessage{cause}, StopMessage{cause}, ReportMessage{5, 6, full_report()},
      HeartbeatMessage{}, GoodbyeMessage{},   GroupFailMessage{5, 6, cause, {2, 7}}};
  ASSERT_EQ(messages.size(), std::variant_size_v<ControlMessage>) << "pin a new message's bytes too";
  for (const ControlMessage& message : messages) {
    const std::string frame = to_frame(message);
    const auto header = from_wire<FrameHeader>(frame.substr(0, FrameHeader::kBytes));
    EXPECT_EQ(to_frame(from_frame(header, frame.substr(FrameHeader::kBytes))), frame);
  }
}

TEST(WireFormat, RefusesAnEnumOutOfRangeAndACountBeyondTheBytes) {
  EXPECT_THROW(from_wire<Signature>(to_wire(Signature{.op = static_cast<Op>(kOpCount)})), Error);
  EXPECT_THROW(from_wire<TransferMessage>(to_wire(TransferMessage{.kind = TransferMessage::Kind::kSent})),
               Error);
  EXPECT_THROW(from_wire<FrameHeader>(to_wire(FrameHeader{.kind = static_cast<FrameKind>(200)})), Error);
  EXPECT_THAT(error_of([] { from_wire<Report>("\xff\xff\xff\xff"); }), HasSubstr("cut short"));
}

TEST(Report, IsReadAsItWasWrittenAndRefusedIfItDoesNotFitTheJob) {
  const auto report = from_wire<Report>(to_wire(full_report()));
  EXPECT_EQ(report, full_report());
  report.validate(1, 4);
  EXPECT_THAT(error_of([&] { report.validate(1, 3); }), HasSubstr("out of bounds"));
  EXPECT_THAT(error_of([&] { report.validate(2, 4); }), HasSubstr("wrong ranks"));
  const Report stray{.stacks = {{RankSet({4}), "s"}}};
  EXPECT_THAT(error_of([&] { stray.validate(0, 4); }), HasSubstr("out of bounds"));
}

TEST(RankSet, KeepsEvenlySpacedRanksAsOneRun) {
  EXPECT_EQ(RankSet({9, 1, 5, 13}).runs.size(), 1);
  EXPECT_EQ(RankSet({7, 0, 1, 2, 20, 4}).list(), (std::vector{0, 1, 2, 4, 7, 20}));
}

}  // namespace
}  // namespace gradkeel
