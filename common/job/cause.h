// Why an attempt ended, as a value and as text.
//
// Clients, launchers and sidecars make causes and pass them to one another. The operator reads one from a
// container's termination message. It is a plain value, which any thread may use. The operator may be of
// another release than the pod that wrote the text, so parse() accepts any text.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "common/text/printable.h"

namespace gradkeel {

struct Cause {
  enum class Kind : uint8_t {
    kError,          // ranks disagree, a backend failed, or whatever has no kind of its own
    kRankFailed,     // a rank exited with `code`, or was killed
    kRankLeft,       // a rank left while others waited for it; a kRankFailed may follow and say why
    kHang,           // a rank was absent for too long
    kSidecarDied,    // reported by the sidecar's own pod
    kWorkerLost,     // reported by another pod, whose connection to it broke or went silent
    kNeverArrived,   // a worker was never heard from
    kInterrupted,    // a launcher was told to stop, as at an eviction
    kInvalid,        // the command cannot work, however often it is tried
    kStall,          // no collective has finished anywhere for too long
    kCleanupFailed,  // a process of the last attempt will not die
    kGpuUnhealthy,   // the GPU of `rank` has reported a fatal error, or does not answer
  };

  Kind kind = Kind::kError;
  std::string text;
  int code = 1;   // what the launchers exit with
  int rank = -1;  // who is at fault, where that is known
  int worker = -1;
  int64_t time_ms = 0;  // since the epoch, by the clock of the machine that saw it first

  // Makes a cause whose time is the present.
  static Cause now(Kind kind, std::string text, int rank = -1, int worker = -1, int code = 1);

  // The text, then one line with the other fields. The middle of the text is cut to stay within `most` bytes.
  std::string to_string(size_t most = kMaxBytes) const;

  // Reads what to_string() wrote. Any other text becomes a kError.
  static Cause parse(std::string_view written);

  bool operator==(const Cause&) const = default;

  // Kubernetes shares 12 KiB of termination messages among a pod's containers, and cuts each to its share.
  static constexpr size_t kMaxBytes = 3000;
};

// One word, such as "RankFailed".
std::string_view name_of(Cause::Kind kind);

}  // namespace gradkeel
