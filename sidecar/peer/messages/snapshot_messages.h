// What two sidecars say to one another to copy a part of a snapshot, which is one rank's share of one save:
//
//   sender:    PartOffer
//   receiver:  PartAnswer: kWait any number of times, and then kSend, or at once the last answer
//   sender:    the part's bytes, with no frame around them, and PartConfirmation
//   receiver:  PartAnswer: kKept, kRefused or kLeaving
//
// These travel on connections of their own, which outlast the attempts. They are plain values and pure
// functions, for any thread, and wire_format.cc lists their fields.
#pragma once

#include <variant>

#include "sidecar/peer/messages/messages.h"

namespace gradkeel {

// In place of an attempt's number, in the handshake of such a connection.
inline constexpr int64_t kSnapshotStream = -2;

struct PartId {
  std::string name;  // its Checkpointer's
  std::string save;
  int32_t rank = 0;

  bool operator==(const PartId&) const = default;
};

struct PartLabel {
  PartId id;
  int64_t step = 0;
  int32_t ranks = 0;
  uint64_t bytes = 0;
  std::string note;  // means something only to the Python package

  bool operator==(const PartLabel&) const = default;
};

struct PartOffer {
  enum class Kind : uint8_t {
    kCopy,
    kHandOver,        // the receiver is to answer for the part, and takes the bytes if it lacks them
    kHandOverIfHeld,  // the same, but no bytes are sent
  };

  Kind kind = Kind::kCopy;
  PartLabel label;

  // Only of a copy.
  std::string keep;     // the earlier save that stays
  int32_t attempt = 0;  // in which the part was begun
  int32_t worker = 0;   // the sender, in that attempt
};

struct PartAnswer {
  enum class Kind : uint8_t {
    kWait,  // the receiver is allocating, or the same part is coming from another pod
    kSend,
    kKept,
    kRefused,
    kLeaving,  // refused, since the receiver is leaving the job
  };

  Kind kind = Kind::kRefused;
  std::string why;
};

// The part was not overwritten while its bytes were sent. Otherwise the sender hangs up.
struct PartConfirmation {};

using SnapshotMessage = std::variant<PartOffer, PartAnswer, PartConfirmation>;

// A whole frame, header included.
std::string snapshot_frame(const SnapshotMessage& message);

// Throws Error unless it is such a frame, and well formed.
SnapshotMessage read_snapshot_frame(const FrameHeader& header, std::string_view body);

}  // namespace gradkeel
