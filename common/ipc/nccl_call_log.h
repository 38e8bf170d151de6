// The call log of a process that calls NCCL itself: for each communicator, the collectives that the process
// has called, and the kernels that its GPU is running. It is all that the monitor knows of watched calls.
//
// It has a fixed size, starts as all zeros, and lies in memory that the process shares with its sidecar. The
// NCCL plugin writes it. Each communicator has its own part, so threads with different communicators share no
// entry. The monitor only reads it, and trusts nothing in it.
#pragma once

#include <array>
#include <atomic>
#include <chrono>

#include "common/ipc/call_log.h"
#include "common/ipc/call_totals.h"

namespace gradkeel {

// The launcher names the plugin in the first, and moves what that held to the second.
inline constexpr const char* kProfilerVariable = "NCCL_PROFILER_PLUGIN";
inline constexpr const char* kNextProfilerVariable = "GRADKEEL_NEXT_PROFILER_PLUGIN";

// "on" or "off", in place of the plugin's own choice of whether to follow kernels.
inline constexpr const char* kKernelEventsVariable = "GRADKEEL_KERNEL_EVENTS";

// Unless this is 0, NCCL 2.29 and later report no kernel for a broadcast, and can hang if asked for the
// others.
inline constexpr const char* kAllGatherVVariable = "NCCL_ALLGATHERV_ENABLE";

// Stands for all the collectives that a rank has called on a communicator, however many they are.
//
// NCCL reorders the calls between ncclGroupStart and ncclGroupEnd, so ranks may make those in different
// orders. Each member is therefore a sum of hashes, one for each call, and is only meaningful at a group's
// end.
struct CallsDigest {
  // Both must be of the same number of calls. Where the ranks grouped them differently, their order is
  // unknown.
  bool contradicts(const CallsDigest& other) const {
    return calls != other.calls || (grouping == other.grouping && order != other.order);
  }

  bool operator==(const CallsDigest&) const = default;

  uint64_t calls = 0;     // hashes what was called
  uint64_t grouping = 0;  // hashes the number of the first call in its group
  uint64_t order = 0;     // hashes both together
};

struct NcclCallLog {
  static constexpr size_t kCommunicators = 512;  // at one time
  static constexpr size_t kCalls = 8192;         // of each communicator: the latest ones, in a ring
  static constexpr size_t kKernels = 1024;       // of each communicator, at one time
  static constexpr uint64_t kNoGraph = UINT64_MAX;

  struct Identity {
    uint64_t serial = 0;   // rises with each communicator of this process; 0 while the entry is unused
    uint64_t id = 0;       // the same on all its ranks
    int32_t size = 0;      // 0 if NCCL does not say
    int32_t position = 0;  // this rank's number in it
  };

  // A collective.
  struct Call {
    uint64_t number = 0;  // how many came before it on its communicator
    uint64_t bytes = 0;
    CallsDigest digest;  // of those and this one
    int32_t root = 0;    // a position in the communicator
    Op op{};
    DType type{};
    uint16_t starts_group = 0;
  };

  // Which call a kernel works on. It fits into 52 bits, so that an event's handle can hold it.
  struct Kernel {
    static Kernel unpack(uint64_t word) {
      return {static_cast<Op>(word >> 48 & 0xf), (word >> 47 & 1) != 0,
              static_cast<uint16_t>(word >> 32 & 0x7fff), static_cast<uint32_t>(word)};
    }
    uint64_t pack() const {
      return static_cast<uint64_t>(op) << 48 | static_cast<uint64_t>(is_timed) << 47 |
             uint64_t{peer & 0x7fffU} << 32 | number;
    }
    bool is_transfer() const { return op == Op::kSend || op == Op::kRecv; }

    Op op{};
    bool is_timed = false;  // the call is counted when its kernel ends, and has not been already
    uint16_t peer = 0;      // of a send or receive: a position in the communicator
    uint32_t number = 0;    // the low bits of a collective's number, or of a count of sends and receives
  };

  // How long a collective's kernel ran, in one word.
  struct alignas(8) Duration {
    uint32_t number = 0;  // the low bits of the collective's
    uint32_t microseconds = 0;
  };

  // Whether a communicator's calls may run in CUDA graphs, whose replays show only with kernel events.
  enum class Graphs : uint64_t {  // NOLINT(performance-enum-size): a word, as the other fields are
    kNone,
    kNotYetReplayed,  // as far as NCCL has said, since the latest capture
    kPossible,        // one has been replayed, or this NCCL does not tell of captures
  };

  struct Communicator {
    Seqlock<Identity> identity;
    std::atomic<uint64_t> is_destroyed;  // or aborted. What was running then stays in `kernels`
    std::atomic<uint64_t> is_unordered;  // NCCL may report its calls in an order that differs between ranks

    // Written by the thread that calls NCCL or launches its kernels.
    alignas(64) std::atomic<uint64_t> calls;  // rises only at a group's end
    // Calls from this number on are logged as they are launched, since a CUDA graph has been captured.
    std::atomic<uint64_t> graph_from;
    std::atomic<uint64_t> transfers;  // sends and receives that have been launched
    std::atomic<Graphs> graphs;

    // Written by NCCL's proxy thread, which follows the GPU.
    alignas(64) std::atomic<uint64_t> kernel_events;
    std::atomic<uint64_t> kernels_running;
    std::atomic<uint64_t> calls_started;  // 1 + the highest number
    std::atomic<uint64_t> calls_finished;
    std::atomic<uint64_t> transfers_started;
    std::array<std::atomic<uint64_t>, kKernels> kernels;  // 1 + a packed Kernel that is running, or 0
    std::array<std::atomic<Duration>, kCalls> durations;  // of collectives that end on all ranks together

    std::array<Seqlock<Call>, kCalls> ring;
  };

  std::atomic<uint64_t> communicators_used;  // no entry from these on has ever been written
  std::atomic<uint64_t> latest;              // the entry of the communicator with the latest collective
  std::atomic<uint64_t> lacks_kernel_events;
  std::array<SharedTotals, kOpCount> totals;
  std::array<Communicator, kCommunicators> communicators;
};

// The number below `end` that has these low bits, and is closest to it. It wraps round if there is none.
inline uint64_t number_below(uint64_t end, uint32_t low_bits) {
  return end - 1 - (static_cast<uint32_t>(end - 1) - low_bits);
}

}  // namespace gradkeel
