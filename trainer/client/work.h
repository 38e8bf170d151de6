// A rank's groups, and the operations that it submits on them.
//
// A Work is made and checked on the caller's thread. It then belongs to Collectives or Transfers, while any
// thread may read its state. No thread touches its buffers once the state has left kPending.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "common/ipc/buffer_table.h"
#include "common/ipc/call_log.h"
#include "common/os/clock.h"
#include "trainer/client/footprint.h"
#include "trainer/client/group_memory.h"
#include "trainer/client/input_copy.h"
#include "trainer/client/view.h"

namespace gradkeel::client {

// What this process knows of the group with one id. It outlasts the group's handles, since a group that is
// made again with the same name and members is the same group to the sidecar.
struct GroupState {
  std::atomic<bool> has_failed = false;
  int handles_in_use = 0;  // guarded by the GroupRegistry

  // Guarded by Collectives.
  uint64_t calls = 0;
  size_t queued = 0;                   // so many of them are unfinished,
  size_t queue = 0;                    // and the latest is in this queue
  std::atomic<bool> uses_gpu = false;  // any thread may read it
};

struct Group {
  // Throws InvalidInput unless `ranks` are distinct ranks of the world, and `rank` is among them.
  Group(std::string_view name, std::vector<int> ranks, int rank, int world_size, Milliseconds limit);

  int size() const { return static_cast<int>(members.size()); }
  int position_of(int rank) const;

  const std::vector<int> members;
  const uint64_t id;
  const int position;
  std::atomic<Milliseconds> timeout;
  std::atomic<bool> is_independent = false;  // see gradkeel_group_set_independent
  std::atomic<uint64_t> collectives = 0;     // submitted through this handle
  std::atomic<uint64_t> stores = 0;

  // Set by the GroupRegistry.
  GroupState* state = nullptr;
  std::atomic<bool> in_use = false;

  // Set by GroupMemories, at the first collective on the host since the group came into use.
  std::mutex memory_mutex;
  std::optional<std::shared_ptr<const GroupMemory>> memory;  // null if the sidecar serves the group
  bool has_owners = false;  // the placement keeps some of its ranks from summing
};

struct GpuEvent;

struct Work {
  enum class State : uint8_t { kPending, kDone, kFailed };

  // Throws InvalidInput if the buffers do not fit the operation.
  Work(std::shared_ptr<Group> on, const gradkeel_call& call);

  // For the library's own collectives. A part may be shorter than the call's bytes, and what pads it is
  // dropped.
  Work(std::shared_ptr<Group> on, const Signature& call, std::vector<View> from, std::vector<View> to);

  bool is_transfer() const { return signature.op == Op::kSend || signature.op == Op::kRecv; }
  bool on_gpu() const { return signature.on_gpu != 0; }
  bool pending() const { return state.load() == State::kPending; }

  std::shared_ptr<Group> group;
  Signature signature;
  double factor = 1;
  int peer = 0;  // in the group; a receive from any source learns it on matching
  int tag = 0;
  Milliseconds timeout;
  std::vector<View> inputs;  // one per part
  std::vector<View> outputs;
  InputCopy input_copy;
  std::atomic<State> state = State::kPending;

  // Of a collective, guarded by Collectives.
  Footprint footprint;  // on the host
  uint64_t number = 0;  // among its group's calls in this process
  uint64_t order = 0;   // among all of them
  size_t queue = 0;
  bool is_queued = false;
  bool has_followers = false;
  std::thread::id ordered_thread;              // its caller, unless its group is independent
  std::vector<std::shared_ptr<Work>> follows;  // calls in other queues that must leave those first

  // Of a send or receive, guarded by Transfers.
  bool keeps_timeout = false;
  Clock::time_point posted;
  bool matched = false;
  CallLogWriter::WaitCursor logged_wait;
  Deadline log_wait_at;  // when next to log that a thread waits for it; unset until one does

  // Of a collective on the host that can bypass the slots.
  BufferPlace place;
  std::shared_ptr<const SharedPages> buffer;  // the one at that place

  // Of a collective that the ranks of one pod compare among themselves.
  std::shared_ptr<const GroupMemory> group_memory;
  bool has_owners = false;
  Clock::time_point started;

  // On a GPU.
  std::shared_ptr<GpuEvent> gpu_event;  // see Gpu::reached
  uint64_t first_gpu_step = 0;          // of a collective
  uint64_t gpu_steps = 0;
};

}  // namespace gradkeel::client
