#include "sidecar/backend/cpu/step.h"

#include <algorithm>

#include "common/arithmetic/reducer.h"
#include "sidecar/backend/cpu/compression.h"
#include "sidecar/backend/cpu/schedule.h"
#include "sidecar/backend/cpu/scratch.h"

namespace gradkeel::cpu {
namespace {

// Where data flows one way, the pods pass a barrier this often, or a slow receiver's queue would grow without
// bound. Later steps go on meanwhile. The last steps have none, since the end of the call would wait for it.
constexpr uint64_t kStepsBetweenBarriers = 16;

// Each start_ function does what it can at once, and leaves the rest in the schedule.
class ScheduledStep final : public Step {
 public:
  ScheduledStep(const Collective& collective, uint64_t step, RankDataOf data_of)
      : collective_(collective),
        call_(collective.call.signature()),
        group_(*collective.call.group),
        local_(collective.call.local),
        plan_(collective.plan),
        step_(step),
        length_(plan_.length(call_.bytes, step)),
        is_compressed_(is_compressed(collective.call)),
        exchange_(collective.exchange(step)),
        data_of_(data_of) {
    if (reduces(call_.op)) reducer_.emplace(call_.type, call_.reduction, group_.size());
    start();
  }

  bool advance(const std::function<void()>& wake) override { return schedule_.advance(*exchange_, wake); }
  bool can_advance() const override { return schedule_.can_advance(); }

 private:
  void start() {
    if (length_ == 0 && call_.op != Op::kAllToAll) return;  // comparing the calls was the barrier
    switch (call_.op) {
      case Op::kAllReduce:
        return start_all_reduce();
      case Op::kReduceScatter:
        return start_reduce_scatter();
      case Op::kAllGather:
        return start_all_gather();
      case Op::kReduce:
        start_reduce();
        break;
      case Op::kBroadcast:
        start_broadcast();
        break;
      default:
        start_pairwise();
    }
    if ((step_ + 1) % kStepsBetweenBarriers == 0 && step_ + kStepsBetweenBarriers < collective_.steps)
      schedule_.add_copies(barrier_rounds(*exchange_));
  }

  std::byte* input(const Participant& rank, int part = 0) const {
    return data_of_(rank).input(collective_, rank, step_) + part * plan_.piece();
  }
  std::byte* output(const Participant& rank, int part = 0) const {
    return data_of_(rank).output(collective_, rank, step_) + part * plan_.piece();
  }

  std::vector<Input> inputs(int part = 0) const {
    std::vector<Input> all;
    all.reserve(local_.size());
    for (const Participant& rank : local_) all.push_back({input(rank, part), rank.call.factor});
    return all;
  }

  // All local ranks' outputs. That of `holder`, the rank in whose memory the result is made, comes first.
  std::vector<std::byte*> outputs(const Participant& holder) const {
    std::vector<std::byte*> all;
    all.reserve(local_.size() + 1);
    for (const Participant& rank : local_) all.push_back(output(rank));
    std::swap(all.front(), all[&holder - local_.data()]);
    return all;
  }

  const Participant* local_root() const {
    const auto found = std::ranges::find(local_, call_.root, &Participant::position);
    return found == local_.end() ? nullptr : &*found;
  }

  const Participant& root_or_first() const {
    return local_root() != nullptr ? *local_root() : local_.front();
  }

  // The local rank in whose slot a sum is finished.
  const Participant& local_owner() const {
    const auto found = std::ranges::find_if(local_, [&](const Participant& rank) {
      return std::ranges::binary_search(group_.owners, rank.position);
    });
    return found == local_.end() ? local_.front() : *found;
  }

  void copy_to_other_ranks(const Participant& holder, size_t bytes) const {
    for (const Participant& rank : local_) {
      if (&rank != &holder) std::copy_n(output(holder), bytes, output(rank));
    }
  }

  bool partials_fit_in_place() const { return reducer_->partial_size(length_) == length_; }

  // A lone rank's input is the pod's partial result already.
  void reduce_local_ranks(std::byte* partial, int part = 0) const {
    if (local_.size() > 1 || partial != input(local_.front(), part) ||
        call_.reduction == Reduction::kPremulSum)
      reducer_->start(inputs(part), partial, length_);
  }

  size_t size_on_link(size_t partial_bytes) const {
    return is_compressed_ ? compressed_size(partial_bytes) : partial_bytes;
  }

  void combine_into(const Parts& partials, const std::byte* message) const {
    for (const std::span<std::byte> part : partials) {
      if (is_compressed_) {
        add_compressed(part.data(), message, part.size());
      } else {
        reducer_->combine(part.data(), message, part.size());
      }
      message += size_on_link(part.size());
    }
  }

  void add_compressed_send(Schedule::Stage& stage, PodMessage partials) {
    const size_t bytes = compressed_size(total_bytes(partials.parts));
    const std::span compressed(scratch_.take(bytes), bytes);
    stage.sent.push_back({partials.pod, Parts{compressed}});
    stage.work = [compressed, parts = std::move(partials.parts)] {
      std::byte* next = compressed.data();
      for (const std::span<std::byte> part : parts)
        compress(std::exchange(next, next + compressed_size(part.size())), part.data(), part.size());
    };
  }

  // For the rounds of a reduce or a reduce-scatter.
  void add_reductions(Rounds rounds) {
    for (auto& [sent, received] : rounds) {
      Schedule::Stage& stage = schedule_.add_stage();
      if (sent) is_compressed_ ? add_compressed_send(stage, std::move(*sent)) : stage.sent.push_back(*sent);
      if (!received) continue;
      Schedule::Incoming& incoming = stage.received.emplace_back();
      incoming.pod = received->pod;
      incoming.bytes = size_on_link(total_bytes(received->parts));
      incoming.use = [this, parts = std::move(received->parts)](std::byte* other) {
        combine_into(parts, other);
      };
    }
  }

  // Each value is finished by one pod and copied from there, so every rank gets the same bits.
  void start_all_reduce() {
    const Participant& holder = local_owner();
    if (exchange_->pods == 1) return reducer_->reduce(inputs(), outputs(holder), length_);
    if (exchange_->pods == 2 && group_.owners.empty() && partials_fit_in_place())
      return is_compressed_ ? swap_compressed_sums() : swap_sums();
    const size_t item = item_bytes(call_.type);
    std::vector<size_t> bounds = group_.slices_by_pod(length_ / item);
    std::vector<size_t> partial_bounds;
    partial_bounds.reserve(bounds.size());
    for (size_t& bound : bounds) partial_bounds.push_back(reducer_->partial_size(bound *= item));
    std::byte* result = output(holder);
    std::byte* partial = partials_fit_in_place() ? result : scratch_.take(partial_bounds.back());
    reduce_local_ranks(partial);
    add_reductions(reduce_scatter_rounds(*exchange_, partial, partial_bounds));

    const int own = exchange_->own;
    const std::span slice(result + bounds[own], result + bounds[own + 1]);
    schedule_.add_work([this, slice, sum = partial + partial_bounds[own]] {
      reducer_->finish(sum, slice.data(), slice.size());
    });
    if (is_compressed_) {
      add_compressed_all_gather(result, std::move(bounds));
    } else {
      schedule_.add_copies(all_gather_rounds(*exchange_, result, bounds));
    }
    schedule_.add_work([this, &holder] { copy_to_other_ranks(holder, length_); });
  }

  // The pod that finished a slice takes the rounded values too.
  void add_compressed_all_gather(std::byte* result, std::vector<size_t> bounds) {
    std::byte* compressed = scratch_.take(compressed_size(length_));
    schedule_.add_work([=, from = bounds[exchange_->own], to = bounds[exchange_->own + 1]] {
      compress(compressed + compressed_size(from), result + from, to - from);
    });
    for (size_t& bound : bounds) bound = compressed_size(bound);
    schedule_.add_copies(all_gather_rounds(*exchange_, compressed, bounds));
    schedule_.add_work([this, result, compressed] { expand(result, compressed, length_); });
  }

  // Two pods exchange their whole sums in one round, which sends no more bytes than the usual two rounds.
  // Both combine the sums in the order of the pods.
  Schedule::Incoming& add_swap(std::span<std::byte> own) {
    const int other = 1 - exchange_->own;
    Schedule::Stage& stage = schedule_.add_stage();
    stage.sent.push_back({other, Parts{own}});
    stage.received.push_back({.pod = other, .bytes = own.size()});
    return stage.received.back();
  }

  std::array<Input, 2> in_order_of_pods(const std::byte* own, const std::byte* theirs) const {
    return exchange_->own == 0 ? std::array{Input{own}, Input{theirs}}
                               : std::array{Input{theirs}, Input{own}};
  }

  void swap_sums() {
    std::byte* own = output(local_.front());
    reduce_local_ranks(own);
    Schedule::Incoming& incoming = add_swap({own, length_});
    // A second rank's input has been used, and its place is still in the cache.
    if (local_.size() > 1) incoming.parts.emplace_back(output(local_.back()), length_);
    incoming.use = [this, own](std::byte* theirs) {
      std::vector<std::byte*> targets = outputs(local_.front());
      // The result is also written over the message. The thread that reads the network reuses that memory,
      // and its writes are slow if another core has only read it.
      if (theirs != targets.back()) targets.push_back(theirs);
      reducer_->reduce(in_order_of_pods(own, theirs), targets, length_);
    };
  }

  // Each pod adds its own sum as the other has got it, rounded.
  void swap_compressed_sums() {
    std::byte* result = output(local_.front());
    const std::span own(scratch_.take(compressed_size(length_)), compressed_size(length_));
    reduce_local_ranks(result);
    compress(own.data(), result, length_);
    add_swap(own).use = [this, result, own](const std::byte* theirs) {
      const auto [first, second] = in_order_of_pods(own.data(), theirs);
      expand(result, first.data, length_);
      add_compressed(result, second.data, length_);
      reducer_->finish(result, result, length_);
      copy_to_other_ranks(local_.front(), length_);
    };
  }

  // Only the root reads its slot afterwards.
  void start_reduce() {
    const size_t size = reducer_->partial_size(length_);
    const std::span partial(partials_fit_in_place() ? output(root_or_first()) : scratch_.take(size), size);
    reduce_local_ranks(partial.data());
    add_reductions(reduce_rounds(*exchange_, partial, group_.pod_of(call_.root)));
    if (const Participant* root = local_root())
      schedule_.add_work([this, partial, root] { reducer_->finish(partial.data(), output(*root), length_); });
  }

  void start_broadcast() {
    const Participant& holder = root_or_first();
    schedule_.add_copies(broadcast_rounds(*exchange_, {output(holder), length_}, group_.pod_of(call_.root)));
    schedule_.add_work([this, &holder] { copy_to_other_ranks(holder, length_); });
  }

  // Visits the group's positions in the order of Group::blocks_by_pod, with each one's offset.
  void for_each_position(size_t bytes, const auto& visit) const {
    size_t offset = 0;
    for (const Group::Pod& pod : group_.pods) {
      for (const int position : pod.positions) visit(position, std::exchange(offset, offset + bytes));
    }
  }

  // Whether a slot's parts lie as Group::blocks_by_pod has them, so that the pods can work in the slot
  // itself.
  bool slots_are_ordered_by_pod() const {
    bool is_so = true;
    for_each_position(length_,
                      [&](int position, size_t offset) { is_so &= offset == position * plan_.piece(); });
    return is_so;
  }

  void start_reduce_scatter() {
    const size_t size = reducer_->partial_size(length_);
    const std::vector<size_t> bounds = group_.blocks_by_pod(size);
    const bool is_in_slot = partials_fit_in_place() && slots_are_ordered_by_pod();
    std::byte* partial = is_in_slot ? input(local_.front()) : scratch_.take(bounds.back());
    for_each_position(size,
                      [&](int position, size_t offset) { reduce_local_ranks(partial + offset, position); });
    add_reductions(reduce_scatter_rounds(*exchange_, partial, bounds));
    schedule_.add_work([this, size, own = partial + bounds[exchange_->own]] {
      for (size_t i = 0; i < local_.size(); ++i) reducer_->finish(own + i * size, output(local_[i]), length_);
    });
  }

  void start_all_gather() {
    const std::vector<size_t> bounds = group_.blocks_by_pod(length_);
    std::byte* all = slots_are_ordered_by_pod() ? output(local_.front()) : scratch_.take(bounds.back());
    for (size_t i = 0; i < local_.size(); ++i) {
      std::copy_n(input(local_[i]), length_, all + bounds[exchange_->own] + i * length_);
    }
    schedule_.add_copies(all_gather_rounds(*exchange_, all, bounds));
    schedule_.add_work([this, all] {
      for (const Participant& rank : local_) {
        if (output(rank) == all) continue;
        for_each_position(length_, [&](int position, size_t offset) {
          std::copy_n(all + offset, length_, output(rank, position));
        });
      }
    });
  }

  // In gather, scatter and all-to-all: the bytes of this step that pass from one rank to another.
  std::span<std::byte> outgoing(const Participant& from, int to) const {
    if (call_.op == Op::kGather) return {input(from), to == call_.root ? length_ : 0};
    if (call_.op == Op::kScatter) return {input(from, to), from.position == call_.root ? length_ : 0};
    return {input(from, to), plan_.length(from.send_bytes[to], step_)};
  }
  std::span<std::byte> incoming(int from, const Participant& to) const {
    if (call_.op == Op::kGather) return {output(to, from), to.position == call_.root ? length_ : 0};
    if (call_.op == Op::kScatter) return {output(to), from == call_.root ? length_ : 0};
    return {output(to, from), plan_.length(to.recv_bytes[from], step_)};
  }

  void add_pairs(Schedule::Stage& stage, int pod) const {
    Parts sent;
    for (const Participant& from : local_) {
      for (const int to : group_.pods[pod].positions) {
        if (const auto part = outgoing(from, to); !part.empty()) sent.push_back(part);
      }
    }
    if (!sent.empty()) stage.sent.push_back({pod, std::move(sent)});

    Parts received;
    for (const int from : group_.pods[pod].positions) {
      for (const Participant& to : local_) {
        if (const auto part = incoming(from, to); !part.empty()) received.push_back(part);
      }
    }
    const size_t bytes = total_bytes(received);
    if (bytes > 0) stage.received.push_back({.pod = pod, .bytes = bytes, .parts = std::move(received)});
  }

  void start_pairwise() {
    for (const Participant& from : local_) {
      for (const Participant& to : local_) {
        std::ranges::copy(outgoing(from, to.position), incoming(from.position, to).data());
      }
    }
    const int pods = exchange_->pods;
    Schedule::Stage& stage = schedule_.add_stage();
    for (int places = 1; places < pods; ++places) add_pairs(stage, (exchange_->own + places) % pods);
  }

  const Collective& collective_;
  const Signature& call_;
  const Group& group_;
  const std::vector<Participant>& local_;
  const Plan& plan_;
  const uint64_t step_;
  const size_t length_;
  const bool is_compressed_;
  const std::unique_ptr<Exchange> exchange_;
  const RankDataOf data_of_;
  std::optional<Reducer> reducer_;
  Scratch scratch_;
  Schedule schedule_;  // last, so that its receives are withdrawn before their memory is freed
};

}  // namespace

std::unique_ptr<Step> start_step(const Collective& collective, uint64_t step, RankDataOf data_of) {
  return std::make_unique<ScheduledStep>(collective, step, data_of);
}

}  // namespace gradkeel::cpu
