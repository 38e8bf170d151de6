// What ranks and the launcher say to their sidecar on its Unix socket, and what it answers.
//
// These are plain values, for any thread. Both ends come from one image, so a struct is sent as its bytes.
// What crosses to another pod is written field by field instead: see sidecar/peer/messages.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>

#include "common/error/error.h"
#include "common/ipc/call.h"
#include "common/os/fd.h"

namespace gradkeel {

// Raise it with any change to this folder's structures. All parts of a pod come from one image.
inline constexpr uint32_t kProtocolVersion = 9;

inline constexpr const char* kSocketVariable = "GRADKEEL_SOCKET";

enum class MessageType : uint8_t {
  kHello,     // a Hello; a rank attaches its /proc/self/status, which the sidecar's container cannot open
  kWelcome,   // a Welcome; in the role kCollectives a rank gets its region with it
  kTransfer,  // a TransferMessage
  kFail,      // a Cause: why no collective of this job can succeed any more
  kStop,      // a Cause, for which every launcher stops its ranks
  kOpenGpu,   // empty from a rank; in answer, a GpuBufferLayout with the buffer's descriptor
  kRequest,   // a Request, to which the sidecar replies with one of the next two
  kAnswer,    // a number of bytes, and perhaps a descriptor
  kRefusal,   // text
  // Empty, to a launcher: a rank has joined, or none is meant to.
  kNoBypass,

  // What the monitor needs to know besides the call logs.
  kLaunched,      // from the launcher, as it starts the ranks
  kAllLaunched,   // to it, once every worker's has
  kExited,        // from it: the number of a rank whose process has ended
  kStackRequest,  // to a late rank and its launcher: that rank's number
  kStackReply,    // in answer: that number, then the rank's stack, or from the launcher its last output
  kPing,          // from the launcher, and back
  kWarning,       // to the launcher: text

  kReleaseGroup,  // from a rank: a GroupRelease

  // About the NCCL calls that a framework makes itself.
  kCallLog,      // from the plugin, after its hello: empty, with the descriptor of its NcclCallLog
  kWatching,     // empty, to a launcher: a plugin has connected
  kCheckExit,    // from such a launcher, before it reports how its ranks have ended: an ExitedRanks
  kExitChecked,  // in answer: a Cause if they gave up waiting for another rank, or else nothing

  kRestart,  // on the socket for restarts in place: a LauncherMessage

  // Empty from `gradkeel stacks`. In answer, the text of all ranks' stacks in pieces, and then an empty one.
  // To the launcher: the numbers of ranks to signal. It answers for each with that number and then its stack.
  kStacks,

  // One byte, 1 or 0. From the launcher: whether one of its ranks is in a debugger. To it: whether any rank
  // is.
  kDebugging,

  kGroupFailed,  // to a rank: a group's id, then the Cause for which its calls fail. Other groups go on
  // To the launcher: a rank's number, then the Cause of a group's failure that its program has just been
  // given. With no Cause, the program has dealt with that and gone on.
  kGroupError,

  kReleaseGroupMemory,  // from a rank: the id of a group whose memory it has unmapped
};

struct Message {
  MessageType type{};
  std::string body;
  Fd attachment;
};

inline constexpr int32_t kNoRank = -1;  // the launcher, or a probe

// What a rank's connection is for. One process may have connections in several roles at once.
enum class Role : uint64_t {  // NOLINT(performance-enum-size): no padding
  // The sidecar serves its collectives, sends and stores. A rank has at most one of these.
  kCollectives,
  // It only asks for the job's placement and reports what it owns: the requests kSetting and kSetOwned. A
  // rank may have any number, in either aggregation mode, and has not joined the job by making one.
  kPlacement,
  // The NCCL plugin hands over its call log, and answers requests for the stack. It gets no welcome.
  kNcclPlugin,
};

struct Hello {
  uint32_t version = kProtocolVersion;
  int32_t rank = kNoRank;
  uint64_t memory_limit = 0;
  Role role = Role::kCollectives;
  std::array<char, 64>
      gpu{};  // from the plugin: a UUID, which names the rank if `rank` is not one of the pod's
};

// Those of one process that has failed, or none if all have succeeded.
struct ExitedRanks {
  int32_t first = 0;
  int32_t count = 0;
};

inline constexpr Milliseconds kPingPeriod = 1s;

struct Welcome {
  int32_t world_size = 0;
  int32_t metrics_port = 0;
  int32_t pings_allowed = 0;   // to go unanswered before the sidecar counts as dead; 0 is any number
  std::array<char, 64> gpu{};  // the UUID of the rank's own, if it has one
  std::array<char, 256> node{};
  int32_t first_rank = 0;  // of the pod
  int32_t ranks_in_pod = 0;
};

// What a rank asks of its sidecar for its stores and its shared memory.
struct Request {
  enum class Kind : uint64_t {  // NOLINT(performance-enum-size): no padding
    kSetting,                   // in answer, its GPU's capacity, and a file that holds the job's placement
    kAllocate,                  // at least `bytes` for the store; in answer, how many, and their descriptor
    kUndo,                      // free what was last allocated for it
    kClose,                     // free all of it
    kSetOwned,                  // for the metrics
    kMakeBuffer,       // a shared buffer of `bytes`, with `store` for its number; in answer, its descriptor
    kFreeBuffer,       // the one with that number
    kHoldGroupMemory,  // `bytes` for the group `store`; in answer, their descriptor, if it gets any
    kGrowGpuBuffer,    // from the size in `store` towards `bytes`; in answer, what was added, and its
                       // descriptor
    kOpenRegion,   // a further Region, with `store` for its number, which rises; in answer, its descriptor
    kCloseRegion,  // the rank posts no more calls in the one with that number. The first has the number 0
    kGroupError,   // its program is about to hear that the group `store` has failed; 0: it has gone on
  };

  Kind kind{};
  uint64_t store = 0;
  uint64_t bytes = 0;
  uint64_t on_gpu = 0;
};

// A send is offered to its receiver, which pulls it piece by piece once it has a matching receive.
// The sidecars carry these messages from rank to rank, and keep no state about them.
struct TransferMessage {
  enum class Kind : uint8_t {
    kOffer,  // to the receiver: `bytes` are waiting under `group` and `tag`
    kPull,   // to the sender: put that `piece` in my `receive_slot`
    kData,   // to the receiver: its `bytes` are there, copied by the sidecars from the sender's `send_slot`
    kReleased,  // from the sidecar to the sender: `send_slot` is free again
    kSent,      // to the sidecar's metrics: a send of `bytes` took `nanoseconds`
    kReceived,  // likewise
  };

  // As the `piece` of a kData: there is no data, because the send's group has failed.
  static constexpr uint64_t kCancelled = UINT64_MAX;

  uint64_t group = 0;
  uint64_t send_id = 0;
  uint64_t piece = 0;
  uint64_t bytes = 0;
  uint64_t nanoseconds = 0;
  int32_t from = 0;  // ranks in the world
  int32_t to = 0;
  int32_t tag = 0;
  Kind kind{};
  DType type{};
  uint8_t receive_slot = 0;
  uint8_t send_slot = 0;
  uint64_t on_gpu = 0;  // 1 if its data and its slots are on the GPU
};

// A rank is done with a group, so the sidecar may free what it keeps for it.
struct GroupRelease {
  uint64_t group = 0;  // its id
  uint64_t calls = 0;  // submitted on it by then; a later one puts it in use again
};

// Throws Error unless the bytes have the size of a T.
template <typename T>
T decode(std::string_view bytes) {
  T value;
  if (bytes.size() != sizeof value) throw Error("a message has the wrong length");
  std::memcpy(&value, bytes.data(), bytes.size());
  return value;
}

// Takes it off the front of a longer message.
template <typename T>
T decode_next(std::string_view& bytes) {
  const auto value = decode<T>(bytes.substr(0, sizeof(T)));
  bytes.remove_prefix(sizeof(T));
  return value;
}

}  // namespace gradkeel
