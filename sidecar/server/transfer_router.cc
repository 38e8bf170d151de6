#include "sidecar/server/transfer_router.h"

#include "common/os/thread.h"
#include "common/text/text.h"

namespace gradkeel {
namespace {

constexpr size_t kMaxQueuedMessages = size_t{1} << 20;

bool moves_on_gpu(const TransferMessage& message) {
  return message.kind == TransferMessage::Kind::kData && message.on_gpu != 0 && message.bytes > 0;
}

}  // namespace

void TransferRouter::Source::route(TransferMessage message) {
  using Kind = TransferMessage::Kind;
  message.from = rank_;
  if (message.kind == Kind::kSent || message.kind == Kind::kReceived) {
    const Op op = message.kind == Kind::kSent ? Op::kSend : Op::kRecv;
    return router_.metrics_.record(rank_, op, message.bytes, std::chrono::nanoseconds(message.nanoseconds));
  }
  const Membership& membership = router_.membership_;
  if (message.to < 0 || message.to >= membership.ranks.world_size() || message.kind > Kind::kData ||
      (message.kind == Kind::kData && message.on_gpu == 0 && message.bytes > kSlotBytes)) {
    throw Error("its send or receive is out of bounds");
  }
  if (membership.is_local(message.to)) return router_.send(message, region_);

  if (!thread_.joinable())
    thread_ =
        start_thread("to send to other pods", [this](const std::stop_token& stop) { send_queued(stop); });
  const std::scoped_lock lock(mutex_);
  if (queue_.size() == kMaxQueuedMessages) throw Error("a million of them are waiting for the network");
  queue_.push_back(message);
  changed_.notify_all();
}

// Asked to stop, it still sends what is queued: the rank may have finished a send and left.
void TransferRouter::Source::send_queued(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (changed_.wait(lock, stop, [this] { return !queue_.empty(); })) {
    const TransferMessage message = queue_.front();
    queue_.pop_front();
    lock.unlock();
    router_.send(message, region_);
    lock.lock();
  }
}

TransferRouter::TransferRouter(const Membership& membership, Transport& transport, ClientRegistry& clients,
                               GpuBackend* gpus, Failure& failure, Metrics& metrics)
    : membership_(membership),
      transport_(transport),
      clients_(clients),
      gpus_(gpus),
      failure_(failure),
      metrics_(metrics) {}

void TransferRouter::take_remote(const TransferMessage& message, Bytes data) {
  if (!membership_.is_local(message.to) || data.size() > kSlotBytes)
    throw Error("it sent a transfer that is out of bounds");
  deliver(message, data);
}

void TransferRouter::send(const TransferMessage& message, const Region& region) try {
  if (failure_.is_set()) return;
  if (message.kind != TransferMessage::Kind::kData) return forward(message, {});
  TransferMessage released = message;
  released.kind = TransferMessage::Kind::kReleased;
  released.to = message.from;
  const auto release = [this, released] { clients_.deliver(released, {}); };
  if (moves_on_gpu(message)) return forward(message, as_bytes(gpus().send_piece(message, release)));
  forward(message, {region.send_slot(message.send_slot), message.bytes});
  release();
} catch (const std::exception& error) {
  failure_.set(cat("a send or receive of rank ", message.from, " failed: ", error.what()));
}

void TransferRouter::forward(const TransferMessage& message, Bytes data) {
  if (membership_.is_local(message.to)) return deliver(message, data);
  transport_.send_transfer(membership_.ranks.worker_of(message.to), message, data);
}

// In place of its data, a piece on a GPU comes with the id that the sender's backend gave it.
void TransferRouter::deliver(const TransferMessage& message, Bytes data) {
  if (!moves_on_gpu(message)) return clients_.deliver(message, data);
  gpus().receive_piece(message, {reinterpret_cast<const char*>(data.data()), data.size()},
                       [this, message] { clients_.deliver(message, {}); });
}

GpuBackend& TransferRouter::gpus() const {
  if (gpus_ == nullptr) throw Error("this worker has no GPU");
  return *gpus_;
}

}  // namespace gradkeel
