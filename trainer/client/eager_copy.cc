#include "trainer/client/eager_copy.h"

#include <algorithm>

#include "trainer/client/default_float_mode.h"

namespace gradkeel::client {
namespace {

bool has_input_for_each(Op op) {
  return op == Op::kReduceScatter || op == Op::kScatter || op == Op::kAllToAll;
}

size_t largest_piece(size_t ranks) { return GroupMemory::kEagerBytes / ranks / kCacheLine * kCacheLine; }

// A rank may read a part from every rank, and a fused copy would share that work out.
bool is_small(const PodCall& call) { return largest_part(call.work) <= largest_piece(call.ranks); }

// Where `from` leaves what `to` needs. The parts lie close together, unless their sizes may differ.
std::byte* piece(const PodCall& call, size_t from, size_t to) {
  std::byte* const buffer = call.memory.eager_buffer(from, call.number);
  if (!has_input_for_each(call.op)) return buffer;
  if (call.op == Op::kAllToAll) return buffer + to * largest_piece(call.ranks);
  return buffer + to * ((call.work.signature.bytes + kCacheLine - 1) / kCacheLine * kCacheLine);
}

void reduce(const PodCall& call) {
  const Work& work = call.work;
  if (call.op == Op::kReduce && call.own != call.root) return;
  const View& input = work.inputs[call.op == Op::kReduceScatter ? call.own : 0];
  const View& output = work.outputs.front();
  const size_t length = std::min(input.bytes(), output.bytes());
  if (length == 0) return;

  // The rank's own copy may be another's to write by now, so it reads its input again.
  const cpu::Reducer reducer(work.signature.type, work.signature.reduction, static_cast<int>(call.ranks));
  std::byte* term = input.as_one_run(0, length);
  std::byte* target = output.as_one_run(0, length);
  const bool is_addressable =
      term != nullptr && target != nullptr && reducer.can_address(term) && reducer.can_address(target);
  if (!is_addressable) {
    term = target = call.scratch.bytes(length);
    input.read(0, length, term);
  }
  std::vector<cpu::Input>& terms = call.scratch.terms;
  terms.resize(call.ranks);
  for (size_t rank = 0; rank < call.ranks; ++rank)
    terms[rank] = {rank == call.own ? term : piece(call, rank, call.own), call.announcement_of(rank).factor};
  const DefaultFloatMode float_mode;
  reducer.reduce(terms, {&target, 1}, length);
  if (!is_addressable) output.write(0, length, target);
}

// An output may be another part's input, so this rank's own part goes first.
void copy_out(const PodCall& call) {
  const View* const input = call.input_for(call.own);
  if (const View* output = call.output_from(call.own); input != nullptr && output != nullptr) {
    const size_t length = std::min(input->bytes(), output->bytes());
    if (const std::byte* source = source_of_copy(*input, *output, 0, length, call.scratch))
      output->write(0, length, source);
  }
  for (size_t rank = 0; rank < call.ranks; ++rank) {
    if (const View* output = rank == call.own ? nullptr : call.output_from(rank))
      output->write(0, output->bytes(), piece(call, rank, call.own));
  }
}

}  // namespace

bool stage_eagerly(const PodCall& call) {
  if (!is_small(call) || (call.op == Op::kAllReduce && call.work.has_owners)) return false;
  const std::vector<View>& inputs = call.work.inputs;
  const bool only_receives = call.op == Op::kGather || call.op == Op::kReduce
                                 ? call.own == call.root
                                 : has_root(call.op) && call.own != call.root;
  if (only_receives || call.ranks == 1) return true;
  for (size_t part = 0; part < inputs.size(); ++part) {
    if (part != call.own || !has_input_for_each(call.op))
      inputs[part].read(0, inputs[part].bytes(), piece(call, call.own, part));
  }
  return true;
}

void finish_eagerly(const PodCall& call) { reduces(call.op) ? reduce(call) : copy_out(call); }

}  // namespace gradkeel::client
