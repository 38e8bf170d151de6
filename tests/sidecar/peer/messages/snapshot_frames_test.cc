// The bytes with which sidecars copy snapshots. wire_format_test.cc says what a failure here means.
#include "common/text/text.h"
#include "sidecar/peer/messages/snapshot_messages.h"
#include "support/errors.h"

namespace gradkeel {
namespace {

void expect_snapshot_frame(const SnapshotMessage& message, uint64_t kind, std::string hex) {
  const std::string frame = snapshot_frame(message);
  const auto header = from_wire<FrameHeader>(frame.substr(0, FrameHeader::kBytes));
  const std::string body = frame.substr(FrameHeader::kBytes);
  std::erase(hex, ' ');
  EXPECT_EQ(header.tag, Tag{kind});
  EXPECT_EQ(to_hex(body), hex);
  EXPECT_EQ(snapshot_frame(read_snapshot_frame(header, body)), frame);
  EXPECT_THROW(read_snapshot_frame(header, body + 'x'), Error);
  for (size_t size = 0; size < body.size(); ++size)
    EXPECT_THROW(read_snapshot_frame(header, body.substr(0, size)), Error);
}

TEST(SnapshotFrames, HaveFixedBytes) {
  EXPECT_EQ(kSnapshotStream, -2);
  expect_snapshot_frame(PartOffer{PartOffer::Kind::kHandOverIfHeld, {{"n", "s", 1}, 2, 3, 4, "t"}, "k", 5, 6},
                        0,
                        "02 01000000 6e 01000000 73 01000000 0200000000000000 03000000 0400000000000000 "
                        "01000000 74 01000000 6b 05000000 06000000");
  expect_snapshot_frame(PartAnswer{PartAnswer::Kind::kKept}, 1, "02 00000000");
  expect_snapshot_frame(PartAnswer{PartAnswer::Kind::kLeaving, "w"}, 1, "04 01000000 77");
  expect_snapshot_frame(PartConfirmation{}, 2, "");
  EXPECT_THAT(error_of([] { read_snapshot_frame({{3}}, ""); }), HasSubstr("unknown kind 3"));
  EXPECT_THAT(error_of([] { read_snapshot_frame({{1}}, std::string("\5\0\0\0\0", 5)); }),
              HasSubstr("out of bounds"));
}

}  // namespace
}  // namespace gradkeel
