// Everything that sidecars say to one another, and the functions that turn it into bytes and back.
//
// These are plain values and pure functions, for any thread. Each message is written field by field, in
// little-endian order, so the bytes do not depend on how a compiler lays out a struct. wire_format.cc lists
// the fields, and tests/sidecar/peer/messages/wire_format_test.cc pins the bytes.
#pragma once

#include <compare>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "common/ipc/messages.h"
#include "common/job/cause.h"
#include "common/job/link_settings.h"
#include "common/os/clock.h"
#include "sidecar/peer/messages/report.h"

namespace gradkeel {

// Opens every connection. Raise its last four letters with any change that an older sidecar would misread.
inline constexpr std::string_view kPeerProtocol = "gradkeel0004";

inline constexpr size_t kLinkSettingsBytes = 2;

// In the handshake: who the dialler is, and whom it expects.
struct HandshakeClaim {
  static constexpr size_t kBytes = 32 + kLinkSettingsBytes;

  uint64_t job = 0;  // digests of the job's id, and of its rank layout and settings
  uint64_t layout = 0;
  int64_t attempt = 0;
  int32_t from = 0;  // workers
  int32_t to = 0;
  LinkSettings links;
};

// Messages from one worker with one tag arrive in the order sent.
struct Tag {
  uint64_t group = 0;
  uint64_t collective = 0;
  uint64_t step = 0;

  auto operator<=>(const Tag&) const = default;
};

// After the handshake a connection carries frames: a FrameHeader, and then that many bytes.
enum class FrameKind : uint8_t {
  kTagged,    // a collective's data or agreement, kept until it is asked for by its tag
  kTransfer,  // a TransferMessage of kTransferBytes and then its data, handed over as it arrives
  kFail,      // this and the rest are the ControlMessages below, in their order
  kStop,
  kReport,
  kHeartbeat,
  kGoodbye,
  kGroupFail,
  kEnd,  // not a kind: new ones go above
};

struct FrameHeader {
  static constexpr size_t kBytes = 32;

  Tag tag;
  uint32_t bytes = 0;
  FrameKind kind{};
};

inline constexpr size_t kTransferBytes = 64;

// No collective of this attempt can succeed any more. This and the next two are passed on to every worker.
struct FailMessage {
  Cause cause;
};

// Every launcher is to stop its ranks.
struct StopMessage {
  Cause cause;
};

struct ReportMessage {
  uint64_t worker = 0;   // whose report it is; the sender may only be passing it on
  uint64_t version = 0;  // rises with each of that worker's reports
  Report report;
};

// Keeps a proxy or a firewall from dropping an idle connection.
struct HeartbeatMessage {};

// The connection is about to end, and that is no crash.
struct GoodbyeMessage {};

// A call on this group has timed out, so none on it can succeed any more. It is passed on to every worker.
struct GroupFailMessage {
  uint64_t group = 0;
  uint64_t waiting_rank = 0;  // whose call that was
  Cause cause;
  std::vector<int32_t> culprits;  // all the ranks that held it up, of which the cause blames the first
};

using ControlMessage =
    std::variant<FailMessage, StopMessage, ReportMessage, HeartbeatMessage, GoodbyeMessage, GroupFailMessage>;

// All that pods tell each other before a collective, as long as their ranks agree.
struct CallDigest {
  static constexpr size_t kBytes = 32;

  uint64_t signature = 0;  // a hash of 63 bits, or 0 if the pod's own ranks differ

  // The pod has freed this group's communicators since its last collective, so all must make new ones.
  bool lost_communicators = false;

  uint64_t largest_part = 0;
  uint64_t pairs = 0;      // in all-to-all, each pair's size enters at both its ends, and so cancels out
  Clock::duration wait{};  // of the pod's first rank to arrive, in the group's previous collective
};

// What one rank called. Pods exchange these once they have found that their ranks disagree.
struct RankCall {
  static constexpr size_t kBytes = 40;

  int32_t rank = 0;
  Signature signature;
};

// These are there for the types that wire_format.cc lists at its end.
template <typename T>
std::string to_wire(const T& message);

// Throws Error unless the bytes are exactly one such message, with every enum in range.
template <typename T>
T from_wire(std::string_view bytes);

// The same for messages that lie one after another, with no count ahead of them.
template <typename T>
std::string list_to_wire(const std::vector<T>& messages);
template <typename T>
std::vector<T> list_from_wire(std::string_view bytes);

// A whole frame, header included.
std::string to_frame(const ControlMessage& message);

// Throws Error unless it is a well-formed control frame.
ControlMessage from_frame(const FrameHeader& header, std::string_view body);

}  // namespace gradkeel
