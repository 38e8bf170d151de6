#include "common/ipc/call_log.h"

#include <algorithm>

namespace gradkeel {
namespace {

size_t words_for(int world_size) { return (world_size + 63) / 64; }

}  // namespace

uint64_t CallProgress::activity() const {
  uint64_t sum =
      calls_posted + calls_taken + steps_staged + steps_elsewhere + gpu_steps_staged + gpu_steps_done;
  for (const std::atomic<uint64_t>& done : steps_done) sum += done;
  return sum;
}

void CallLog::RankBits::assign(std::span<const int> ranks) const {
  for (size_t word = 0; word < words_for(world_size_); ++word)
    words_[word].store(0, std::memory_order_release);
  for (const int rank : ranks) {
    std::atomic<uint64_t>& word = words_[rank / 64];
    word.store(word.load(std::memory_order_relaxed) | uint64_t{1} << rank % 64, std::memory_order_release);
  }
}

std::vector<int> CallLog::RankBits::list() const {
  std::vector<int> ranks;
  for (int first = 0; first < world_size_; first += 64) {
    for (uint64_t bits = words_[first / 64].load(std::memory_order_acquire); bits != 0; bits &= bits - 1) {
      if (const int rank = first + std::countr_zero(bits); rank < world_size_) ranks.push_back(rank);
    }
  }
  return ranks;
}

size_t CallLog::size_for(int world_size) {
  return sizeof(Tables) + (kGroups + kWaits) * words_for(world_size) * sizeof(uint64_t);
}

CallLog::RankBits CallLog::rank_bits(size_t index) const {
  auto* const words = reinterpret_cast<std::atomic<uint64_t>*>(memory_ + sizeof(Tables));
  return {words + index * words_for(world_size_), world_size_};
}

void CallLogWriter::add_call(GroupCursor& group, std::span<const int> members, const Signature& signature,
                             Milliseconds timeout, uint64_t gpu_steps_end, uint64_t order) {
  CallLog::Tables& tables = log_.tables();
  if (groups_[group.entry] != group.digest) {
    group.entry = groups_added_++ % CallLog::kGroups;
    groups_[group.entry] = group.digest;
    tables.groups[group.entry].store({});
    log_.members(group.entry).assign(members);
    raise_to(tables.groups_used, group.entry + 1);
  }
  const uint64_t index = calls_++;
  tables.calls[index % CallLog::kCalls].store(
      {index, group.digest, group.entry, group.calls++, signature, timeout.count(), gpu_steps_end, order});
  tables.groups[group.entry].store({group.digest, group.calls, index});
}

void CallLogWriter::finish_host_call() {
  log_.tables().host_calls_end.store(calls_, std::memory_order_release);
}

void CallLogWriter::set_blocked(uint64_t last_region) {
  if (std::exchange(is_blocked_, true)) return;
  log_.tables().last_region.store(last_region);
  log_.tables().blocked.store(++times_blocked_);
}

void CallLogWriter::confirm_wait(WaitCursor& cursor, CallLog::Wait wait, std::span<const int> peers,
                                 Clock::time_point now) {
  CallLog::Tables& tables = log_.tables();
  wait.confirmations = ++confirmations_;
  if (cursor.id == 0 || waits_[cursor.entry].id != cursor.id) {
    const auto free = std::ranges::find_if(waits_, [&](const WaitEntry& entry) {
      return entry.id == 0 || now - entry.confirmed > CallLog::kWaitExpiry;
    });
    if (free == waits_.end()) return;
    cursor = {confirmations_, static_cast<size_t>(free - waits_.begin())};
    tables.waits[cursor.entry].store({});
    log_.peers(cursor.entry).assign(peers);
    raise_to(tables.waits_used, cursor.entry + 1);
  }
  wait.id = cursor.id;
  waits_[cursor.entry] = {cursor.id, now};
  tables.waits[cursor.entry].store(wait);
}

void CallLogWriter::end_wait(WaitCursor& cursor) {
  if (cursor.id != 0 && waits_[cursor.entry].id == cursor.id) {
    waits_[cursor.entry] = {};
    log_.tables().waits[cursor.entry].store({});
  }
  cursor = {};
}

}  // namespace gradkeel
