#include "sidecar/backend/collective.h"

#include <algorithm>

#include "common/ipc/pod_memory.h"
#include "common/text/text.h"
#include "sidecar/backend/backend.h"
#include "sidecar/peer/transport.h"

namespace gradkeel {
namespace {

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
    Payload payload = transport_.receive(worker, tag_, kNever).value();
    if (payload.size() != bytes)
      throw Error(cat("worker ", worker, " sent ", payload.size(), " bytes, not ", bytes));
    return payload;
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
  const Signature& signature = call.signature();
  const Group& group = *call.group;
  if (signature.on_gpu != 0) return DataPath::kGpu;

  // In a fused copy every rank finishes a share of the sum, which a placement with owners forbids. If all
  // data is in shared buffers, there is no copy to save.
  const auto is_shared = [](const Participant& each) { return each.shared_data != nullptr; };
  const bool has_owners = signature.op == Op::kAllReduce && !group.owners.empty();
  const auto has_staging_area = [](const Participant& each) { return each.call.staging_is_busy == 0; };
  if (may_fuse(signature, group.size()) && group.pods.size() == 1 && !has_owners &&
      std::ranges::all_of(call.local, has_staging_area) && !std::ranges::all_of(call.local, is_shared)) {
    return DataPath::kFusedCopy;
  }
  return is_shared(rank) ? DataPath::kInPlace : DataPath::kSlotCopy;
}

Collective::Collective(GroupCall agreed, uint64_t largest_part, const Backends& backends,
                       OpenExchange open_exchange, const Failure& job_failure,
                       std::function<void(const Collective&)> on_finished)
    : call(with_executors(std::move(agreed), backends)),
      failure(job_failure),
      plan(call.signature().op, call.group->size()),
      steps(plan.steps(largest_part)),
      open_exchange_(std::move(open_exchange)),
      on_finished_(std::move(on_finished)) {
  for (const Participant& rank : call.local) rank.executor->announce(*this, rank);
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

bool Collective::finish_part(uint64_t parts) {
  const bool is_last = ++parts_finished_ == parts;
  if (is_last) on_finished_(*this);
  return is_last;
}

}  // namespace gradkeel
