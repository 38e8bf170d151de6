// A rank's call log: which collectives it has called, how far each has come, and which sends and receives it
// is waiting for. It is all that the sidecar's monitor knows of a rank's calls.
//
// It has a fixed size, and lies in a Region. A rank with several regions has a log in each, for the calls
// that it makes there, and only the first has its sends and receives. The rank writes a log through a
// CallLogWriter, which never blocks, allocates or makes a system call. The monitor reads it on its own thread
// a few times a second, and trusts nothing in it: a rank can write anything there at any time.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "common/ipc/call.h"
#include "common/os/clock.h"

namespace gradkeel {

// How far a rank's collectives have come. Whoever carries them out advances these counters, which only rise.
struct CallProgress {
  // Changes whenever a collective makes progress, on the host or on the rank's GPU.
  uint64_t activity() const;

  // Written by the rank.
  alignas(64) std::atomic<uint64_t> calls_posted;  // to the sidecar
  std::atomic<uint64_t> steps_staged;              // their input is in the slots

  // Written by the sidecar. A rank writes the first for a call that it compares with the others' itself.
  alignas(64) std::atomic<uint64_t> calls_taken;         // these have started; the next may be logged
  std::array<std::atomic<uint64_t>, kSlots> steps_done;  // by step modulo kSlots: 1 + the latest done

  // The counters above miss the steps of a collective that bypasses the slots. Whoever works on it counts
  // here.
  alignas(64) std::atomic<uint64_t> steps_elsewhere;

  // Steps on the GPU are numbered apart. The rank's streams write the first. The sidecar writes the second,
  // which counts a step only once all before it are done too.
  alignas(64) std::atomic<uint64_t> gpu_steps_staged;
  alignas(64) std::atomic<uint64_t> gpu_steps_done;
};

// For a counter with one writer.
inline void raise_to(std::atomic<uint64_t>& counter, uint64_t value) {
  if (counter.load(std::memory_order_relaxed) < value) counter.store(value, std::memory_order_release);
}

// A value with one writer, who never waits for a reader. It starts as all zeros.
template <typename T>
class Seqlock {
 public:
  void store(const T& value) {
    const uint64_t before = version_.load(std::memory_order_relaxed);
    version_.store(before + 1, std::memory_order_relaxed);
    for (size_t i = 0; const uint64_t word : std::bit_cast<Words>(value))
      words_[i++].store(word, std::memory_order_release);
    version_.store(before + 2, std::memory_order_release);
  }

  // Empty if it was being written.
  std::optional<T> load() const {
    const uint64_t before = version_.load(std::memory_order_acquire);
    Words words{};
    for (size_t i = 0; i < words.size(); ++i) words[i] = words_[i].load(std::memory_order_acquire);
    if (before % 2 != 0 || version_.load(std::memory_order_relaxed) != before) return std::nullopt;
    return std::bit_cast<T>(words);
  }

 private:
  using Words = std::array<uint64_t, sizeof(T) / sizeof(uint64_t)>;

  std::atomic<uint64_t> version_;
  std::array<std::atomic<uint64_t>, std::tuple_size_v<Words>> words_;
};

// A view of the log's memory, which starts as all zeros. Pages cost nothing until their entries are used.
class CallLog {
 public:
  static constexpr size_t kCalls = 1024;   // the latest ones, in a ring
  static constexpr size_t kGroups = 1024;  // beyond these, the entries are reused in turn
  static constexpr size_t kWaits = 1024;   // at one time

  // A rank confirms a wait this often, and is taken to have given it up when it has not for much longer.
  static constexpr auto kConfirmPeriod = 250ms;
  static constexpr auto kWaitExpiry = 8 * kConfirmPeriod;

  // A collective. It has started once CallProgress::calls_taken has passed its index.
  struct Call {
    uint64_t index = 0;        // how many this process has logged before
    uint64_t group = 0;        // its id
    uint64_t group_entry = 0;  // where to find its members
    uint64_t number = 0;       // how many this process has called on that group before
    Signature signature;
    int64_t timeout_ms = -1;
    uint64_t gpu_steps_end = 0;  // on a GPU, it has finished once CallProgress::gpu_steps_done reaches this
    uint64_t order = 0;          // among the calls in all this process's logs
  };

  // The ring may go round between two readings, so each group's count is kept apart from it.
  struct Group {
    uint64_t digest = 0;
    uint64_t calls = 0;  // 0 while the entry's members are being written
    uint64_t last_index = 0;
  };

  // A send or receive that a thread is blocked in.
  struct Wait {
    uint64_t id = 0;  // 0: the entry is free
    uint64_t confirmations = 0;
    int64_t timeout_ms = -1;
    int32_t tag = 0;
    uint8_t sends = 0;
    uint8_t any_source = 0;
    uint8_t matched = 0;
    uint8_t keeps_timeout = 0;  // even if the job has a longer hang timeout
    uint64_t group = 0;         // its id; 0 on a GPU, where a timeout fails the whole job
  };

  struct Tables {
    std::atomic<uint64_t> host_calls_end;  // 1 + the index of the latest call on the host to have finished
    std::atomic<uint64_t> transfers_finished;  // sends and receives
    std::atomic<uint64_t> groups_used;         // no entry from these on has ever been written
    std::atomic<uint64_t> waits_used;

    // Not 0 while the process can do nothing until one of its started collectives ends. It is cleared before
    // such an end is logged, and has a new value each time that it is set.
    std::atomic<uint64_t> blocked;
    std::atomic<uint64_t> last_region;  // the highest number of its regions, when that was set

    std::array<Seqlock<Call>, kCalls> calls;
    std::array<Seqlock<Group>, kGroups> groups;
    std::array<Seqlock<Wait>, kWaits> waits;
  };

  // One bit for each rank of the world.
  class RankBits {
   public:
    RankBits(std::atomic<uint64_t>* words, int world_size) : words_(words), world_size_(world_size) {}

    void assign(std::span<const int> ranks) const;
    std::vector<int> list() const;  // ascending

   private:
    std::atomic<uint64_t>* words_;
    int world_size_;
  };

  static size_t size_for(int world_size);

  CallLog(const CallProgress& progress, std::byte* memory, int world_size)
      : progress_(&progress), memory_(memory), world_size_(world_size) {}

  const CallProgress& progress() const { return *progress_; }
  Tables& tables() const { return *reinterpret_cast<Tables*>(memory_); }
  RankBits members(size_t group_entry) const { return rank_bits(group_entry % kGroups); }
  RankBits peers(size_t wait_entry) const { return rank_bits(kGroups + wait_entry % kWaits); }

 private:
  RankBits rank_bits(size_t index) const;

  const CallProgress* progress_;
  std::byte* memory_;
  int world_size_;
};

// One thread at a time may log collectives, and meanwhile one other may log waits.
class CallLogWriter {
 public:
  // The caller keeps one for each group. Without it, the group takes a new entry in the log.
  struct GroupCursor {
    uint64_t digest = 0;  // the group's id, which is not 0
    uint64_t calls = 0;
    size_t entry = 0;
  };

  // And one of these for each send or receive.
  struct WaitCursor {
    uint64_t id = 0;
    size_t entry = 0;
  };

  explicit CallLogWriter(const CallLog& log) : log_(log) {}

  // Before the call is posted. The call before it must have started.
  void add_call(GroupCursor& group, std::span<const int> members, const Signature& signature,
                Milliseconds timeout, uint64_t gpu_steps_end = 0, uint64_t order = 0);

  // The latest call, which is on the host, has finished.
  void finish_host_call();

  // Logs a wait, or confirms it. `peers` are the ranks that could end it. While all the entries hold waits
  // that are being confirmed, it is left out.
  void confirm_wait(WaitCursor& cursor, CallLog::Wait wait, std::span<const int> peers,
                    Clock::time_point now);

  // It has made progress. If it is confirmed again, that is a new wait.
  void end_wait(WaitCursor& cursor);

  // A send or receive has finished, whether or not anybody waited for it.
  void finish_transfer() { log_.tables().transfers_finished.fetch_add(1, std::memory_order_relaxed); }

  // See Tables::blocked. One thread at a time may call these, whatever the others log meanwhile.
  void set_blocked(uint64_t last_region);
  void clear_blocked() {
    if (std::exchange(is_blocked_, false)) log_.tables().blocked.store(0);
  }

 private:
  struct WaitEntry {
    uint64_t id = 0;
    Clock::time_point confirmed;
  };

  const CallLog log_;

  uint64_t calls_ = 0;
  uint64_t groups_added_ = 0;
  std::array<uint64_t, CallLog::kGroups> groups_{};  // their ids, by entry

  bool is_blocked_ = false;
  uint64_t times_blocked_ = 0;

  uint64_t confirmations_ = 0;
  std::array<WaitEntry, CallLog::kWaits> waits_{};
};

}  // namespace gradkeel
