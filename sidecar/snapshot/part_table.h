// PartTable: decides which parts a sidecar holds, and which buffers are reused, added and freed for them.
//
// A part is one rank's share of one save. The table is pure: its buffers are only numbers, to which PartStore
// gives memory, and PartStore calls it under a lock. For each Checkpointer's name:
//
// - Only `begin` ends a whole part, and never one of the save that it is told to keep.
// - No buffer is added for this pod's ranks while one of theirs is spare, and likewise for copies. So there
//   are at most two for each rank here, and two for each rank whose copies come here, beside hand-overs.
#pragma once

#include <deque>
#include <list>
#include <map>

#include "sidecar/peer/messages/snapshot_messages.h"

namespace gradkeel::snapshot {

inline constexpr size_t kLongestName = 256;  // of a Checkpointer, or of a save
inline constexpr size_t kLongestNote = size_t{16} << 10;
inline constexpr uint64_t kLargestPart = uint64_t{1} << 44;
inline constexpr size_t kMostBuffers = 2048;

// Throws InvalidInput, naming the field that is out of bounds.
void check_label(const PartLabel& label, const std::string& keep);

// The size of a new buffer for so many bytes, which lets the part grow a little.
uint64_t capacity_for(uint64_t bytes);

// "rank 3's part of step 20".
std::string describe(const PartLabel& label);

enum class Role : uint8_t { kOwn, kCopy, kHandedOver };

// How far an own part's copy to the partner has come.
enum class CopyState : uint8_t { kNone, kSending, kDone, kFailed };

// A buffer, and the part that it holds or last held.
struct Slot {
  enum class State : uint8_t { kWriting, kWhole, kSpare };

  uint64_t buffer = 0;
  uint64_t capacity = 0;
  uint64_t use = 0;  // new each time that any buffer is given to a part
  State state = State::kWriting;
  Role role = Role::kOwn;
  PartLabel label;
  std::string keep;
  int attempt = 0;
  Clock::time_point begun;
  int partner = -1;  // the worker that an own part is copied to, or that a copy has come from
  CopyState copy = CopyState::kNone;
  std::string why_failed;
};

class PartTable {
 public:
  // Gives the part a buffer. Unless it is a hand-over, all parts of its name first stop counting, but for
  // those of its own save and of `keep`. Throws Error if the part cannot be taken.
  Slot& begin(const PartLabel& label, Role role, const std::string& keep, Clock::time_point now = {});

  // Parts that were being written stop counting, hand-overs aside, and copies that were being sent fail.
  // `renumber` gives a worker's number in the new attempt, or -1 if it has gone.
  void start_attempt(int attempt, const std::function<int(int)>& renumber);

  // Null unless the part counts or is being written. A Slot stays where it is until its buffer is freed.
  Slot* find(const PartId& id);
  Slot* find_use(uint64_t use);

  void free(const Slot& slot);

  // The buffers that have been freed since the last call.
  std::vector<uint64_t> take_freed() { return std::exchange(freed_, {}); }

  const std::list<Slot>& slots() const { return slots_; }
  int attempt() const { return attempt_; }

  // Whether a rank has asked to keep a save of this attempt, which it does once that is whole on all ranks.
  bool has_whole_save() const { return has_whole_save_; }

 private:
  bool note_save(const PartLabel& label, Role role);
  void drop_others(const PartLabel& label, const std::string& keep, bool is_new_save);
  Slot& take_buffer(const PartLabel& label, Role role);
  void free_if(const std::function<bool(const Slot&)>& condition);

  std::list<Slot> slots_;
  std::vector<uint64_t> freed_;
  std::map<std::string, std::deque<uint64_t>> saves_;  // by name: digests of this attempt's, the latest last
  uint64_t last_number_ = 0;                           // of a buffer or a use
  int attempt_ = 0;
  bool has_whole_save_ = false;
};

}  // namespace gradkeel::snapshot
