// The bytes of every message between sidecars. Each type's `fields` serves for writing and for reading.
#include <array>
#include <bit>
#include <concepts>
#include <cstring>

#include "common/text/text.h"
#include "sidecar/peer/messages/restart_messages.h"
#include "sidecar/peer/messages/snapshot_messages.h"

namespace gradkeel {
namespace {

static_assert(std::endian::native == std::endian::little, "tensors cross the network as they lie in memory");

// The largest step between two pods is half of this.
constexpr size_t kMaxFrameBytes = size_t{64} << 20;

// A writer sees a const message, and a reader one that it fills in.
template <typename Given, typename T>
concept Is = std::same_as<std::remove_const_t<Given>, T>;

// An integer takes its own size, and a bool or an enum one byte. A string, a vector or a map starts with a
// count of 4 bytes, and an optional with a bool.
class WireWriter {
 public:
  static constexpr bool kReads = false;

  void operator()(const auto&... values) { (put(values), ...); }
  void enumeration(auto value, auto /*last*/) { put(static_cast<uint8_t>(value)); }

  std::string bytes;

 private:
  template <typename T>
  void put(const T& value) {
    if constexpr (std::integral<T>) {
      bytes += bytes_of(value);
    } else {
      fields(*this, value);
    }
  }
  void put(const std::string& text) {
    put(static_cast<uint32_t>(text.size()));
    bytes += text;
  }
  template <typename T>
  void put(const std::vector<T>& items) {
    put(static_cast<uint32_t>(items.size()));
    for (const T& item : items) put(item);
  }
  template <typename T>
  void put(const std::map<uint64_t, T>& items) {
    put(static_cast<uint32_t>(items.size()));
    for (const auto& [key, value] : items) (*this)(key, value);
  }
  template <typename T>
  void put(const std::optional<T>& item) {
    put(item.has_value());
    if (item) put(*item);
  }
};

// It trusts no count: memory grows only with the bytes that are really there.
class WireReader {
 public:
  static constexpr bool kReads = true;

  explicit WireReader(std::string_view bytes) : left_(bytes) {}

  void operator()(auto&... values) { (get(values), ...); }
  template <typename Enum>
  void enumeration(Enum& value, Enum last) {
    value = static_cast<Enum>(next<uint8_t>());
    if (value > last) throw Error("a message is out of bounds");
  }

  template <typename T>
  T next() {
    T value{};
    get(value);
    return value;
  }
  bool at_end() const { return left_.empty(); }

 private:
  std::string_view take(size_t size) {
    if (size > left_.size()) throw Error("a message is cut short");
    return std::exchange(left_, left_.substr(size)).substr(0, size);
  }

  template <typename T>
  void get(T& value) {
    if constexpr (std::integral<T>) {
      take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    } else {
      fields(*this, value);
    }
  }
  void get(bool& flag) { flag = next<uint8_t>() != 0; }
  void get(std::string& text) { text = take(next<uint32_t>()); }
  template <typename T>
  void get(std::vector<T>& items) {
    for (auto left = next<uint32_t>(); left > 0; --left) get(items.emplace_back());
  }
  template <typename T>
  void get(std::map<uint64_t, T>& items) {
    for (auto left = next<uint32_t>(); left > 0; --left) get(items[next<uint64_t>()]);
  }
  template <typename T>
  void get(std::optional<T>& item) {
    if (next<bool>()) get(item.emplace());
  }

  std::string_view left_;
};

void fields(auto& io, Is<LinkSettings> auto& links) {
  io.enumeration(links.compression, Compression::kBfloat16);
  io.enumeration(links.encryption, Encryption::kTls);
}

void fields(auto& io, Is<HandshakeClaim> auto& claim) {
  io(claim.job, claim.layout, claim.attempt, claim.from, claim.to, claim.links);
}

void fields(auto& io, Is<FrameHeader> auto& header) {
  auto kind = static_cast<uint32_t>(header.kind);
  io(header.tag.group, header.tag.collective, header.tag.step, header.bytes, kind);
  if constexpr (std::remove_reference_t<decltype(io)>::kReads) {
    if (header.bytes > kMaxFrameBytes || kind >= static_cast<uint32_t>(FrameKind::kEnd))
      throw Error(cat("it sent a frame of kind ", kind, " and ", header.bytes, " bytes"));
    header.kind = static_cast<FrameKind>(kind);
  }
}

void fields(auto& io, Is<Signature> auto& call) {
  io(call.group, call.sequence, call.bytes, call.root);
  io.enumeration(call.op, static_cast<Op>(kOpCount - 1));
  io.enumeration(call.type, kLastDType);
  io.enumeration(call.reduction, Reduction::kUnknown);
  io(call.on_gpu);
}

// The first word holds the hash, and in its lowest bit whether the pod still has its communicators.
void fields(auto& io, Is<CallDigest> auto& digest) {
  uint64_t first = digest.signature << 1 | (digest.signature == 0 || digest.lost_communicators ? 0 : 1);
  int64_t wait_ns = digest.wait / 1ns;
  io(first, digest.largest_part, digest.pairs, wait_ns);
  if constexpr (std::remove_reference_t<decltype(io)>::kReads) {
    digest.signature = first >> 1;
    digest.lost_communicators = first != 0 && first % 2 == 0;
    digest.wait = std::chrono::nanoseconds(wait_ns);
  }
}

void fields(auto& io, Is<RankCall> auto& call) {
  uint32_t unused = 0;
  io(call.rank, unused, call.signature);
}

void fields(auto& io, Is<TransferMessage> auto& transfer) {
  io(transfer.group, transfer.send_id, transfer.piece, transfer.bytes, transfer.nanoseconds, transfer.from,
     transfer.to, transfer.tag);
  io.enumeration(transfer.kind, TransferMessage::Kind::kData);  // the later kinds never leave their pod
  io.enumeration(transfer.type, static_cast<DType>(kDTypeCount - 1));
  io(transfer.receive_slot, transfer.send_slot, transfer.on_gpu);
}

void fields(auto& io, Is<RankSet::Run> auto& run) { io(run.first, run.count, run.stride); }

void fields(auto& io, Is<CallReport> auto& call) {
  io(call.id.group, call.id.number, call.signature, call.members.runs);
}

void fields(auto& io, Is<RankReport::Diagnostics> auto& diagnostics) {
  io(diagnostics.stack, diagnostics.output);
}

void fields(auto& io, Is<CommunicatorReport> auto& of) {
  io(of.size, of.position, of.calls, of.digest.calls, of.digest.grouping, of.digest.order, of.graph_from,
     of.calls_started, of.has_queued_transfer, of.has_running_kernel, of.is_destroyed, of.is_ambiguous,
     of.last);
}

void fields(auto& io, Is<WatchedWait> auto& wait) { io(wait.call, wait.peers, wait.is_inferred); }

void fields(auto& io, Is<RankReport> auto& rank) {
  io.enumeration(rank.presence, RankReport::Presence::kExited);
  io(rank.generation, rank.frozen, rank.in_call, rank.stream_behind, rank.peer, rank.gpu, rank.calls,
     rank.last, rank.diagnostics, rank.is_watched, rank.communicators, rank.latest_communicator,
     rank.watched_waits, rank.other_calls, rank.blocked);
}

void fields(auto& io, Is<CallQuery> auto& query) { io(query.communicator, query.rank, query.number); }

void fields(auto& io, Is<LoggedCall> auto& call) { io(call.rank, call.signature, call.starts_group); }

void fields(auto& io, Is<CallAnswer> auto& answer) { io(answer.query, answer.calls); }

void fields(auto& io, Is<LongCall> auto& call) { io(call.id.group, call.id.number, call.microseconds); }

void fields(auto& io, Is<StackReport> auto& stack) { io(stack.ranks.runs, stack.stack, stack.why_none); }

void fields(auto& io, Is<Report> auto& report) {
  io(report.node, report.launched, report.query, report.suspect, report.late_warning, report.ranks,
     report.call_query, report.answers, report.long_calls, report.wants_presence, report.failed_exits,
     report.is_idle, report.stack_query, report.stacks, report.is_debugging);
}

// These have a text form already, which the operator reads too.
void fields(auto& io, Is<Cause> auto& cause) {
  std::string text = cause.to_string();
  io(text);
  if constexpr (std::remove_reference_t<decltype(io)>::kReads) cause = Cause::parse(text);
}

// Its other two fields are the frame's tag.
void fields(auto& io, Is<GroupFailMessage> auto& fail) { io(fail.cause, fail.culprits); }

void fields(auto& io, Is<MemberList> auto& list) {
  std::string text = to_document(list);
  io(text);
  if constexpr (std::remove_reference_t<decltype(io)>::kReads) list = read_member_list(text);
}

void fields(auto& io, Is<RestartCounts> auto& counts) {
  std::string text = to_document(counts);
  io(text);
  if constexpr (std::remove_reference_t<decltype(io)>::kReads) counts = read_restart_counts(text);
}

void fields(auto& /*io*/, Is<HeartbeatMessage> auto& /*empty*/) {}

void fields(auto& io, Is<Invitation> auto& invitation) { io(invitation.list, invitation.worker); }

void fields(auto& io, Is<MemberState> auto& state) {
  io.enumeration(state.phase, MemberState::Phase::kLeft);
  io(state.version, state.attempt, state.attempt_version, state.cause, state.error, state.counts);
  if (state.attempt == INT32_MAX) throw Error("a message is out of bounds");
}

void fields(auto& io, Is<StartOrder> auto& order) { io(order.attempt, order.counts); }

void fields(auto& io, Is<StopOrder> auto& order) { io(order.cause); }

void fields(auto& io, Is<RestartNotice> auto& notice) {
  int64_t delay_ms = notice.delay.count();
  io(notice.counts, notice.failures, delay_ms, notice.cause);
  if constexpr (std::remove_reference_t<decltype(io)>::kReads) notice.delay = Milliseconds(delay_ms);
}

void fields(auto& io, Is<JobEnd> auto& end) { io.enumeration(end, JobEnd::kInvalid); }

void fields(auto& io, Is<ExitOrder> auto& order) { io(order.end, order.cause, order.counts); }

void fields(auto& io, Is<PartLabel> auto& label) {
  io(label.id.name, label.id.save, label.id.rank, label.step, label.ranks, label.bytes, label.note);
}

void fields(auto& io, Is<PartOffer> auto& offer) {
  io.enumeration(offer.kind, PartOffer::Kind::kHandOverIfHeld);
  io(offer.label, offer.keep, offer.attempt, offer.worker);
}

void fields(auto& io, Is<PartAnswer> auto& answer) {
  io.enumeration(answer.kind, PartAnswer::Kind::kLeaving);
  io(answer.why);
}

void fields(auto& /*io*/, Is<PartConfirmation> auto& /*empty*/) {}

template <typename Variant, size_t kKind = 0>
Variant message_of_kind(uint64_t kind, std::string_view body) {
  if constexpr (kKind == std::variant_size_v<Variant>) {
    throw Error(cat("it sent a message of the unknown kind ", kind));
  } else {
    if (kind == kKind) return from_wire<std::variant_alternative_t<kKind, Variant>>(body);
    return message_of_kind<Variant, kKind + 1>(kind, body);
  }
}

std::string make_frame(FrameKind kind, const Tag& tag = {}, const std::string& body = "") {
  return to_wire(FrameHeader{tag, static_cast<uint32_t>(body.size()), kind}) + body;
}

// The first number of the tag is the message's place in its variant.
std::string variant_frame(const auto& message) {
  return make_frame(FrameKind::kTagged, {message.index()},
                    std::visit([](const auto& each) { return to_wire(each); }, message));
}

template <typename Variant>
Variant read_variant_frame(const FrameHeader& header, std::string_view body) {
  if (header.kind != FrameKind::kTagged) throw Error("it sent a frame that belongs to an attempt");
  return message_of_kind<Variant>(header.tag.group, body);
}

struct FrameWriter {
  std::string operator()(const FailMessage& fail) const {
    return make_frame(FrameKind::kFail, {}, fail.cause.to_string());
  }
  std::string operator()(const StopMessage& stop) const {
    return make_frame(FrameKind::kStop, {}, stop.cause.to_string());
  }
  std::string operator()(const ReportMessage& message) const {
    return make_frame(FrameKind::kReport, {message.worker, message.version}, to_wire(message.report));
  }
  std::string operator()(HeartbeatMessage /*empty*/) const { return make_frame(FrameKind::kHeartbeat); }
  std::string operator()(GoodbyeMessage /*empty*/) const { return make_frame(FrameKind::kGoodbye); }
  std::string operator()(const GroupFailMessage& fail) const {
    return make_frame(FrameKind::kGroupFail, {fail.group, fail.waiting_rank}, to_wire(fail));
  }
};

}  // namespace

std::string to_frame(const ControlMessage& message) { return std::visit(FrameWriter{}, message); }

ControlMessage from_frame(const FrameHeader& header, std::string_view body) {
  switch (header.kind) {
    case FrameKind::kFail:
      return FailMessage{Cause::parse(body)};
    case FrameKind::kStop:
      return StopMessage{Cause::parse(body)};
    case FrameKind::kReport:
      return ReportMessage{header.tag.group, header.tag.collective, from_wire<Report>(body)};
    case FrameKind::kHeartbeat:
      return HeartbeatMessage{};
    case FrameKind::kGoodbye:
      return GoodbyeMessage{};
    case FrameKind::kGroupFail: {
      auto fail = from_wire<GroupFailMessage>(body);
      fail.group = header.tag.group;
      fail.waiting_rank = header.tag.collective;
      return fail;
    }
    case FrameKind::kTagged:
    case FrameKind::kTransfer:
    case FrameKind::kEnd:
      break;
  }
  throw Error("a frame of data is no control message");
}

std::string restart_frame(const RestartMessage& message) { return variant_frame(message); }

RestartMessage read_restart_frame(const FrameHeader& header, std::string_view body) {
  return read_variant_frame<RestartMessage>(header, body);
}

std::string snapshot_frame(const SnapshotMessage& message) { return variant_frame(message); }

SnapshotMessage read_snapshot_frame(const FrameHeader& header, std::string_view body) {
  return read_variant_frame<SnapshotMessage>(header, body);
}

template <typename T>
std::string to_wire(const T& message) {
  WireWriter writer;
  writer.bytes.reserve(sizeof message);
  writer(message);
  return std::move(writer.bytes);
}

template <typename T>
T from_wire(std::string_view bytes) {
  WireReader reader(bytes);
  T message = reader.next<T>();
  if (!reader.at_end()) throw Error("a message is too long");
  return message;
}

template <typename T>
std::string list_to_wire(const std::vector<T>& messages) {
  WireWriter writer;
  for (const T& message : messages) writer(message);
  return std::move(writer.bytes);
}

template <typename T>
std::vector<T> list_from_wire(std::string_view bytes) {
  std::vector<T> messages;
  for (WireReader reader(bytes); !reader.at_end();) messages.push_back(reader.next<T>());
  return messages;
}

#define GRADKEEL_ON_THE_WIRE(T)                             \
  template std::string to_wire(const T&);                   \
  template T from_wire<T>(std::string_view);                \
  template std::string list_to_wire(const std::vector<T>&); \
  template std::vector<T> list_from_wire<T>(std::string_view)

GRADKEEL_ON_THE_WIRE(LinkSettings);
GRADKEEL_ON_THE_WIRE(HandshakeClaim);
GRADKEEL_ON_THE_WIRE(FrameHeader);
GRADKEEL_ON_THE_WIRE(Signature);
GRADKEEL_ON_THE_WIRE(CallDigest);
GRADKEEL_ON_THE_WIRE(RankCall);
GRADKEEL_ON_THE_WIRE(uint64_t);  // the sizes of an all-to-all's parts
GRADKEEL_ON_THE_WIRE(TransferMessage);
GRADKEEL_ON_THE_WIRE(Report);

#undef GRADKEEL_ON_THE_WIRE

}  // namespace gradkeel
