#include "sidecar/snapshot/part_sender.h"

#include "common/os/thread.h"
#include "common/text/text.h"

namespace gradkeel::snapshot {
namespace {

std::string not_taken_by(int worker, std::string_view why) {
  return cat("worker ", worker, " has not taken it: ", why);
}

}  // namespace

void PartSender::copy(const HeldPart& part) try {
  const auto attempt = store_.members();
  if (attempt->attempt != part.slot.attempt) return;  // the store has failed the copy
  const Member& partner = attempt->members.at(part.slot.partner);
  const std::scoped_lock lock(mutex_);
  if (!queues_.contains(partner.name))
    threads_.start([this, partner](const std::stop_token& stop) { send_copies(partner, stop); });
  std::deque<HeldPart>& queue = queues_[partner.name];
  // Saves go on while a partner does not answer, and its queue must not grow with them.
  std::erase_if(queue, [&](const HeldPart& waiting) { return !store_.still_holds(waiting); });
  queue.push_back(part);
  queued_.notify_all();
} catch (const ThreadError& error) {
  store_.end_copy(part, {PartAnswer::Kind::kRefused, cat("cannot start a thread: ", error.what())});
}

void PartSender::send_copies(const Member& partner, const std::stop_token& stop) {
  std::unique_ptr<PartStream> stream;
  while (const std::optional<HeldPart> part = next_for(partner, stop)) {
    const Slot& slot = part->slot;
    const auto attempt = store_.members();
    if (attempt->attempt != slot.attempt) continue;
    PartAnswer answer;
    try {
      // The receiver never speaks first, so there is something to read only if it has hung up.
      if (!stream || stream->wait_readable(Clock::now()))
        stream = connect(partner, config_.longest_stall, stop);
      answer = exchange(
          *stream, {PartOffer::Kind::kCopy, slot.label, slot.keep, slot.attempt, attempt->worker}, *part);
    } catch (const std::exception& error) {
      stream.reset();
      answer = {PartAnswer::Kind::kRefused, error.what()};
    }
    if (answer.kind != PartAnswer::Kind::kKept) answer.why = not_taken_by(slot.partner, answer.why);
    store_.end_copy(*part, answer);
  }
}

std::optional<HeldPart> PartSender::next_for(const Member& partner, const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  std::deque<HeldPart>& queue = queues_[partner.name];
  if (!queued_.wait_for(lock, stop, kLongestIdle, [&] { return !queue.empty(); }) || stop.stop_requested()) {
    queues_.erase(partner.name);
    return std::nullopt;
  }
  HeldPart part = std::move(queue.front());
  queue.pop_front();
  return part;
}

HandOverOutcome PartSender::hand_over(const HeldPart& part, int worker, bool send_bytes,
                                      const std::stop_token& stop) {
  const auto attempt = store_.members();
  if (worker < 0 || worker >= std::ssize(attempt->members) || worker == attempt->worker) {
    throw InvalidInput(
        cat("a part can be handed only to another worker of a job that restarts in place, and ", worker,
            " is not one"));
  }
  try {
    const auto stream = connect(attempt->members[worker], config_.longest_hand_over_stall, stop);
    const auto kind = send_bytes ? PartOffer::Kind::kHandOver : PartOffer::Kind::kHandOverIfHeld;
    const PartAnswer answer = exchange(*stream, {kind, part.slot.label}, part);
    if (answer.kind == PartAnswer::Kind::kKept) return {.is_kept = true, .is_staying = true};
    return {.is_staying = answer.kind != PartAnswer::Kind::kLeaving, .why = not_taken_by(worker, answer.why)};
  } catch (const Error& error) {
    return {.why = not_taken_by(worker, error.what())};
  }
}

std::unique_ptr<PartStream> PartSender::connect(const Member& member, Milliseconds longest_stall,
                                                const std::stop_token& stop) const {
  const Credentials own = PartStream::credentials(config_.secret, config_.links, config_.job_id, member.name,
                                                  PartStream::kSender);
  return std::make_unique<PartStream>(dial(own, PartStream::kReceiver, {member.host, member.port},
                                           std::min<Milliseconds>(longest_stall, kHandshakeTimeout)),
                                      longest_stall, stop);
}

// Returns the receiver's last answer. Unless this throws, the stream is fit for the next part.
PartAnswer PartSender::exchange(PartStream& stream, const PartOffer& offer, const HeldPart& part) {
  const auto check = [&] {
    if (!store_.still_holds(part)) throw Error("a later save has begun");
    if (offer.kind == PartOffer::Kind::kCopy && store_.members()->attempt != offer.attempt)
      throw Error("a new attempt has begun");
  };
  stream.send(offer, check);
  PartAnswer answer{PartAnswer::Kind::kWait};
  while (answer.kind == PartAnswer::Kind::kWait) answer = stream.receive<PartAnswer>(check);
  if (answer.kind != PartAnswer::Kind::kSend) return answer;
  stream.send_bytes(part.bytes(), check);
  // The kernel has copied all the bytes by now, so the check before this write covers them.
  stream.send(PartConfirmation{}, check);
  answer = stream.receive<PartAnswer>(check);
  if (answer.kind == PartAnswer::Kind::kWait || answer.kind == PartAnswer::Kind::kSend)
    throw Error("it sent a message out of turn");
  return answer;
}

}  // namespace gradkeel::snapshot
