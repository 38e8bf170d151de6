#include "trainer/nccl_plugin/recorder.h"

#include <algorithm>
#include <cstring>
#include <string_view>
#include <utility>

namespace gradkeel::profiler {
namespace {

using Handle = Recorder::Handle;
using Kernel = NcclCallLog::Kernel;
using Graphs = NcclCallLog::Graphs;
constexpr auto kRelaxed = std::memory_order_relaxed;
constexpr auto kRelease = std::memory_order_release;

// So many destroyed communicators keep their slots, since the monitor may yet need their calls.
constexpr size_t kDestroyedKept = 32;

// A handle's top 12 bits are its kind. The rest is a slot for a group, a KernelChannel for a channel, and
// else a Kernel.
enum class Kind : uint16_t {
  kGroup = 0xa71,
  kExplicitGroup,
  kLoggedCall,
  kUnloggedCall,  // it is counted, and is logged when it is launched
  kCapturedCall,  // each replay is counted and logged
  kLaunch,
  kChannel,
};
constexpr int kKindShift = 52;

Handle make_handle(Kind kind, uint64_t rest = 0) { return static_cast<uint64_t>(kind) << kKindShift | rest; }
Kind kind_of(Handle handle) { return static_cast<Kind>(handle >> kKindShift); }
bool is_group(Handle handle) {
  return kind_of(handle) == Kind::kGroup || kind_of(handle) == Kind::kExplicitGroup;
}
uint64_t rest_of(Handle handle) { return handle & ((uint64_t{1} << kKindShift) - 1); }

// One channel's part of a running kernel, in 52 bits.
struct KernelChannel {
  static KernelChannel unpack(uint64_t word) {
    return {word >> 42, word >> 32 & 0x3ff, static_cast<uint32_t>(word)};
  }
  uint64_t pack() const { return slot << 42 | index << 32 | number; }

  Recorder::Slot slot = 0;
  size_t index = 0;  // among the communicator's running kernels
  uint32_t number = 0;
};
static_assert(NcclCallLog::kCommunicators <= 0x400 && NcclCallLog::kKernels == 0x400);

constexpr auto kFunctions = std::to_array<std::pair<std::string_view, Op>>({
    {"AllReduce", Op::kAllReduce},
    {"AllGather", Op::kAllGather},
    {"ReduceScatter", Op::kReduceScatter},
    {"Send", Op::kSend},
    {"Recv", Op::kRecv},
    {"Broadcast", Op::kBroadcast},
    {"Reduce", Op::kReduce},
    {"AlltoAll", Op::kAllToAll},
    {"Gather", Op::kGather},
    {"Scatter", Op::kScatter},
});

constexpr auto kTypes = std::to_array<std::pair<std::string_view, DType>>({
    {"ncclFloat32", DType::kFloat32},
    {"ncclBfloat16", DType::kBFloat16},
    {"ncclInt8", DType::kInt8},
    {"ncclFloat16", DType::kFloat16},
    {"ncclInt32", DType::kInt32},
    {"ncclInt64", DType::kInt64},
    {"ncclFloat64", DType::kFloat64},
    {"Unknown", DType::kUInt8},  // the one type for which NCCL has no name
    {"ncclUint8", DType::kUInt8},
    {"ncclUint32", DType::kUInt32},
    {"ncclUint64", DType::kUInt64},
    {"ncclFloat8e4m3", DType::kFloat8E4M3},
    {"ncclFloat8e5m2", DType::kFloat8E5M2},
});

template <typename T, size_t kSize>
std::optional<T> look_up(const std::array<std::pair<std::string_view, T>, kSize>& table, const char* name) {
  if (name == nullptr) return std::nullopt;
  const auto found = std::ranges::find(table, std::string_view(name), &std::pair<std::string_view, T>::first);
  return found == table.end() ? std::nullopt : std::optional(found->second);
}

// Keeps only what the ranks must agree on. NCCL just moves bytes where it does not reduce them.
std::optional<NcclCallLog::Call> parse(const NcclCall& call) {
  const std::optional<Op> op = look_up(kFunctions, call.function);
  const std::optional<DType> type = look_up(kTypes, call.type);
  if (!op || !type) return std::nullopt;
  return NcclCallLog::Call{.bytes = call.count * item_bytes(*type),
                           .root = has_root(*op) ? call.partner : 0,
                           .op = *op,
                           .type = reduces(*op) ? *type : DType::kBytes};
}

// The last step of SplitMix64.
uint64_t mix(uint64_t value) {
  value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
  value = (value ^ value >> 27) * 0x94d049bb133111eb;
  return value ^ value >> 31;
}

// For a counter with one writer.
void add_to(std::atomic<uint64_t>& counter, int64_t amount) {
  counter.store(counter.load(kRelaxed) + amount, kRelease);
}

// Collectives have the first half of the table, and sends and receives the second.
size_t index_of(const Kernel& kernel) {
  constexpr size_t kHalf = NcclCallLog::kKernels / 2;
  return kernel.number % kHalf + (kernel.is_transfer() ? kHalf : 0);
}

}  // namespace

bool Recorder::is_captured(Handle call) { return kind_of(call) == Kind::kCapturedCall; }

Recorder::Slot Recorder::open(NcclCallLog* log, const Settings& settings) {
  const std::scoped_lock lock(mutex_);
  Slot slot = storage_.size();
  if (freed_.size() > kDestroyedKept || (slot == kNoSlot && !freed_.empty())) {
    slot = freed_.front();
    freed_.pop_front();
    std::construct_at(communicators_[slot].load());
  } else if (slot != kNoSlot) {
    communicators_[slot] = &storage_.emplace_back();
  }
  if (slot == kNoSlot || log == nullptr) return slot;
  if (settings.kernel_events == KernelEvents::kOff) follows_kernels_ = false;
  log->lacks_kernel_events = !follows_kernels();

  // Clearing it also maps its pages, so that no event has to.
  NcclCallLog::Communicator& shared = log->communicators[slot];
  shared.identity.store({});
  auto* const rest = reinterpret_cast<std::byte*>(&shared.is_destroyed);
  std::memset(rest, 0, reinterpret_cast<std::byte*>(&shared + 1) - rest);
  shared.graph_from = NcclCallLog::kNoGraph;
  shared.is_unordered = !settings.has_api_events && !settings.orders_graphs;
  shared.graphs = settings.has_api_events ? Graphs::kNone : Graphs::kPossible;
  raise_to(log->communicators_used, slot + 1);

  Communicator& communicator = *communicators_[slot];
  communicator.log = log;
  communicator.shared = &shared;
  communicator.settings = settings;
  communicator.serial = ++serials_;
  return slot;
}

void Recorder::close(Slot slot) {
  if (slot >= kNoSlot) return;
  if (Communicator* const communicator = at(slot))
    std::exchange(communicator->shared, nullptr)->is_destroyed = 1;
  const std::scoped_lock lock(mutex_);
  freed_.push_back(slot);
}

void Recorder::forget_logs() {
  std::construct_at(&mutex_);  // another thread of the parent may have held it
  for (Communicator* const communicator : communicators_) {
    if (communicator != nullptr) communicator->shared = nullptr;
  }
}

Recorder::Communicator* Recorder::at(Slot slot) const {
  Communicator* const found = slot < kNoSlot ? communicators_[slot].load(std::memory_order_acquire) : nullptr;
  return found != nullptr && found->shared != nullptr ? found : nullptr;
}

void Recorder::identify(Slot slot, uint64_t id, int size, int position) {
  Communicator* const communicator = at(slot);
  if (communicator == nullptr || communicator->serial == 0) return;
  communicator->position = position;
  communicator->shared->identity.store({std::exchange(communicator->serial, 0), id, size, position});
}

Handle Recorder::start_group(Slot first, bool is_explicit) {
  return at(first) == nullptr ? 0 : make_handle(is_explicit ? Kind::kExplicitGroup : Kind::kGroup, first);
}

// A call is logged as soon as the program makes it, since its launch may wait for other ranks, or never be
// reported. That ends with the first capture: replays and other calls are in the same order on every rank
// only as they are launched.
Handle Recorder::call(Slot slot, const NcclCall& call, bool is_captured, Handle group) {
  Communicator* const communicator = at(slot);
  const std::optional<NcclCallLog::Call> parsed = communicator == nullptr ? std::nullopt : parse(call);
  if (!parsed) return 0;
  std::atomic<uint64_t>& graph_from = communicator->shared->graph_from;
  const bool has_graph = graph_from.load(kRelaxed) != NcclCallLog::kNoGraph;
  Kernel kernel = kernel_for(*communicator, parsed->op);
  if (!kernel.is_transfer() && (has_graph || is_captured)) {
    if (!has_graph) graph_from.store(communicator->calls, kRelease);
    // Without kernel events NCCL reports a replay only on ranks that use the network.
    if (!follows_kernels() || !communicator->settings.orders_graphs)
      communicator->shared->is_unordered.store(1, kRelease);
  }
  if (is_captured) {
    communicator->shared->graphs.store(Graphs::kNotYetReplayed, kRelaxed);
    return make_handle(Kind::kCapturedCall, kernel.pack());
  }
  count(*communicator, *parsed, kernel.is_timed);
  if (has_graph || kernel.is_transfer()) return make_handle(Kind::kUnloggedCall, kernel.pack());

  // With nested groups NCCL reports an end too early, so an explicit group is over only once it is launched.
  if (!communicator->is_in_group) {
    const bool is_explicit = kind_of(group) == Kind::kExplicitGroup;
    if (!is_explicit || !communicator->may_continue_group.load(kRelaxed))
      communicator->group_start = communicator->calls;
    communicator->may_continue_group.store(is_explicit, kRelaxed);
  }
  kernel.number = static_cast<uint32_t>(add(*communicator, *parsed));
  Communicator* const first = is_group(group) ? at(rest_of(group)) : nullptr;
  if (first == nullptr) {
    publish(*communicator);
  } else if (!std::exchange(communicator->is_in_group, true)) {
    communicator->next_member = std::exchange(first->group_members, communicator);
  }
  return make_handle(Kind::kLoggedCall, kernel.pack());
}

Handle Recorder::launch(Slot slot, const NcclCall& launched, Handle call) {
  Communicator* const communicator = at(slot);
  if (communicator != nullptr && kind_of(call) == Kind::kLoggedCall) {
    communicator->may_continue_group.store(false, kRelaxed);
    return make_handle(Kind::kLaunch, rest_of(call));
  }
  const std::optional<NcclCallLog::Call> parsed = communicator == nullptr ? std::nullopt : parse(launched);
  if (!parsed) return 0;
  const bool has_api_events = communicator->settings.has_api_events;
  if (has_api_events && call == 0) return 0;
  const Kernel kernel =
      has_api_events ? Kernel::unpack(rest_of(call)) : kernel_for(*communicator, parsed->op);
  if (!has_api_events || kind_of(call) == Kind::kCapturedCall) count(*communicator, *parsed, kernel.is_timed);
  if (kind_of(call) == Kind::kCapturedCall) communicator->shared->graphs.store(Graphs::kPossible, kRelaxed);
  if (kernel.is_transfer()) return launch_transfer(*communicator, kernel, launched.partner);

  // The only sign of a graph in the older interfaces: without kernel events, its launches leave NCCL's count
  // as it is.
  uint64_t& sequence = communicator->sequences[static_cast<size_t>(parsed->op)];
  if (!has_api_events && launched.sequence < std::exchange(sequence, launched.sequence + 1))
    communicator->shared->is_unordered.store(1, kRelease);
  return launch_collective(*communicator, kernel, *parsed);
}

Handle Recorder::launch_transfer(Communicator& communicator, Kernel kernel, int peer) {
  if (peer == communicator.position) {  // NCCL reports no kernel for it
    if (kernel.is_timed) count(communicator, {.op = kernel.op}, false);
    if (communicator.settings.kernel_events != KernelEvents::kOn) {
      follows_kernels_.store(false, kRelaxed);
      communicator.log->lacks_kernel_events.store(1, kRelaxed);
    }
    return 0;
  }
  if (!kernel.is_timed) return 0;
  kernel.peer = static_cast<uint16_t>(peer);
  kernel.number = static_cast<uint32_t>(communicator.shared->transfers.fetch_add(1, kRelease));
  return make_handle(Kind::kLaunch, kernel.pack());
}

// NCCL launches one communicator's calls in turn. If two ever overlap, their order is unknown.
Handle Recorder::launch_collective(Communicator& communicator, Kernel kernel, const NcclCallLog::Call& call) {
  if (communicator.is_adding.exchange(true, std::memory_order_acquire)) {
    communicator.shared->is_unordered.store(1, kRelease);
    return 0;
  }
  communicator.group_start = communicator.calls;
  kernel.number = static_cast<uint32_t>(add(communicator, call));
  publish(communicator);
  communicator.is_adding.store(false, kRelease);
  return make_handle(Kind::kLaunch, kernel.pack());
}

Kernel Recorder::kernel_for(const Communicator& communicator, Op op) const {
  return {op, follows_kernels() && (op != Op::kBroadcast || communicator.settings.launches_broadcasts)};
}

// A call whose end NCCL will not report is counted at once, as if it took no time.
void Recorder::count(const Communicator& communicator, const NcclCallLog::Call& call, bool is_timed) {
  SharedTotals& totals = communicator.log->totals[static_cast<size_t>(call.op)];
  totals.bytes.fetch_add(call.bytes, kRelaxed);
  if (!is_timed) totals.finished[0].fetch_add(1, kRelaxed);
}

uint64_t Recorder::add(Communicator& communicator, const NcclCallLog::Call& call) {
  const uint64_t kind = static_cast<uint64_t>(call.op) << 8 | static_cast<uint64_t>(call.type);
  const uint64_t hash = mix(mix(call.bytes + 1) ^ (kind << 32 | static_cast<uint32_t>(call.root)));
  const uint64_t group = mix(communicator.group_start + 1);
  const CallsDigest& before = communicator.digest;
  const CallsDigest digest{before.calls + hash, before.grouping + group, before.order + mix(hash ^ group)};
  const uint64_t number = communicator.calls++;
  communicator.shared->ring[number % NcclCallLog::kCalls].store(
      {number, call.bytes, digest, call.root, call.op, call.type,
       static_cast<uint16_t>(number == communicator.group_start)});
  communicator.digest = digest;
  return number;
}

void Recorder::publish(Communicator& communicator) {
  communicator.shared->calls.store(communicator.calls, kRelease);
  const auto slot = static_cast<uint64_t>(communicator.shared - communicator.log->communicators.data());
  if (communicator.log->latest.load(kRelaxed) != slot) communicator.log->latest.store(slot, kRelaxed);
}

// A kernel runs from the first of its channels to start until none is left. NCCL's own count of channels is
// no help: it is missing or wrong in some releases.
Handle Recorder::start_kernel(Slot slot, Handle launch) {
  Communicator* const communicator = kind_of(launch) == Kind::kLaunch ? at(slot) : nullptr;
  if (communicator == nullptr) return 0;
  NcclCallLog::Communicator& shared = *communicator->shared;
  add_to(shared.kernel_events, 1);
  const Kernel kernel = Kernel::unpack(rest_of(launch));
  const size_t index = index_of(kernel);
  RunningKernel& running = communicator->kernels[index];
  if (running.packed != kernel.pack() + 1) {
    // One that is still here was overtaken by hundreds of others, so its end was never reported.
    if (running.channels > 0) add_to(shared.kernels_running, -1);
    running = {kernel.pack() + 1, 0, !kernel.is_timed, Clock::now()};
    const uint64_t end = (kernel.is_transfer() ? shared.transfers : shared.calls).load(kRelaxed);
    raise_to(kernel.is_transfer() ? shared.transfers_started : shared.calls_started,
             number_below(end, kernel.number) + 1);
  }
  if (running.channels++ == 0) {
    shared.kernels[index].store(running.packed, kRelease);
    add_to(shared.kernels_running, 1);
  }
  return make_handle(Kind::kChannel, KernelChannel{slot, index, kernel.number}.pack());
}

void Recorder::end(Handle handle) {
  const uint64_t rest = rest_of(handle);
  if (is_group(handle)) {
    Communicator* const first = at(rest);
    if (first == nullptr) return;
    for (Communicator* member = std::exchange(first->group_members, nullptr); member != nullptr;
         member = std::exchange(member->next_member, nullptr)) {
      member->is_in_group = false;
      if (member->shared != nullptr) publish(*member);
    }
  } else if (kind_of(handle) == Kind::kChannel) {
    const auto [slot, index, number] = KernelChannel::unpack(rest);
    Communicator* const communicator = at(slot);
    if (communicator == nullptr) return;
    RunningKernel& running = communicator->kernels[index];
    if (running.channels == 0 || Kernel::unpack(running.packed - 1).number != number) return;
    add_to(communicator->shared->kernel_events, 1);
    if (--running.channels == 0) finish_kernel(*communicator, index);
  }
}

void Recorder::finish_kernel(Communicator& communicator, size_t index) {
  NcclCallLog::Communicator& shared = *communicator.shared;
  RunningKernel& running = communicator.kernels[index];
  const Kernel kernel = Kernel::unpack(running.packed - 1);
  if (!std::exchange(running.is_counted, true)) {
    const Clock::duration duration = Clock::now() - running.started;
    SharedTotals& totals = communicator.log->totals[static_cast<size_t>(kernel.op)];
    totals.nanoseconds.fetch_add(duration / 1ns, kRelaxed);
    totals.bucket_of(duration).fetch_add(1, kRelaxed);
    if (!kernel.is_transfer() && !has_root(kernel.op)) {
      shared.durations[kernel.number % NcclCallLog::kCalls].store(
          {kernel.number, static_cast<uint32_t>(std::clamp<int64_t>(duration / 1us, 1, UINT32_MAX))},
          kRelaxed);
    }
  }
  if (!kernel.is_transfer())
    raise_to(shared.calls_finished, number_below(shared.calls.load(kRelaxed), kernel.number) + 1);
  shared.kernels[index].store(0, kRelease);
  add_to(shared.kernels_running, -1);
}

}  // namespace gradkeel::profiler
