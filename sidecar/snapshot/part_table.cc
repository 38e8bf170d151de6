#include "sidecar/snapshot/part_table.h"

#include <unistd.h>

#include <set>

#include "common/error/error.h"
#include "common/text/text.h"

namespace gradkeel::snapshot {
namespace {

constexpr size_t kSavesRemembered = 1024;

bool is_own(Role role) { return role == Role::kOwn; }

bool is_spare(const Slot& slot) { return slot.state == Slot::State::kSpare; }

bool fits(const Slot& slot, uint64_t bytes) {
  return bytes <= slot.capacity && slot.capacity <= 2 * bytes + (uint64_t{1} << 20);
}

void check_length(std::string_view field, const std::string& text, size_t least, size_t most) {
  if (text.size() < least || text.size() > most)
    throw InvalidInput(
        cat("a snapshot's ", field, " must have ", least, " to ", most, " bytes, not ", text.size()));
}

}  // namespace

void check_label(const PartLabel& label, const std::string& keep) {
  check_length("name", label.id.name, 0, kLongestName);
  check_length("save", label.id.save, 1, kLongestName);
  check_length("keep", keep, 0, kLongestName);
  check_length("note", label.note, 0, kLongestNote);
  if (label.id.rank < 0 || label.id.rank >= label.ranks)
    throw InvalidInput(cat("a snapshot of ", label.ranks, " ranks has no rank ", label.id.rank));
  if (label.bytes > kLargestPart)
    throw InvalidInput(cat("a snapshot's part may have at most ", kLargestPart, " bytes, not ", label.bytes));
}

uint64_t capacity_for(uint64_t bytes) {
  const uint64_t page = ::getpagesize();
  return (bytes + bytes / 1024 + (uint64_t{64} << 10) + page - 1) / page * page;
}

std::string describe(const PartLabel& label) {
  return cat("rank ", label.id.rank, "'s part of step ", label.step);
}

Slot& PartTable::begin(const PartLabel& label, Role role, const std::string& keep, Clock::time_point now) {
  check_label(label, keep);
  if (label.id.save == keep) throw InvalidInput("a save cannot be both written and kept");
  Slot* const earlier = find(label.id);
  if (earlier != nullptr && is_own(earlier->role) && !is_own(role))
    throw Error(cat(describe(label), " is that of a rank in this pod"));
  if (role != Role::kHandedOver) drop_others(label, keep, note_save(label, role));
  if (Slot* const left = find(label.id)) left->state = Slot::State::kSpare;

  Slot& slot = take_buffer(label, role);
  slot = {slot.buffer, slot.capacity, ++last_number_, Slot::State::kWriting, role, label, keep, attempt_,
          now};
  return slot;
}

// True for the first part of a save. A copy that has been held up in the network may come after a later save
// has begun, and must not end that one.
bool PartTable::note_save(const PartLabel& label, Role role) {
  if (!saves_.contains(label.id.name)) {
    std::erase_if(saves_, [&](const auto& entry) {
      return std::ranges::none_of(slots_,
                                  [&](const Slot& slot) { return slot.label.id.name == entry.first; });
    });
  }
  std::deque<uint64_t>& saves = saves_[label.id.name];
  const uint64_t digest = stable_hash(label.id.save);
  if (!saves.empty() && saves.back() == digest) return false;
  if (!is_own(role) && std::ranges::count(saves, digest) > 0) throw Error("a later save has begun there");
  if (saves.size() == kSavesRemembered) saves.pop_front();
  saves.push_back(digest);
  return true;
}

void PartTable::drop_others(const PartLabel& label, const std::string& keep, bool is_new_save) {
  const auto has_name = [&](const Slot& slot) { return slot.label.id.name == label.id.name; };
  const auto owner = [](const Slot& slot) { return std::pair(is_own(slot.role), slot.label.id.rank); };
  if (is_new_save) {
    // The owner of a kept part will soon need its second buffer, even if the last save did not get that far.
    std::set<std::pair<bool, int>> owners;
    for (const Slot& slot : slots_) {
      if (!has_name(slot) || is_spare(slot) || slot.label.id.save != keep) continue;
      owners.insert(owner(slot));
      has_whole_save_ |=
          slot.state == Slot::State::kWhole && slot.attempt == attempt_ && slot.role != Role::kHandedOver;
    }
    free_if(
        [&](const Slot& slot) { return has_name(slot) && is_spare(slot) && !owners.contains(owner(slot)); });
  }
  for (Slot& slot : slots_) {
    if (has_name(slot) && slot.label.id.save != keep && slot.label.id.save != label.id.save)
      slot.state = Slot::State::kSpare;
  }
  free_if(
      [&](const Slot& slot) { return has_name(slot) && is_spare(slot) && slot.label.ranks != label.ranks; });
}

// The rank's own spare comes first, since the rank has it mapped already. Another rank's is taken when ranks
// have moved between pods.
Slot& PartTable::take_buffer(const PartLabel& label, Role role) {
  const auto merit = [&](const Slot& slot) {
    return std::pair(slot.label.id.rank == label.id.rank, fits(slot, label.bytes));
  };
  Slot* best = nullptr;
  for (Slot& slot : slots_) {
    if (!is_spare(slot) || slot.label.id.name != label.id.name || is_own(slot.role) != is_own(role)) continue;
    if (best == nullptr || merit(slot) > merit(*best)) best = &slot;
  }
  if (best != nullptr && fits(*best, label.bytes)) return *best;
  if (best != nullptr) free(*best);
  if (slots_.size() >= kMostBuffers)
    throw Error(cat("the sidecar holds ", kMostBuffers, " parts of snapshots already, which is its limit"));
  return slots_.emplace_back(Slot{.buffer = ++last_number_, .capacity = capacity_for(label.bytes)});
}

void PartTable::start_attempt(int attempt, const std::function<int(int)>& renumber) {
  attempt_ = attempt;
  has_whole_save_ = false;
  saves_.clear();
  for (Slot& slot : slots_) {
    if (slot.state == Slot::State::kWriting && slot.role != Role::kHandedOver)
      slot.state = Slot::State::kSpare;
    if (slot.partner >= 0) slot.partner = renumber(slot.partner);
    if (slot.copy == CopyState::kSending) {
      slot.copy = CopyState::kFailed;
      slot.why_failed = "a new attempt has begun";
    } else if (slot.copy == CopyState::kDone && slot.partner < 0) {
      slot.copy = CopyState::kNone;
    }
  }
}

Slot* PartTable::find(const PartId& id) {
  const auto found =
      std::ranges::find_if(slots_, [&](const Slot& slot) { return !is_spare(slot) && slot.label.id == id; });
  return found == slots_.end() ? nullptr : &*found;
}

Slot* PartTable::find_use(uint64_t use) {
  const auto found = std::ranges::find(slots_, use, &Slot::use);
  return found == slots_.end() || is_spare(*found) ? nullptr : &*found;
}

void PartTable::free(const Slot& slot) {
  free_if([buffer = slot.buffer](const Slot& each) { return each.buffer == buffer; });
}

void PartTable::free_if(const std::function<bool(const Slot&)>& condition) {
  slots_.remove_if([&](const Slot& slot) {
    if (!condition(slot)) return false;
    freed_.push_back(slot.buffer);
    return true;
  });
}

}  // namespace gradkeel::snapshot
