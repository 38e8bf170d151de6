// The interface between the server and the code that moves and reduces data.
//
// The server orders and compares the ranks' calls. A backend then carries them out, with one Executor for
// each data path that it serves. Any thread may call a backend. It must outlive every Collective that uses
// it.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "common/ipc/gpu_buffer.h"
#include "common/ipc/messages.h"
#include "sidecar/backend/collective.h"

namespace gradkeel {

// Carries out collectives for the ranks whose data takes one path. All ranks and threads share it.
class Executor {
 public:
  virtual ~Executor() = default;

  // Tells a rank that the calls agree. It is called for all local ranks before run() is called for any.
  virtual void announce(const Collective& collective, const Participant& rank) = 0;

  // Does a rank's share of the work, after that of its earlier collectives. It is called for every local
  // rank, each on its own thread, and `thread_index` numbers those calls from 0.
  //
  // It may return before any data has moved, and calls Collective::finish_part later, from any thread.
  // Throwing fails the job, unless it is a GroupError.
  virtual void run(const std::shared_ptr<Collective>& collective, const Participant& rank,
                   int thread_index) = 0;
};

// Serves one kind of device.
class Backend {
 public:
  virtual ~Backend() = default;

  // Null for a path that this backend does not serve.
  virtual Executor* executor(DataPath path) = 0;

  // How many slots in host memory a long call among so many pods takes turns in: a multiple of kSlots, and at
  // most kMaxSlots. The pods need not agree on it.
  virtual size_t slots_for(Clock::duration /*round_trip*/, int /*pods*/) const { return kSlots; }
};

// The backends of one sidecar.
struct Backends {
  // Null if no backend serves the path.
  Executor* executor(DataPath path) const {
    Backend* backend = path == DataPath::kGpu ? gpu : &host;
    return backend != nullptr ? backend->executor(path) : nullptr;
  }

  Backend& host;
  Backend* gpu = nullptr;  // null for CPU ranks
};

// The device memory through which a rank and its sidecar pass data.
struct SharedGpuBuffer {
  Fd file;
  GpuBufferLayout layout;
};

// Memory that a rank can map. It is freed once the rank has unmapped it and `memory` is released.
struct SharedBlock {
  Fd file;
  uint64_t bytes = 0;
  std::shared_ptr<const void> memory;
};

// A backend for device memory. The server cannot allocate or copy that memory, so the backend does.
class GpuBackend : public Backend {
 public:
  // The first call for a rank makes the sidecar's context on its GPU. Throws Error, also if the driver, NCCL
  // or the GPU lacks what the backend needs.
  virtual const SharedGpuBuffer& open_buffer(int rank) = 0;

  // The allocation that continues the rank's buffer at `offset`. If the buffer ends there, it is first grown
  // to `least_bytes`. Throws Error if the GPU is out of memory.
  virtual SharedBlock grow_buffer(int rank, uint64_t offset, uint64_t least_bytes) = 0;

  // Allocates on the rank's GPU. Throws Error if it is out of memory.
  virtual SharedBlock allocate(int rank, uint64_t least_bytes) = 0;

  // These start to move one piece of a send from the sender's send slot to the receiver's receive slot, and
  // return at once. The first returns an opaque id, which the server carries to the receiver's sidecar and
  // passes to the second. Pieces between two ranks arrive in the order sent.
  virtual std::string send_piece(const TransferMessage& message, std::function<void()> on_sent) = 0;
  virtual void receive_piece(const TransferMessage& message, std::string_view id,
                             std::function<void()> on_received) = 0;

  // Releases the GPUs. No piece's callback runs after it. Unless the job has failed, what was sent still
  // arrives.
  virtual void close() = 0;
};

}  // namespace gradkeel
