#include "sidecar/snapshot/part_receiver.h"

namespace gradkeel::snapshot {
namespace {

PartAnswer refusal_for(const Error& error) {
  const bool is_leaving = dynamic_cast<const Leaving*>(&error) != nullptr;
  return {is_leaving ? PartAnswer::Kind::kLeaving : PartAnswer::Kind::kRefused, error.what()};
}

// Returns the last answer. Throws Error if the stream is of no more use.
PartAnswer receive_part(const PartOffer& offer, PartStream& stream, PartStore& store) {
  std::optional<HeldPart> part;
  try {
    part = store.accept(offer, [&] { stream.send(PartAnswer{PartAnswer::Kind::kWait}); });
  } catch (const Error& error) {
    return refusal_for(error);
  }
  if (!part) return {PartAnswer::Kind::kKept};

  const auto check = [&] {
    if (!store.still_holds(*part)) throw Error("a later save or attempt has begun");
  };
  bool has_come = false;
  try {
    stream.send(PartAnswer{PartAnswer::Kind::kSend});
    stream.receive_bytes(*part, check);
    stream.receive<PartConfirmation>(check);
    has_come = true;
    store.finish(*part);
    return {PartAnswer::Kind::kKept};
  } catch (const Error& error) {
    store.abandon(*part);
    if (!has_come) throw;
    return refusal_for(error);
  }
}

}  // namespace

void receive_parts(PartStream& stream, PartStore& store, const std::stop_token& stop) {
  const std::stop_callback wake(stop, [&] { stream.shut_down(); });
  while (stream.wait_readable(Clock::now() + 2 * kLongestIdle) && !stop.stop_requested())
    stream.send(receive_part(stream.receive<PartOffer>(), stream, store));
}

}  // namespace gradkeel::snapshot
