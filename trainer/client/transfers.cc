#include "trainer/client/transfers.h"

#include <algorithm>
#include <utility>

#include "common/text/text.h"

namespace gradkeel::client {
namespace {

constexpr auto kShortestLoggedWait = 50ms;

bool has_failed_with_group(const Work& work) {
  return !work.on_gpu() && work.group->state->has_failed.load();
}

std::string describe_data(uint64_t bytes, DType type, uint64_t on_gpu) {
  return cat(bytes / item_bytes(type), " x ", name_of(type), on_gpu != 0 ? " on the GPU" : "");
}

}  // namespace

Transfers::Transfers(int rank, const Channel& channel, const Region& region, CallLogWriter& log)
    : rank_(rank), channel_(channel), region_(region), log_(log) {}

void Transfers::use_gpu(Gpu& gpu) {
  const std::scoped_lock lock(mutex_);
  gpu_ = &gpu;
}

// A transfer has one part, so each piece fills a slot.
gradkeel::Plan Transfers::pieces(uint64_t on_gpu) const {
  return {Op::kSend, 1, on_gpu != 0 ? gpu_->layout.transfer_slot_bytes() : kSlotBytes};
}

// If the sidecar has gone, the Client's receiving thread fails everything.
void Transfers::send(const TransferMessage& message) const {
  channel_.send(MessageType::kTransfer, bytes_of(message));
}

void Transfers::submit(std::shared_ptr<Work> work) {
  const std::scoped_lock lock(mutex_);
  work->posted = Clock::now();
  if (failed_ || has_failed_with_group(*work)) {
    work->state.store(Work::State::kFailed);
    finished_.notify_all();
  } else if (work->signature.op == Op::kSend) {
    const TransferMessage offer{.group = work->group->id,
                                .send_id = next_send_id_++,
                                .bytes = work->signature.bytes,
                                .to = work->group->members[work->peer],
                                .tag = work->tag,
                                .kind = TransferMessage::Kind::kOffer,
                                .type = work->signature.type,
                                .on_gpu = work->signature.on_gpu};
    sends_[offer.send_id] = {.work = std::move(work), .offer = offer};
    ++region_.control().in_flight;
    send(offer);
  } else if (const std::optional<TransferMessage> offer = unmatched_.add_receive(work)) {
    match(std::move(work), *offer);
  }
}

void Transfers::handle(const TransferMessage& message) {
  const std::scoped_lock lock(mutex_);
  if (failed_) return;
  Slots& slots = slots_.at(message.on_gpu);
  if (message.kind == TransferMessage::Kind::kOffer) {
    if (std::shared_ptr<Work> receive = unmatched_.add_offer(message)) match(std::move(receive), message);
  } else if (message.kind == TransferMessage::Kind::kPull) {
    slots.pulls.push_back(message);
    answer_pulls(slots);
  } else if (message.kind == TransferMessage::Kind::kReleased) {
    slots.send_slot_busy.at(message.send_slot) = false;
    const auto sent = sends_.find(message.send_id);  // not there if it has failed
    if (sent != sends_.end() && finish_piece(sent->second, TransferMessage::Kind::kSent)) sends_.erase(sent);
    answer_pulls(slots);
  } else {
    receive_piece(message, slots);
  }
}

void Transfers::receive_piece(const TransferMessage& message, Slots& slots) {
  const std::optional<Receive> user =
      std::exchange(slots.receive_slot_user.at(message.receive_slot), std::nullopt);
  if (!user) throw Error(cat("rank ", message.from, " sent data that rank ", rank_, " did not ask for"));
  Transfer& receive = **user;
  const Work& work = *receive.work;
  if (message.piece == TransferMessage::kCancelled) {
    receive.is_cancelled = true;
    stop_pulling(receive);
  }
  const uint64_t piece = receive.pieces_done;  // they come in the order asked for
  if (receive.is_cancelled) {
    // One that is still pending fails when this rank hears of the group's failure.
    if (++receive.pieces_done == receive.pieces_pulled && !work.pending()) receiving_.erase(*user);
    return pull_pieces(message.on_gpu);
  }
  if (work.on_gpu()) {
    gpu_->copy_from_slot(work, piece, gpu_->layout.receive_slot(message.receive_slot));
  } else {
    work.outputs.front().write(piece * kSlotBytes, pieces(0).length(work.signature.bytes, piece),
                               region_.receive_slot(message.receive_slot));
  }
  if (finish_piece(receive, TransferMessage::Kind::kReceived)) receiving_.erase(*user);
  pull_pieces(message.on_gpu);
}

void Transfers::match(std::shared_ptr<Work> receive, const TransferMessage& offer) {
  Work& work = *receive;
  // First, so that fail_all() finds it after the error below.
  const auto matched = receiving_.insert(receiving_.end(), {.work = std::move(receive), .offer = offer});
  if (offer.bytes != work.signature.bytes || offer.type != work.signature.type ||
      offer.on_gpu != work.signature.on_gpu) {
    throw Error(cat("ranks disagree: rank ", offer.from, " sends ",
                    describe_data(offer.bytes, offer.type, offer.on_gpu), " with tag ", offer.tag,
                    ", but rank ", rank_, " receives ",
                    describe_data(work.signature.bytes, work.signature.type, work.signature.on_gpu)));
  }
  work.peer = work.group->position_of(offer.from);
  record_progress(work);
  std::list<Receive>& wanting = slots_[offer.on_gpu].wanting;
  matched->wants_more = true;
  matched->place = wanting.insert(wanting.end(), matched);
  ++region_.control().in_flight;
  pull_pieces(offer.on_gpu);
}

// Each free receive slot goes to the receive that holds fewest, so a large one does not starve the others.
// Few can hold any, so the search for one that holds none is short.
void Transfers::pull_pieces(uint64_t on_gpu) {
  const auto held = [](const Receive& receive) { return receive->pieces_pulled - receive->pieces_done; };
  Slots& slots = slots_[on_gpu];
  for (uint8_t receive_slot = 0; receive_slot < kTransferSlots && !slots.wanting.empty(); ++receive_slot) {
    if (slots.receive_slot_user[receive_slot]) continue;
    auto chosen = std::ranges::find(slots.wanting, uint64_t{0}, held);
    if (chosen == slots.wanting.end()) chosen = std::ranges::min_element(slots.wanting, {}, held);
    Transfer& receive = **chosen;
    slots.receive_slot_user[receive_slot] = *chosen;
    send({.send_id = receive.offer.send_id,
          .piece = receive.pieces_pulled++,
          .to = receive.offer.from,
          .kind = TransferMessage::Kind::kPull,
          .receive_slot = receive_slot,
          .on_gpu = on_gpu});
    if (receive.pieces_pulled == pieces(on_gpu).steps(receive.offer.bytes)) stop_pulling(receive);
  }
}

void Transfers::stop_pulling(Transfer& receive) {
  if (std::exchange(receive.wants_more, false)) slots_[receive.offer.on_gpu].wanting.erase(receive.place);
}

void Transfers::answer_pulls(Slots& slots) {
  for (uint8_t send_slot = 0; send_slot < kTransferSlots && !slots.pulls.empty(); ++send_slot) {
    if (std::exchange(slots.send_slot_busy[send_slot], true)) continue;
    const TransferMessage pull = slots.pulls.front();
    slots.pulls.pop_front();
    const auto asked = sends_.find(pull.send_id);
    if (asked == sends_.end()) {
      send({.send_id = pull.send_id,
            .piece = TransferMessage::kCancelled,
            .to = pull.from,
            .kind = TransferMessage::Kind::kData,
            .receive_slot = pull.receive_slot,
            .send_slot = send_slot,
            .on_gpu = pull.on_gpu});
      continue;
    }
    Work& work = *asked->second.work;
    record_progress(work);
    size_t length = pieces(work.signature.on_gpu).length(work.signature.bytes, pull.piece);
    if (!work.on_gpu()) {
      work.inputs.front().read(pull.piece * kSlotBytes, length, region_.send_slot(send_slot));
    } else if (pull.from != rank_) {
      gpu_->copy_to_slot(work, pull.piece, gpu_->layout.send_slot(send_slot));
    } else {
      gpu_->copy_to_slot(work, pull.piece, gpu_->layout.receive_slot(pull.receive_slot));
      length = 0;  // which leaves the sidecar nothing to move
    }
    send({.send_id = pull.send_id,
          .bytes = length,
          .to = pull.from,
          .kind = TransferMessage::Kind::kData,
          .receive_slot = pull.receive_slot,
          .send_slot = send_slot,
          .on_gpu = work.signature.on_gpu});
  }
}

// True if that was the transfer's last piece.
bool Transfers::finish_piece(Transfer& transfer, TransferMessage::Kind report) {
  record_progress(*transfer.work);
  if (++transfer.pieces_done < pieces(transfer.offer.on_gpu).steps(transfer.offer.bytes)) return false;
  const auto took = static_cast<uint64_t>((Clock::now() - transfer.work->posted) / 1ns);
  send({.bytes = transfer.offer.bytes, .nanoseconds = took, .kind = report});
  log_.finish_transfer();
  --region_.control().in_flight;
  if (transfer.work->on_gpu()) gpu_->end_transfer();
  transfer.work->state.store(Work::State::kDone);
  finished_.notify_all();
  return true;
}

void Transfers::wait(Work& work, Deadline deadline) {
  std::unique_lock lock(mutex_);
  while (work.pending() && Clock::now() < deadline) {
    if (work.log_wait_at == Deadline()) work.log_wait_at = Clock::now() + kShortestLoggedWait;
    if (Clock::now() >= work.log_wait_at) log_wait(work);
    finished_.wait_until(lock, std::min(deadline, work.log_wait_at));
  }
}

void Transfers::log_wait(Work& work) const {
  const bool any_source = work.peer == GRADKEEL_ANY_SOURCE;
  const std::span<const int> members = work.group->members;
  const Clock::time_point now = Clock::now();
  log_.confirm_wait(work.logged_wait,
                    {.timeout_ms = work.timeout.count(),
                     .tag = work.tag,
                     .sends = work.signature.op == Op::kSend,
                     .any_source = any_source,
                     .matched = work.matched,
                     .keeps_timeout = work.keeps_timeout,
                     .group = work.on_gpu() ? 0 : work.group->id},
                    any_source ? members : members.subspan(work.peer, 1), now);
  work.log_wait_at = now + CallLog::kConfirmPeriod;
}

// Ends the logged wait. This goes before the messages that let the peer finish, or the monitor could think
// that the peer had exited while this rank still waited for it.
void Transfers::record_progress(Work& work) const {
  work.matched = true;
  work.log_wait_at = {};
  log_.end_wait(work.logged_wait);
}

void Transfers::fail_all() {
  const std::scoped_lock lock(mutex_);
  failed_ = true;
  for (const auto& [id, send] : sends_) send.work->state.store(Work::State::kFailed);
  for (const Transfer& receive : receiving_) receive.work->state.store(Work::State::kFailed);
  for (const auto& receive : unmatched_.take_receives([](const Work&) { return true; }))
    receive->state.store(Work::State::kFailed);
  finished_.notify_all();
}

void Transfers::fail_group(uint64_t id) {
  const auto is_its_own = [id](const Work& work) { return work.group->id == id && !work.on_gpu(); };
  const std::scoped_lock lock(mutex_);
  if (failed_) return;
  for (auto next = sends_.begin(); next != sends_.end();) {
    if (!is_its_own(*next->second.work)) {
      ++next;
      continue;
    }
    --region_.control().in_flight;
    fail(*next->second.work);
    next = sends_.erase(next);
  }
  for (Transfer& receive : receiving_) {
    if (!is_its_own(*receive.work) || !receive.work->pending()) continue;
    --region_.control().in_flight;
    receive.is_cancelled = true;
    stop_pulling(receive);
    fail(*receive.work);
  }
  receiving_.remove_if([](const Transfer& receive) {
    return !receive.work->pending() && receive.pieces_done == receive.pieces_pulled;
  });
  for (const auto& receive : unmatched_.take_receives(is_its_own)) fail(*receive);
  finished_.notify_all();
}

void Transfers::fail(Work& work) const {
  log_.end_wait(work.logged_wait);
  work.state.store(Work::State::kFailed);
}

}  // namespace gradkeel::client
