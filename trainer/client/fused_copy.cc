#include "trainer/client/fused_copy.h"

#include <algorithm>

#include "trainer/client/default_float_mode.h"

namespace gradkeel::client {
namespace {

constexpr uint64_t kCacheBypassBytes = uint64_t{16} << 20;
constexpr size_t kBuffers = GroupMemory::kStagingBuffers;

uint64_t divide_up(uint64_t value, uint64_t by) { return value / by + (value % by != 0 ? 1 : 0); }

uint64_t part_bytes(const PodCall& call) {
  uint64_t bytes = largest_part(call.work);
  if (call.op == Op::kAllReduce || call.op == Op::kReduce)
    return divide_up(bytes, call.ranks * kCacheLine) * kCacheLine;
  for (size_t rank = 0; rank < call.ranks && call.op == Op::kAllToAll; ++rank)
    bytes = std::max(bytes, call.announcement_of(rank).largest_part);
  return bytes;
}

size_t piece_bytes(const PodCall& call) {
  const size_t pieces = call.op == Op::kBroadcast ? 1 : std::max<size_t>(call.ranks, 2);
  return GroupMemory::kStagingBytes / pieces / kCacheLine * kCacheLine;
}

// Whether the output should go past the caches. That gains nothing in a reduction.
bool bypasses_cache(const PodCall& call) {
  uint64_t bytes = 0;
  for (const View& output : call.work.outputs) bytes += output.bytes();
  return !reduces(call.op) && bytes >= kCacheBypassBytes;
}

}  // namespace

FusedCopyExecutor::FusedCopyExecutor(const PodCall& call, CallControl& calls)
    : call_(call),
      calls_(calls),
      part_bytes_(part_bytes(call)),
      piece_bytes_(piece_bytes(call)),
      steps_(divide_up(part_bytes_, piece_bytes_)),
      first_step_(call.memory.members()[call.own].staged.load()),
      bypasses_cache_(bypasses_cache(call)) {
  const Signature& signature = call.work.signature;
  if (reduces(call.op)) reducer_.emplace(signature.type, signature.reduction, static_cast<int>(call.ranks));
  // Where data flows one way, nobody should wait for a rank's empty half of each step.
  if (reducer_ || !has_root(call.op)) return;
  if (call.own != call.root && call.op != Op::kGather) publish(&MemberState::staged, staged_, steps_);
  if ((call.own == call.root) != (call.op == Op::kGather)) publish(&MemberState::taken, taken_, steps_);
}

// The oldest step goes first, while its data is still in the cache.
bool FusedCopyExecutor::advance(Deadline deadline) {
  const auto can_advance = [this] { return may_drain() || may_take() || may_stage(); };
  while (staged_ < steps_ || finished() < steps_) {
    if (calls_.failure.is_set()) return false;
    if (may_drain()) {
      drain(drained_++);
    } else if (may_take()) {
      reducer_ ? reduce(taken_) : copy_out(taken_);
      publish(&MemberState::taken, taken_, taken_ + 1);
    } else if (may_stage()) {
      reducer_ ? stage_terms(staged_) : stage_parts(staged_);
      publish(&MemberState::staged, staged_, staged_ + 1);
    } else if (Clock::now() >= deadline || !call_.memory.wait(can_advance, calls_.failure, deadline)) {
      return false;
    }
  }
  return true;
}

// No rank goes beyond this call's steps until this one has announced the next, so a higher count is corrupt.
bool FusedCopyExecutor::others_reached(Counter counter, uint64_t steps) const {
  const std::span<MemberState> members = call_.memory.members();
  return std::ranges::all_of(members, [&](const MemberState& member) {
    if (&member == &members[call_.own]) return true;
    const uint64_t reached = (member.*counter).load() - first_step_;
    return reached >= steps && reached <= steps_;
  });
}

// A buffer is free again once every rank has taken the step that last used it, and this one has drained it.
bool FusedCopyExecutor::may_stage() const {
  if (staged_ == steps_ || staged_ >= finished() + kBuffers) return false;
  return staged_ < kBuffers || others_reached(&MemberState::taken, staged_ - kBuffers + 1);
}

// An output may be one of the inputs, so nothing of a step is written before all of it has been staged.
bool FusedCopyExecutor::may_take() const {
  return taken_ < staged_ && others_reached(&MemberState::staged, taken_ + 1);
}

bool FusedCopyExecutor::may_drain() const {
  return shares_out_sums() && drained_ < taken_ && others_reached(&MemberState::taken, drained_ + 1);
}

// Whoever waits for a step waits for all ranks, itself included. So only the last to get there wakes them.
void FusedCopyExecutor::publish(Counter counter, uint64_t& steps, uint64_t reached) const {
  const uint64_t before = std::exchange(steps, reached);
  (call_.memory.members()[call_.own].*counter).store(first_step_ + reached);
  call_.memory.wake_if([&] { return others_reached(counter, before + 1); });
  ++calls_.control.steps_elsewhere;
}

FusedCopyExecutor::Range FusedCopyExecutor::range_of(const View& view, size_t part, uint64_t step) const {
  const uint64_t start = shares_out_sums() ? part * part_bytes_ : 0;
  const uint64_t offset = start + step * piece_bytes_;
  const uint64_t end = std::min(view.bytes(), start + part_bytes_);
  return {offset, offset < end ? std::min<uint64_t>(piece_bytes_, end - offset) : 0};
}

// Where `from` leaves a step's piece for `to`. What is the same for several ranks is left once, and a
// shared-out sum comes back in the same memory. Otherwise two ranks swap their pieces' places with each reuse
// of a buffer, so that each writes where it last read.
std::byte* FusedCopyExecutor::piece(size_t from, size_t to, uint64_t step) const {
  const uint64_t count = first_step_ + step;
  if (call_.op == Op::kBroadcast || (call_.op == Op::kAllGather && call_.ranks > 2))
    return call_.memory.staging_buffer(from, count);
  if (!shares_out_sums() && count / kBuffers % 2 != 0) std::swap(from, to);
  return call_.memory.staging_buffer(from, count) + to * piece_bytes_;
}

void FusedCopyExecutor::stage_terms(uint64_t step) const {
  for (size_t part = 0; part < call_.ranks; ++part) {
    if (part == call_.own) continue;
    const View& input = call_.work.inputs[shares_out_sums() ? 0 : part];
    const auto [offset, length] = range_of(input, part, step);
    input.read(offset, length, piece(call_.own, part, step));
  }
}

void FusedCopyExecutor::reduce(uint64_t step) const {
  const size_t own = call_.own;
  const View& input = call_.work.inputs[shares_out_sums() ? 0 : own];
  const bool keeps_sum = call_.op != Op::kReduce || own == call_.root;
  const View& output = keeps_sum ? call_.work.outputs.front() : input;
  const uint64_t offset = range_of(input, own, step).offset;
  const size_t length = std::min(range_of(input, own, step).length, range_of(output, own, step).length);
  if (length == 0) return;

  // Data that the kernels cannot address where it lies is copied through this rank's own piece.
  std::byte* const own_piece = piece(own, own, step);
  const auto addressable = [&](const View& view) {
    std::byte* run = view.as_one_run(offset, length);
    return run != nullptr && reducer_->can_address(run) ? run : own_piece;
  };
  std::vector<cpu::Input>& terms = call_.scratch.terms;
  std::vector<std::byte*>& targets = call_.scratch.targets;
  terms.clear();
  targets.clear();
  if (keeps_sum) targets.push_back(addressable(output));
  for (size_t rank = 0; rank < call_.ranks; ++rank) {
    std::byte* const term = rank == own ? addressable(input) : piece(rank, own, step);
    terms.push_back({term, call_.announcement_of(rank).factor});
    if (rank != own && (call_.op == Op::kAllReduce || (call_.op == Op::kReduce && rank == call_.root)))
      targets.push_back(term);
  }
  if (terms[own].data == own_piece) input.read(offset, length, own_piece);
  const DefaultFloatMode float_mode;
  reducer_->reduce(terms, targets, length);
  if (targets.front() == own_piece) output.write(offset, length, own_piece);
}

void FusedCopyExecutor::drain(uint64_t step) const {
  if (call_.op == Op::kReduce && call_.own != call_.root) return;
  const View& output = call_.work.outputs.front();
  for (size_t part = 0; part < call_.ranks; ++part) {
    if (part != call_.own) write_output(output, range_of(output, part, step), piece(call_.own, part, step));
  }
}

// This rank's own part goes last, since its output may be another part's input.
void FusedCopyExecutor::stage_parts(uint64_t step) const {
  const size_t own = call_.own;
  const std::byte* staged = nullptr;
  for (size_t rank = 0; rank < call_.ranks; ++rank) {
    const View* const input = rank == own ? nullptr : call_.input_for(rank);
    std::byte* const place = piece(own, rank, step);
    if (input == nullptr || place == staged) continue;
    const auto [offset, length] = range_of(*input, rank, step);
    input->read(offset, length, place);
    staged = place;
  }
  const View* const input = call_.input_for(own);
  const View* const output = call_.output_from(own);
  if (input == nullptr || output == nullptr) return;
  Range range = range_of(*input, own, step);
  range.length = std::min(range.length, range_of(*output, own, step).length);
  if (const std::byte* source = source_of_copy(*input, *output, range.offset, range.length, call_.scratch))
    write_output(*output, range, source);
}

void FusedCopyExecutor::copy_out(uint64_t step) const {
  for (size_t rank = 0; rank < call_.ranks; ++rank) {
    if (const View* output = rank == call_.own ? nullptr : call_.output_from(rank))
      write_output(*output, range_of(*output, rank, step), piece(rank, call_.own, step));
  }
}

void FusedCopyExecutor::write_output(const View& output, Range range, const std::byte* source) const {
  if (std::byte* run = bypasses_cache_ ? output.as_one_run(range.offset, range.length) : nullptr)
    return cpu::instruction_sets().front().stream(run, source, range.length);
  output.write(range.offset, range.length, source);
}

}  // namespace gradkeel::client
