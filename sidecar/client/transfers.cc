#include "sidecar/client/transfers.h"

#include <algorithm>

#include "common/text.h"

namespace gradkeel::client {
namespace {

// A transfer has one part, so its pieces fill a slot.
Plan pieces() { return {Op::kSend, 1}; }

bool matches(const Work& receive, const Note& offer) {
  return offer.group == receive.group->id && offer.tag == receive.tag &&
         (receive.peer == GRADKEEL_ANY_SOURCE || receive.group->members[receive.peer] == offer.from);
}

std::string describe_data(uint64_t bytes, DType type) {
  return cat(bytes / item_bytes(type), " x ", name_of(type));
}

}  // namespace

Transfers::Transfers(int rank, const Channel& channel, const Region& region)
    : rank_(rank), channel_(channel), region_(region) {}

// If the sidecar has gone, the thread that listens to it fails everything.
void Transfers::tell(const Note& note) const { channel_.send(MessageType::kNote, bytes_of(note)); }

void Transfers::submit(std::shared_ptr<Work> work) {
  const std::scoped_lock lock(mutex_);
  if (failed_) {
    work->state.store(Work::State::kFailed);
  } else if (work->signature.op == Op::kSend) {
    const Note offer{.group = work->group->id,
                     .send_id = next_send_id_++,
                     .bytes = work->signature.bytes,
                     .to = work->group->members[work->peer],
                     .tag = work->tag,
                     .kind = Note::Kind::kOffer,
                     .type = work->signature.type};
    sends_[offer.send_id] = {.work = std::move(work), .offer = offer};
    ++region_.control().in_flight;
    tell(offer);
  } else {
    const auto offer = std::ranges::find_if(offers_, [&](const Note& note) { return matches(*work, note); });
    const auto receive = posted_.insert(posted_.end(), {.work = std::move(work)});
    if (offer == offers_.end()) return;
    match(receive, *offer);
    offers_.erase(offer);
  }
}

void Transfers::take(const Note& note) {
  const std::scoped_lock lock(mutex_);
  if (failed_) return;
  if (note.kind == Note::Kind::kOffer) {
    const auto receive =
        std::ranges::find_if(posted_, [&](const Transfer& posted) { return matches(*posted.work, note); });
    if (receive == posted_.end()) return offers_.push_back(note);
    match(receive, note);
  } else if (note.kind == Note::Kind::kPull) {
    pulls_.push_back(note);
    answer_pulls();
  } else if (note.kind == Note::Kind::kReleased) {
    outbox_busy_.at(note.outbox) = false;
    if (finish_piece(sends_.at(note.send_id), Note::Kind::kSent)) sends_.erase(note.send_id);
    answer_pulls();
  } else {
    const std::optional<Receive> user = std::exchange(inbox_user_.at(note.inbox), std::nullopt);
    if (!user) throw Error(cat("rank ", note.from, " sent data that rank ", rank_, " did not ask for"));
    const View& output = (*user)->work->outputs.front();
    const uint64_t piece = (*user)->pieces_done;  // they come in the order asked for
    output.write(piece * kSlotBytes, pieces().length(output.bytes(), piece), region_.inbox(note.inbox));
    if (finish_piece(**user, Note::Kind::kReceived)) receiving_.erase(*user);
    pull_pieces();
  }
}

void Transfers::match(Receive receive, const Note& offer) {
  Work& work = *receive->work;
  if (offer.bytes != work.signature.bytes || offer.type != work.signature.type) {
    throw Error(cat("ranks disagree: rank ", offer.from, " sends ", describe_data(offer.bytes, offer.type),
                    " with tag ", offer.tag, ", but rank ", rank_, " receives ",
                    describe_data(work.signature.bytes, work.signature.type)));
  }
  work.peer = work.group->position_of(offer.from);
  receive->offer = offer;
  receiving_.splice(receiving_.end(), posted_, receive);
  ++region_.control().in_flight;
  pull_pieces();
}

// Each free inbox goes to the receive that holds fewest, so a large one does not starve the others.
void Transfers::pull_pieces() {
  const auto held = [](const Transfer& receive) {
    const bool wants_more = receive.pieces_asked < pieces().steps(receive.offer.bytes);
    return wants_more ? receive.pieces_asked - receive.pieces_done : UINT64_MAX;
  };
  for (uint8_t inbox = 0; inbox < kMailSlots; ++inbox) {
    if (inbox_user_[inbox]) continue;
    const auto receive = std::ranges::min_element(receiving_, {}, held);
    if (receive == receiving_.end() || held(*receive) == UINT64_MAX) return;
    inbox_user_[inbox] = receive;
    tell({.send_id = receive->offer.send_id,
          .piece = receive->pieces_asked++,
          .to = receive->offer.from,
          .kind = Note::Kind::kPull,
          .inbox = inbox});
  }
}

void Transfers::answer_pulls() {
  for (uint8_t outbox = 0; outbox < kMailSlots && !pulls_.empty(); ++outbox) {
    if (std::exchange(outbox_busy_[outbox], true)) continue;
    const Note pull = pulls_.front();
    pulls_.pop_front();
    const View& input = sends_.at(pull.send_id).work->inputs.front();
    const size_t length = pieces().length(input.bytes(), pull.piece);
    input.read(pull.piece * kSlotBytes, length, region_.outbox(outbox));
    tell({.send_id = pull.send_id,
          .bytes = length,
          .to = pull.from,
          .kind = Note::Kind::kData,
          .inbox = pull.inbox,
          .outbox = outbox});
  }
}

// True if it was the last.
bool Transfers::finish_piece(Transfer& transfer, Note::Kind report) {
  if (++transfer.pieces_done < pieces().steps(transfer.offer.bytes)) return false;
  const auto took = static_cast<uint64_t>((Clock::now() - transfer.began) / 1ns);
  tell({.bytes = transfer.offer.bytes, .nanoseconds = took, .kind = report});
  --region_.control().in_flight;
  transfer.work->state.store(Work::State::kDone);
  finished_.notify_all();
  return true;
}

// A receive may be posted long before its send, so the group's timeout runs only once it is waited for.
void Transfers::wait(Work& work, Deadline deadline) {
  std::unique_lock lock(mutex_);
  const Milliseconds timeout = work.group->timeout.load();
  if (work.give_up == Deadline()) work.give_up = deadline_after(timeout);
  finished_.wait_until(lock, std::min(deadline, work.give_up), [&] { return !work.pending(); });
  if (!work.pending() || Clock::now() < work.give_up) return;
  throw Error(
      cat("rank ", rank_, " timed out after ", describe(timeout),
          work.signature.op == Op::kSend ? " sending to " : " receiving from ",
          work.peer == GRADKEEL_ANY_SOURCE ? "any rank" : cat("rank ", work.group->members[work.peer]),
          " with tag ", work.tag));
}

void Transfers::fail_all() {
  const std::scoped_lock lock(mutex_);
  failed_ = true;
  for (const auto& [id, send] : sends_) send.work->state.store(Work::State::kFailed);
  for (const auto* receives : {&posted_, &receiving_}) {
    for (const Transfer& receive : *receives) receive.work->state.store(Work::State::kFailed);
  }
  finished_.notify_all();
}

}  // namespace gradkeel::client
