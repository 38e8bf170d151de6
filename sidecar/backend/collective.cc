#include "sidecar/backend/collective.h"

#include <algorithm>

#include "common/text/text.h"
#include "sidecar/backend/backend.h"
#include "sidecar/peer/transport.h"

namespace gradkeel {
namespace {

Payload of_size(size_t bytes, Payload message, int worker) {
  if (message.size() != bytes)
    throw Error(cat("worker ", worker, " sent ", message.size(), " bytes, not ", bytes));
  return message;
}

class TransportReceive final : public Receive {
 public:
  TransportReceive(Transport& transport, std::shared_ptr<PostedReceive> receive, size_t bytes)
      : transport_(transport), receive_(std::move(receive)), bytes_(bytes) {
    transport_.post(receive_);
  }
  TransportReceive(const TransportReceive&) = delete;
  ~TransportReceive() override { transport_.withdraw(*receive_); }

  bool is_over() const override { return receive_->is_over(); }

  std::optional<Payload> finish() override {
    if (!receive_->has_arrived()) transport_.throw_lost(*receive_);
    std::optional<Payload> message = receive_->take_payload();
    if (!message) return std::nullopt;
    return of_size(bytes_, std::move(*message), receive_->worker);
  }

 private:
  Transport& transport_;
  const std::shared_ptr<PostedReceive> receive_;
  const size_t bytes_;
};

class TransportExchange final : public Exchange {
 public:
  TransportExchange(Transport& transport, const GroupCall& call, uint64_t step)
      : Exchange(static_cast<int>(call.group->pods.size()), call.group->own),
        transport_(transport),
        call_(call),
        tag_{call.signature().group, call.number, step} {}

  void send(int pod, std::span<const Bytes> parts) override {
    transport_.send(call_.group->pods[pod].worker, tag_, parts, kNever);
  }

  Payload receive(int pod, size_t bytes) override {
    const int worker = call_.group->pods[pod].worker;
    return of_size(bytes, transport_.receive(worker, tag_, kNever).value(), worker);
  }

  std::unique_ptr<Receive> post(int pod, size_t bytes, Parts parts, std::function<void()> on_over) override {
    auto receive = std::make_shared<PostedReceive>(call_.group->pods[pod].worker, tag_, std::move(parts),
                                                   std::move(on_over));
    return std::make_unique<TransportReceive>(transport_, std::move(receive), bytes);
  }

  Clock::duration round_trip() const override {
    Clock::duration longest{};
    for (const Group::Pod& pod : call_.group->pods)
      longest = std::max(longest, transport_.round_trip(pod.worker));
    return longest;
  }

 private:
  Transport& transport_;
  const GroupCall& call_;
  Tag tag_;
};

void find_shared_data(Participant& rank) {
  const Signature& call = rank.call.signature;
  const BufferPlace& place = rank.call.place;
  if (place.buffer == 0) return;
  rank.shared_data = rank.region->buffers().find(place, call.bytes);
  if (!rank.shared_data || call.op != Op::kAllReduce || place.offset % item_bytes(call.type) != 0) {
    throw Error(cat("rank ", rank.rank, " made an impossible call: ", describe(call),
                    " is on a shared buffer that has been freed, or does not hold it"));
  }
}

GroupCall with_executors(GroupCall call, const Backends& backends) {
  for (Participant& rank : call.local) find_shared_data(rank);
  for (Participant& rank : call.local) {
    rank.executor = backends.executor(choose_data_path(call, rank));
    if (rank.executor == nullptr)
      throw Error(
          cat("no backend of this worker serves rank ", rank.rank, "'s ", describe(call.signature())));
  }
  return call;
}

}  // namespace

std::unique_ptr<Exchange> GroupCall::exchange(Transport& transport, uint64_t step) const {
  return std::make_unique<TransportExchange>(transport, *this, step);
}

DataPath choose_data_path(const GroupCall& call, const Participant& rank) {
  if (call.signature().on_gpu != 0) return DataPath::kGpu;
  return rank.shared_data != nullptr ? DataPath::kInPlace : DataPath::kSlotCopy;
}

Collective::Collective(GroupCall agreed, uint64_t largest_part, const Backends& backends,
                       OpenExchange open_exchange, const Failure& job_failure,
                       std::function<void(const Collective&)> on_finished)
    : call(with_executors(std::move(agreed), backends)),
      failure(job_failure),
      plan(call.signature().op, call.group->size()),
      steps(plan.steps(largest_part)),
      slots(choose_slots(backends.host, open_exchange)),
      open_exchange_(std::move(open_exchange)),
      on_finished_(std::move(on_finished)) {
  for (const Participant& rank : call.local) rank.executor->announce(*this, rank);
}

size_t Collective::choose_slots(const Backend& host, const OpenExchange& open_exchange) const {
  const auto pods = static_cast<int>(call.group->pods.size());
  if (pods == 1 || steps <= kSlots || call.signature().on_gpu != 0) return kSlots;
  // The sidecar's container may be charged for the slots, so a pod of many ranks has fewer for each.
  const size_t most = std::max(kSlots, 2 * kMaxSlots / call.local.size() / kSlots * kSlots);
  return std::min(host.slots_for(open_exchange(call, 0)->round_trip(), pods), most);
}

const Participant& Collective::participant(int rank) const {
  return *std::ranges::find(call.local, rank, &Participant::rank);
}

bool Collective::has_failed() const {
  return failure.is_set() ||
         (call.group_failures != nullptr && call.group_failures->has_failed(call.signature().group));
}

void Collective::throw_if_failed() const {
  failure.throw_if_set();
  if (call.group_failures != nullptr) call.group_failures->throw_if_failed(call.signature().group);
}

void Collective::finish_step(uint64_t step, const std::function<void(uint64_t step)>& publish) {
  const std::scoped_lock lock(publishing_);
  if (step != steps_published_) {
    finished_early_.insert(step);
    return;
  }
  do {
    publish(steps_published_++);
  } while (finished_early_.erase(steps_published_) > 0);
}

bool Collective::finish_part(uint64_t parts) {
  const bool is_last = ++parts_finished_ == parts;
  if (is_last) on_finished_(*this);
  return is_last;
}

}  // namespace gradkeel
