// PartStore: the parts that a sidecar holds, with their memory. They outlast connections and attempts.
//
// It carries out what its PartTable decides, and keeps the metrics up to date. Any thread may call it. Memory
// is allocated and freed outside its lock, so only the calls that begin a part can take long.
#pragma once

#include <condition_variable>
#include <memory>
#include <optional>

#include "common/error/error.h"
#include "common/worker/restarts.h"
#include "sidecar/snapshot/buffer.h"
#include "sidecar/snapshot/part_table.h"
#include "sidecar/telemetry/snapshot_metrics.h"

namespace gradkeel::snapshot {

// The workers of an attempt of a job that restarts in place.
struct AttemptMembers {
  int attempt = 0;
  int worker = 0;  // this one
  std::vector<Member> members;
};

// A part as it was when the store returned it. Its buffer may since have gone to another: see still_holds().
struct HeldPart {
  Slot slot;
  std::shared_ptr<Buffer> buffer;

  std::span<std::byte> bytes() const { return buffer->first(slot.label.bytes); }
};

struct CopyOutcome {
  CopyState state = CopyState::kNone;
  std::string why;
};

// The store refuses another pod's part because its own pod is leaving the job.
class Leaving : public Error {
 public:
  Leaving() : Error("it is leaving the job") {}
};

class PartStore {
 public:
  PartStore(ReadRooms read_rooms, SnapshotMetrics& metrics)
      : read_rooms_(std::move(read_rooms)), metrics_(metrics) {}

  // Call it before the attempt's ranks start.
  void start_attempt(AttemptMembers next);

  // Those of the latest attempt. There are none before the first, or if the job does not restart in place.
  std::shared_ptr<const AttemptMembers> members();

  // That attempt, if a save that was made in it is known to be whole on all ranks.
  std::optional<int> attempt_with_whole_save();

  // For this pod's ranks. These three throw Error.
  HeldPart begin(const PartLabel& label, const std::string& keep);
  HeldPart commit(const PartId& id, int partner);
  HeldPart open(const PartId& id);

  std::vector<Slot> whole_parts();
  std::vector<MemoryRoom> rooms() const { return rooms_for_snapshots(read_rooms_()); }
  uint64_t bytes_held(const std::string& name);

  // For the sender of a copy, with the partner's last answer.
  void end_copy(const HeldPart& part, const PartAnswer& answer);
  CopyOutcome wait_for_copy(const PartId& id, Deadline deadline, const std::stop_token& stop);

  // For another pod's part. Returns where its bytes go, or nothing if the store has them already. Throws
  // Error with the reason for a refusal. While it allocates or waits, it calls `meanwhile` again and again.
  std::optional<HeldPart> accept(const PartOffer& offer, const std::function<void()>& meanwhile);

  // All its bytes have come. Throws Error if it is no longer wanted.
  void finish(const HeldPart& part);

  // For a part that will never be whole. A hand-over's buffer is freed, and any other stays for reuse.
  void abandon(const HeldPart& part);

  // Refuses hand-overs from now on. Copies are refused too once a part has then been opened, since they could
  // overwrite it while the exit program reads it.
  void leave();

  // Whether the buffer is still that part's, so that nothing else has been written to it.
  bool still_holds(const HeldPart& part);

 private:
  HeldPart add(std::unique_lock<std::mutex> lock, const PartLabel& label, Role role, const std::string& keep,
               int sender, const std::function<void()>& while_allocating);
  void release_freed();

  // These are called with the lock held.
  HeldPart held(const Slot& slot) const { return {slot, buffers_.at(slot.buffer)}; }
  void publish();

  const ReadRooms read_rooms_;
  SnapshotMetrics& metrics_;
  std::mutex release_mutex_;  // held while memory is given back. It is taken before the others

  std::mutex mutex_;  // guards the rest. It may be taken with a Buffer's lock held, and never the other way
  std::condition_variable_any changed_;
  PartTable table_;
  std::map<uint64_t, std::shared_ptr<Buffer>> buffers_;
  std::shared_ptr<const AttemptMembers> members_ = std::make_shared<AttemptMembers>();
  bool is_leaving_ = false;
  bool takes_copies_ = true;
};

}  // namespace gradkeel::snapshot
