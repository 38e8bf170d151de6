// The kinds of failure, in the order in which they are blamed when several come together.
//
// The operator and the coordinator both pick an attempt's first cause by it, so every restart strategy names
// the same one. It is a plain value and a pure function, for any thread.
#pragma once

#include <cstdint>

#include "common/job/cause.h"

namespace gradkeel {

// From the likeliest cause to the likeliest consequence.
enum class FailureKind : uint8_t {
  kNodeLost,
  kEvicted,  // or preempted
  kPodDeleted,
  kGpuUnhealthy,
  kSlowStart,  // a worker was still pulling images when the others gave up on it
  kInvalid,
  kPodFailed,  // its kubelet has failed it, as for a storage limit
  kOutOfMemory,
  kCleanupFailed,  // a process would not die, so its pod cannot be used again
  kRankFailed,
  kHang,
  kStall,
  kError,
  kSidecarFailed,
  kSidecarDied,  // as the launcher reports it, with less detail than the kubelet
  kContainerFailed,
  kInterrupted,
  kRankLeft,
  kNeverArrived,
  kWorkerLost,
  kPodStopped,  // and nothing says why
};

// The kinds that no cause has are those that only Kubernetes can tell of.
constexpr FailureKind failure_kind_of(Cause::Kind cause) {
  switch (cause) {
    case Cause::Kind::kRankFailed:
      return FailureKind::kRankFailed;
    case Cause::Kind::kRankLeft:
      return FailureKind::kRankLeft;
    case Cause::Kind::kHang:
      return FailureKind::kHang;
    case Cause::Kind::kSidecarDied:
      return FailureKind::kSidecarDied;
    case Cause::Kind::kWorkerLost:
      return FailureKind::kWorkerLost;
    case Cause::Kind::kNeverArrived:
      return FailureKind::kNeverArrived;
    case Cause::Kind::kInterrupted:
      return FailureKind::kInterrupted;
    case Cause::Kind::kInvalid:
      return FailureKind::kInvalid;
    case Cause::Kind::kStall:
      return FailureKind::kStall;
    case Cause::Kind::kCleanupFailed:
      return FailureKind::kCleanupFailed;
    case Cause::Kind::kGpuUnhealthy:
      return FailureKind::kGpuUnhealthy;
    case Cause::Kind::kError:
      break;
  }
  return FailureKind::kError;
}

}  // namespace gradkeel
