#include "trainer/client/work.h"

#include <algorithm>
#include <utility>

#include "common/error/error.h"
#include "common/text/text.h"

namespace gradkeel::client {
namespace {

static_assert(static_cast<int>(Op::kRecv) == GRADKEEL_RECV && kOpCount == GRADKEEL_RECV + 1);
static_assert(static_cast<int>(DType::kBool) == GRADKEEL_BOOL && kDTypeCount == GRADKEEL_BOOL + 1);
static_assert(static_cast<int>(Reduction::kXor) == GRADKEEL_XOR && kReductionCount == GRADKEEL_XOR + 1);

template <typename Enum>
Enum checked_enum(int value, int count, std::string_view what) {
  if (value < 0 || value >= count) throw InvalidInput(cat("there is no ", what, " with the number ", value));
  return static_cast<Enum>(value);
}

struct PartCounts {
  int inputs;
  int outputs;
};

PartCounts part_counts(Op op, int ranks, bool is_root) {
  const int at_root = is_root ? 1 : 0;
  switch (op) {
    case Op::kAllReduce:
      return {1, 1};
    case Op::kReduce:
      return {1, at_root};
    case Op::kBroadcast:
      return {at_root, 1 - at_root};
    case Op::kAllGather:
      return {1, ranks};
    case Op::kReduceScatter:
      return {ranks, 1};
    case Op::kGather:
      return {1, at_root * ranks};
    case Op::kScatter:
      return {at_root * ranks, 1};
    case Op::kAllToAll:
      return {ranks, ranks};
    case Op::kSend:
      return {1, 0};
    case Op::kRecv:
      return {0, 1};
    default:
      return {0, 0};
  }
}

std::vector<View> cut_into_parts(const gradkeel_buffer* buffers, uint32_t given, int parts,
                                 std::string_view side) {
  if (parts == 0) return {};
  if (buffers == nullptr) given = 0;
  if (std::cmp_equal(given, parts)) return {buffers, buffers + given};
  if (given != 1)
    throw InvalidInput(cat("it needs ", parts, ' ', side, parts == 1 ? "" : "s", ", not ", given));
  const View whole(*buffers);
  if (whole.bytes() % parts != 0) {
    throw InvalidInput(
        cat("the ", side, "'s ", whole.bytes(), " bytes cannot be shared equally by ", parts, " ranks"));
  }
  std::vector<View> views;
  views.reserve(parts);
  for (int part = 0; part < parts; ++part)
    views.push_back(whole.slice(whole.bytes() / parts * part, whole.bytes() / parts));
  return views;
}

void take_buffers(Work& work, const gradkeel_call& call) {
  Signature& signature = work.signature;
  const PartCounts counts =
      part_counts(signature.op, work.group->size(), signature.root == work.group->position);
  work.inputs = cut_into_parts(call.inputs, call.input_count, counts.inputs, "input");
  work.outputs = cut_into_parts(call.outputs, call.output_count, counts.outputs, "output");
  if (std::ranges::any_of(work.outputs, &View::repeats_items)) {
    throw InvalidInput(
        "several items of an output share one address, as in an expanded tensor; copy it first");
  }
  const bool equal_parts = signature.op != Op::kAllToAll && signature.op != Op::kBarrier;
  if (equal_parts) signature.bytes = (work.inputs.empty() ? work.outputs : work.inputs).front().bytes();
  for (const auto* side : {&work.inputs, &work.outputs}) {
    for (const View& part : *side) {
      if (equal_parts && part.bytes() != signature.bytes) {
        throw InvalidInput(cat("each rank's part must have the same size, but here are parts of ",
                               signature.bytes, " and ", part.bytes(), " bytes"));
      }
      if (part.bytes() % item_bytes(signature.type) != 0) {
        throw InvalidInput(cat("a part of ", part.bytes(), " bytes is not a whole number of ",
                               name_of(signature.type), " values"));
      }
    }
  }
}

}  // namespace

Group::Group(std::string_view name, std::vector<int> ranks, int rank, int world_size, Milliseconds limit)
    : members(std::move(ranks)),
      id(stable_hash(name) ^ digest_of(members)),
      position(position_of(rank)),
      timeout(limit) {
  validate_members(members, world_size);
  if (position == size()) throw InvalidInput(cat("rank ", rank, " cannot create a group that it is not in"));
}

int Group::position_of(int rank) const {
  return static_cast<int>(std::ranges::find(members, rank) - members.begin());
}

Work::Work(std::shared_ptr<Group> on, const gradkeel_call& call)
    : group(std::move(on)),
      factor(call.factor),
      peer(call.peer),
      tag(call.tag),
      timeout(call.timeout_ms != 0 ? Milliseconds(call.timeout_ms) : group->timeout.load()) {
  signature.group = group->id;
  signature.op = checked_enum<Op>(call.op, kOpCount, "operation");
  if (signature.op != Op::kBarrier) signature.type = checked_enum<DType>(call.type, kDTypeCount, "type");
  signature.on_gpu = (call.flags & GRADKEEL_ON_GPU) != 0 && signature.op != Op::kBarrier ? 1 : 0;
  if (reduces(signature.op))
    signature.reduction = checked_enum<Reduction>(call.reduction, kReductionCount, "reduction");
  if (has_root(signature.op)) signature.root = call.peer;
  if (!is_transfer()) validate(signature, group->size(), factor);
  try {
    const bool any_source = signature.op == Op::kRecv && peer == GRADKEEL_ANY_SOURCE;
    if (is_transfer() && !any_source && (peer < 0 || peer >= group->size())) {
      throw InvalidInput(cat("the peer is ", peer, ", but the group's ranks are 0 to ", group->size() - 1));
    }
    take_buffers(*this, call);
    if (!on_gpu()) input_copy = {inputs, outputs};
    if (!on_gpu() && !is_transfer()) footprint = {inputs, outputs};
    keeps_timeout = (call.flags & GRADKEEL_KEEP_TIMEOUT) != 0;
    if (keeps_timeout && !is_transfer()) throw InvalidInput("only a send or a receive can keep its timeout");
  } catch (const InvalidInput& error) {
    throw InvalidInput(cat(name_of(signature.op), ": ", error.what()));
  }
}

Work::Work(std::shared_ptr<Group> on, const Signature& call, std::vector<View> from, std::vector<View> to)
    : group(std::move(on)),
      signature(call),
      timeout(group->timeout.load()),
      inputs(std::move(from)),
      outputs(std::move(to)) {
  signature.group = group->id;
  if (!on_gpu()) footprint = {inputs, outputs};
}

}  // namespace gradkeel::client
