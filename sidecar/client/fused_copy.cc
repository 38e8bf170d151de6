#include "sidecar/client/fused_copy.h"

#include <algorithm>
#include <array>

namespace gradkeel::client {
namespace {

constexpr uint64_t kCacheLine = 64;

uint64_t part_bytes(const Signature& call, size_t ranks) {
  if (call.op != Op::kAllReduce) return call.bytes;
  return (call.bytes + ranks * kCacheLine - 1) / (ranks * kCacheLine) * kCacheLine;
}

// One side of the call, as a part for each rank. Where it has only this rank's part, the others are empty.
std::vector<View> parts_of(const std::vector<View>& side, const Work& work) {
  const size_t ranks = work.group->size();
  if (side.size() == ranks) return side;
  const View& whole = side.front();
  std::vector<View> parts(ranks);
  if (work.signature.op != Op::kAllReduce) {
    parts[work.group->position] = whole;
    return parts;
  }
  const uint64_t share = part_bytes(work.signature, ranks);
  for (size_t part = 0; part < ranks && part * share < whole.bytes(); ++part)
    parts[part] = whole.slice(part * share, std::min(share, whole.bytes() - part * share));
  return parts;
}

}  // namespace

FusedCopy::FusedCopy(const Work& work, Control& control, const Failure& failure)
    : control_(control),
      failure_(failure),
      op_(work.signature.op),
      own_(work.group->position),
      plan_(Op::kAllGather, work.group->size(), Desk::kTrayBytes),
      inputs_(parts_of(work.inputs, work)),
      outputs_(parts_of(work.outputs, work)),
      steps_(plan_.steps(part_bytes(work.signature, work.group->size()))),
      terms_(work.group->size()),
      staged_(op_ == Op::kAllGather ? steps_ : 0),
      drained_(op_ == Op::kReduceScatter ? steps_ : 0),
      on_failure_(failure.token(),
                  [&bell = work.commons->desk(work.group->members[own_]).bell] { bell.ring(); }) {
  for (const int rank : work.group->members) desks_.push_back(&work.commons->desk(rank));
  if (reduces(op_)) reducer_.emplace(work.signature.type, work.signature.reduction, work.group->size());
  desks_[own_]->factor = work.factor;
}

// The oldest step goes first, while its data is still in the cache.
bool FusedCopy::advance(Deadline deadline) {
  while (std::min(reduced_, drained_) < steps_) {
    if (failure_.tripped()) return false;
    if (may_drain()) {
      drain(drained_);
      announce(&Desk::drained, ++drained_);
    } else if (may_reduce()) {
      reducer_ ? reduce(reduced_) : offer(reduced_);
      announce(&Desk::reduced, ++reduced_);
    } else if (may_stage()) {
      stage(staged_);
      announce(&Desk::staged, ++staged_);
    } else if (Clock::now() >= deadline ||
               !desks_[own_]->bell.wait(
                   [&] { return may_drain() || may_reduce() || may_stage() || failure_.tripped(); },
                   deadline)) {
      return false;
    }
  }
  return true;
}

void FusedCopy::clear_desk() {
  for (const Counter counter : {&Desk::staged, &Desk::reduced, &Desk::drained}) desks_[own_]->*counter = 0;
}

bool FusedCopy::others_reached(Counter counter, uint64_t steps) const {
  return std::ranges::all_of(
      desks_, [&](const Desk* desk) { return desk == desks_[own_] || (desk->*counter).load() >= steps; });
}

bool FusedCopy::tray_is_free(Counter readers, uint64_t step) const {
  return step < Desk::kTrays || others_reached(readers, step - Desk::kTrays + 1);
}

bool FusedCopy::may_stage() const { return staged_ < steps_ && tray_is_free(&Desk::reduced, staged_); }

// An output may be one of the inputs, so nothing of a step is written before all of it has been staged.
bool FusedCopy::may_reduce() const {
  return reduced_ < staged_ && (op_ == Op::kAllGather || others_reached(&Desk::staged, reduced_ + 1)) &&
         (op_ == Op::kReduceScatter || tray_is_free(&Desk::drained, reduced_));
}

bool FusedCopy::may_drain() const {
  return drained_ < reduced_ && others_reached(&Desk::reduced, drained_ + 1);
}

std::byte* FusedCopy::piece(size_t holder, size_t part, uint64_t step) const {
  return desks_[holder]->tray(step) + part * plan_.piece();
}

void FusedCopy::stage(uint64_t step) const {
  for (size_t part = 0; part < inputs_.size(); ++part) {
    if (part == own_) continue;
    const View& input = inputs_[part];
    input.read(step * plan_.piece(), plan_.length(input.bytes(), step), piece(own_, part, step));
  }
}

void FusedCopy::reduce(uint64_t step) {
  const View& input = inputs_[own_];
  const View& output = outputs_[own_];
  const uint64_t offset = step * plan_.piece();
  const size_t length = plan_.length(std::min(input.bytes(), output.bytes()), step);
  if (length == 0) return;
  for (size_t rank = 0; rank < terms_.size(); ++rank)
    terms_[rank] = {piece(rank, own_, step), desks_[rank]->factor};

  // What the kernels cannot take where it lies goes by way of the tray.
  const auto direct = [&](const View& view) {
    std::byte* run = view.as_one_run(offset, length);
    return reducer_->can_address(run) ? run : nullptr;
  };
  std::byte* const on_tray = piece(own_, own_, step);
  if (const std::byte* in_tensor = direct(input)) {
    terms_[own_].data = in_tensor;
  } else {
    input.read(offset, length, on_tray);
  }
  if (std::byte* in_tensor = direct(output)) {
    const std::array targets{in_tensor, on_tray};
    reducer_->reduce(terms_, std::span(targets).first(op_ == Op::kAllReduce ? 2 : 1), length);
  } else {
    reducer_->reduce(terms_, std::array{on_tray}, length);
    output.write(offset, length, on_tray);
  }
}

void FusedCopy::offer(uint64_t step) const {
  const View& input = inputs_[own_];
  const View& output = outputs_[own_];
  const uint64_t offset = step * plan_.piece();
  input.read(offset, plan_.length(input.bytes(), step), piece(own_, own_, step));
  const size_t length = plan_.length(std::min(input.bytes(), output.bytes()), step);
  const std::byte* source = input.as_one_run(offset, length);
  if (source == nullptr || source != output.as_one_run(offset, length))
    output.write(offset, length, piece(own_, own_, step));
}

void FusedCopy::drain(uint64_t step) const {
  for (size_t part = 0; part < outputs_.size(); ++part) {
    if (part == own_) continue;
    const View& output = outputs_[part];
    output.write(step * plan_.piece(), plan_.length(output.bytes(), step), piece(part, part, step));
  }
}

void FusedCopy::announce(Counter counter, uint64_t steps) const {
  desks_[own_]->*counter = steps;
  ++control_.steps_elsewhere;
  for (Desk* desk : desks_) {
    if (desk != desks_[own_]) desk->bell.ring();
  }
}

}  // namespace gradkeel::client
