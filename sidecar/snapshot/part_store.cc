#include "sidecar/snapshot/part_store.h"

#include "common/error/error.h"
#include "common/text/text.h"
#include "common/text/units.h"

namespace gradkeel::snapshot {
namespace {

OwnPartState::Stage stage_of(const Slot& slot) {
  using Stage = OwnPartState::Stage;
  if (slot.state == Slot::State::kWriting) return Stage::kWriting;
  if (slot.copy == CopyState::kNone) return Stage::kWhole;
  return slot.copy == CopyState::kDone ? Stage::kCopied : Stage::kSent;
}

}  // namespace

void PartStore::start_attempt(AttemptMembers next) {
  const std::scoped_lock lock(mutex_);
  table_.start_attempt(next.attempt, [&](int worker) {
    const auto found = std::ranges::find(next.members, members_->members.at(worker).name, &Member::name);
    return found == next.members.end() ? -1 : static_cast<int>(found - next.members.begin());
  });
  members_ = std::make_shared<AttemptMembers>(std::move(next));
  if (!buffers_.empty()) publish();
}

std::shared_ptr<const AttemptMembers> PartStore::members() {
  const std::scoped_lock lock(mutex_);
  return members_;
}

std::optional<int> PartStore::attempt_with_whole_save() {
  const std::scoped_lock lock(mutex_);
  return table_.has_whole_save() ? std::optional(table_.attempt()) : std::nullopt;
}

HeldPart PartStore::begin(const PartLabel& label, const std::string& keep) {
  return add(std::unique_lock(mutex_), label, Role::kOwn, keep, -1, [] {});
}

HeldPart PartStore::add(std::unique_lock<std::mutex> lock, const PartLabel& label, Role role,
                        const std::string& keep, int sender, const std::function<void()>& while_allocating) {
  Slot& begun = table_.begin(label, role, keep, Clock::now());
  begun.partner = sender;
  HeldPart part{begun};
  try {
    if (!buffers_.contains(part.slot.buffer))
      buffers_.emplace(part.slot.buffer, std::make_shared<Buffer>(part.slot.capacity));
    part.buffer = buffers_.at(part.slot.buffer);
    publish();
    lock.unlock();
    release_freed();
    if (part.buffer->allocated() == part.slot.capacity) return part;
    part.buffer->allocate(read_rooms_, while_allocating);
    lock.lock();
    publish();
    return part;
  } catch (const Error& error) {
    if (!lock.owns_lock()) lock.lock();
    if (const Slot* slot = table_.find_use(part.slot.use)) table_.free(*slot);
    publish();
    lock.unlock();
    release_freed();
    throw Error(cat("the sidecar cannot hold ", describe(label), ", which needs ",
                    describe_bytes(part.slot.capacity), ": ", error.what()));
  }
}

// It also waits for what other threads are giving back, so that old and new memory are never held at once.
void PartStore::release_freed() {
  const std::scoped_lock releasing(release_mutex_);
  std::vector<std::shared_ptr<Buffer>> freed;
  {
    const std::scoped_lock lock(mutex_);
    for (const uint64_t number : table_.take_freed()) {
      if (auto entry = buffers_.extract(number)) freed.push_back(std::move(entry.mapped()));
    }
  }
  for (const auto& buffer : freed) buffer->release();
}

HeldPart PartStore::commit(const PartId& id, int partner) {
  const std::scoped_lock lock(mutex_);
  if (partner != -1 &&
      (partner < 0 || partner >= std::ssize(members_->members) || partner == members_->worker))
    throw InvalidInput(
        cat("a partner must be another worker of a job that restarts in place, and ", partner, " is not"));
  Slot* const slot = table_.find(id);
  if (slot == nullptr || slot->role != Role::kOwn || slot->state != Slot::State::kWriting)
    throw InvalidInput(cat("rank ", id.rank, " is not writing a part of that save"));
  slot->state = Slot::State::kWhole;
  slot->partner = partner;
  slot->copy = partner < 0 ? CopyState::kNone : CopyState::kSending;
  publish();
  return held(*slot);
}

HeldPart PartStore::open(const PartId& id) {
  const std::scoped_lock lock(mutex_);
  const Slot* const slot = table_.find(id);
  if (slot == nullptr || slot->state != Slot::State::kWhole)
    throw InvalidInput(cat("the sidecar has no whole part of rank ", id.rank, " of that save"));
  if (is_leaving_) takes_copies_ = false;
  return held(*slot);
}

std::vector<Slot> PartStore::whole_parts() {
  const std::scoped_lock lock(mutex_);
  std::vector<Slot> whole;
  std::ranges::copy_if(table_.slots(), std::back_inserter(whole),
                       [](const Slot& slot) { return slot.state == Slot::State::kWhole; });
  return whole;
}

uint64_t PartStore::bytes_held(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  uint64_t bytes = 0;
  for (const Slot& slot : table_.slots()) {
    if (slot.label.id.name == name) bytes += buffers_.at(slot.buffer)->allocated();
  }
  return bytes;
}

// A copy that a later save, a new attempt or the partner's leaving has ended is not counted as failed.
void PartStore::end_copy(const HeldPart& part, const PartAnswer& answer) {
  const std::scoped_lock lock(mutex_);
  Slot* const slot = table_.find_use(part.slot.use);
  if (slot == nullptr || slot->copy != CopyState::kSending) return;
  slot->copy = answer.kind == PartAnswer::Kind::kKept ? CopyState::kDone : CopyState::kFailed;
  slot->why_failed = answer.why;
  if (answer.kind == PartAnswer::Kind::kRefused) metrics_.count_failed_copy();
  publish();
}

CopyOutcome PartStore::wait_for_copy(const PartId& id, Deadline deadline, const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  const Slot* slot = table_.find(id);
  if (slot == nullptr) return {};
  changed_.wait_until(lock, stop, deadline, [&, use = slot->use] {
    slot = table_.find_use(use);
    return slot == nullptr || slot->copy != CopyState::kSending;
  });
  if (slot == nullptr) return {CopyState::kFailed, "a later save has begun"};
  return {slot->copy, slot->why_failed};
}

std::optional<HeldPart> PartStore::accept(const PartOffer& offer, const std::function<void()>& meanwhile) {
  std::unique_lock lock(mutex_);
  Slot* slot = table_.find(offer.label.id);
  if (offer.kind == PartOffer::Kind::kCopy) {
    if (!takes_copies_) throw Leaving();
    if (offer.attempt != table_.attempt() || offer.worker < 0 ||
        offer.worker >= std::ssize(members_->members))
      throw Error(cat("it is not in attempt ", offer.attempt, " with a worker ", offer.worker));
    if (slot != nullptr && slot->state == Slot::State::kWhole && slot->role == Role::kHandedOver)
      return std::nullopt;
    return add(std::move(lock), offer.label, Role::kCopy, offer.keep, offer.worker, meanwhile);
  }
  // The part may be on its way already, as a copy or from another pod that leaves.
  while (!is_leaving_ && slot != nullptr && slot->state == Slot::State::kWriting &&
         slot->role != Role::kOwn) {
    changed_.wait_for(lock, 100ms);
    lock.unlock();
    meanwhile();
    lock.lock();
    slot = table_.find(offer.label.id);
  }
  if (is_leaving_) throw Leaving();
  if (slot != nullptr && slot->state == Slot::State::kWhole) {
    if (slot->role == Role::kCopy) slot->role = Role::kHandedOver;
    return std::nullopt;
  }
  if (offer.kind == PartOffer::Kind::kHandOverIfHeld) throw Error("it has no copy of the part");
  return add(std::move(lock), offer.label, Role::kHandedOver, "", -1, meanwhile);
}

// The exit program lists the parts right after leave(), so a hand-over that ended later would be lost.
void PartStore::finish(const HeldPart& part) {
  const std::scoped_lock lock(mutex_);
  if (is_leaving_ && part.slot.role == Role::kHandedOver) throw Leaving();
  Slot* const slot = table_.find_use(part.slot.use);
  if (slot == nullptr) throw Error("a later save or attempt has begun there");
  slot->state = Slot::State::kWhole;
  changed_.notify_all();
}

void PartStore::abandon(const HeldPart& part) {
  {
    const std::scoped_lock lock(mutex_);
    Slot* const slot = table_.find_use(part.slot.use);
    if (slot == nullptr) return;
    slot->state = Slot::State::kSpare;
    if (slot->role == Role::kHandedOver) table_.free(*slot);
    publish();
  }
  release_freed();
}

void PartStore::leave() {
  const std::scoped_lock lock(mutex_);
  is_leaving_ = true;
}

bool PartStore::still_holds(const HeldPart& part) {
  const std::scoped_lock lock(mutex_);
  return table_.find_use(part.slot.use) != nullptr;
}

void PartStore::publish() {
  uint64_t own = 0;
  uint64_t copies = 0;
  std::vector<OwnPartState> parts;
  for (const Slot& slot : table_.slots()) {
    (slot.role == Role::kOwn ? own : copies) += buffers_.at(slot.buffer)->allocated();
    if (slot.role == Role::kOwn && slot.state != Slot::State::kSpare)
      parts.push_back({slot.label.id.name, slot.label.id.save, slot.label.step, slot.begun, stage_of(slot)});
  }
  metrics_.set_memory(own, copies);
  metrics_.set_own_parts(parts);
  changed_.notify_all();
}

}  // namespace gradkeel::snapshot
