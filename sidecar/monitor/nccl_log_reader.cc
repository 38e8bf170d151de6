#include "sidecar/monitor/nccl_log_reader.h"

#include <algorithm>

namespace gradkeel {
namespace {

using Kernel = NcclCallLog::Kernel;

// Another rank may be far behind, and still need to compare its calls with those on a destroyed communicator.
// More are kept until a new one is made, so that a rank which exits still reports all that it had.
constexpr size_t kDestroyedKept = 16;

Signature watched(uint64_t communicator, uint64_t number, Op op) {
  return {.group = communicator, .sequence = number, .op = op, .reduction = Reduction::kUnknown, .on_gpu = 1};
}

}  // namespace

Signature signature_of(uint64_t communicator, const NcclCallLog::Call& call) {
  Signature signature = watched(communicator, call.number, call.op);
  signature.bytes = call.bytes;
  signature.root = call.root;
  signature.type = call.type;
  return signature;
}

// An entry that is being rewritten has been given to another communicator.
bool NcclLogReader::Communicator::is_in_log() const {
  return shared().identity.load().value_or(NcclCallLog::Identity{}).serial == serial;
}

void NcclLogReader::connect(WatchedProcess process) { processes_.push_back({std::move(process)}); }

void NcclLogReader::disconnect(const NcclCallLog* log) {
  for (Process& process : processes_) process.has_ended |= log == nullptr || process.given.log.get() == log;
}

bool NcclLogReader::is_frozen() const {
  return std::ranges::any_of(processes_, [](const Process& process) { return process.given.is_frozen(); });
}

bool NcclLogReader::may_hide_progress() const {
  return std::ranges::any_of(processes_, [](const Process& process) {
    const NcclCallLog& log = *process.given.log;
    const auto hides_replays = [&](const NcclCallLog::Communicator& communicator) {
      const NcclCallLog::Graphs graphs = communicator.graphs.load();
      return communicator.is_destroyed.load() == 0 && graphs != NcclCallLog::Graphs::kNone &&
             (graphs == NcclCallLog::Graphs::kNotYetReplayed || log.lacks_kernel_events.load() != 0);
    };
    return std::ranges::any_of(std::span(log.communicators).first(process.serials.size()), hides_replays);
  });
}

std::vector<ObservedWait> NcclLogReader::read(RankReport& report, const SlowestMembers& slowest) {
  for (Process& process : processes_) {
    read_totals(process);
    find_communicators(process, report);
  }
  std::vector<ObservedWait> waits;
  for (auto& [id, communicator] : communicators_) {
    CommunicatorReport& reported = report.communicators.at(id);
    if (reported.is_destroyed) continue;
    const auto process =
        std::ranges::find(processes_, communicator.log, [](const Process& each) { return each.given.log; });
    // This is read first, so that the counts are then the final ones.
    const bool has_ended = process->has_ended || communicator.shared().is_destroyed.load() != 0;
    const uint64_t calls_before = reported.calls;
    read_counts(id, communicator, reported);
    if (reported.calls != 0 && communicator.log->latest.load() == communicator.entry)
      report.latest_communicator = id;
    std::optional<ObservedWait> wait =
        find_wait(id, communicator, reported, slowest, reported.calls != calls_before);
    communicator.is_waiting = wait.has_value();
    if (has_ended || !communicator.is_in_log()) {
      ++changes_;
      reported.is_destroyed = true;
      communicator.is_waiting = false;
      destroyed_.push_back(id);
    } else if (wait) {
      waits.push_back(std::move(*wait));
    }
  }
  std::erase_if(processes_, [](const Process& process) { return process.has_ended; });
  report.is_watched = !processes_.empty();
  return waits;
}

void NcclLogReader::read_totals(Process& process) {
  for (const CallTotals& added : process.totals.read(rank_, process.given.log->totals)) {
    totals_.push_back(added);
    ++progress_;
  }
}

void NcclLogReader::find_communicators(Process& process, RankReport& report) {
  const NcclCallLog& log = *process.given.log;
  const size_t used = std::min<uint64_t>(log.communicators_used.load(), NcclCallLog::kCommunicators);
  process.serials.resize(std::max(process.serials.size(), used));
  for (size_t entry = 0; entry < used; ++entry) {
    const NcclCallLog::Identity identity =
        log.communicators[entry].identity.load().value_or(NcclCallLog::Identity{});
    if (identity.serial != 0 && std::exchange(process.serials[entry], identity.serial) != identity.serial)
      add(identity, {process.given.log, entry, identity.serial}, report);
  }
}

// An id is not always unique: two shrinks of one communicator get the same, and so does every communicator
// under NCCL_COMM_ID. An old plugin interface gives none at all under a newer NCCL.
void NcclLogReader::add(const NcclCallLog::Identity& identity, Communicator communicator,
                        RankReport& report) {
  ++changes_;
  for (; destroyed_.size() > kDestroyedKept; destroyed_.pop_front()) {
    communicators_.erase(destroyed_.front());
    report.communicators.erase(destroyed_.front());
  }
  // ncclCommShrink can abort what runs on a communicator and leave it open, and NCCL does not report that.
  for (auto& [id, other] : communicators_) {
    if (other.is_waiting && identity.size < report.communicators.at(id).size) other.shrunk_at = other.made;
  }
  const auto [known, is_new] = report.communicators.try_emplace(identity.id);
  if (!is_new && !known->second.is_destroyed) {
    known->second.is_ambiguous = true;
    return;
  }
  known->second = {
      .size = identity.size, .position = identity.position, .is_ambiguous = !is_new || identity.id == 0};
  communicators_[identity.id] = std::move(communicator);
  destroyed_.remove(identity.id);
}

void NcclLogReader::read_counts(uint64_t id, Communicator& communicator, CommunicatorReport& report) {
  const NcclCallLog::Communicator& shared = communicator.shared();
  const Counts before = communicator.made;
  communicator.made = {shared.calls.load(), shared.transfers.load()};
  const std::optional<NcclCallLog::Call> last = call({id, communicator.made.calls - 1});
  // These are read after the count, and were written before it.
  const uint64_t graph_from = shared.graph_from.load();
  const bool is_unordered = shared.is_unordered.load() != 0;
  if ((!last && communicator.made.calls != 0) || !communicator.is_in_log()) {
    communicator.made = before;
    return;
  }
  if (communicator.made != before) {
    ++changes_;
    ++calls_made_;
  }
  report.calls = communicator.made.calls;
  report.digest = last ? last->digest : CallsDigest{};
  if (last) report.last = signature_of(id, *last);
  report.graph_from = graph_from;
  report.is_ambiguous |= is_unordered;
  report.calls_started = shared.calls_started.load();
  report.has_queued_transfer = shared.transfers_started.load() < communicator.made.transfers;
  communicator.calls_finished = std::min(shared.calls_finished.load(), report.calls);
  communicator.kernel_events = shared.kernel_events.load();
}

// NCCL sometimes fails to report a kernel's end. A communicator's kernels run in turn, so one has ended once
// something that was called after it began has begun too.
std::vector<Kernel> NcclLogReader::running_kernels(Communicator& communicator) {
  const NcclCallLog::Communicator& shared = communicator.shared();
  std::map<uint64_t, Counts> kernels;
  std::vector<Kernel> running;
  for (size_t index = 0; index < NcclCallLog::kKernels && shared.kernels_running.load() != 0; ++index) {
    const uint64_t packed = shared.kernels[index].load();
    const Kernel kernel = Kernel::unpack(packed - 1);
    if (packed == 0 || static_cast<int>(kernel.op) >= kOpCount) continue;
    const auto known = communicator.kernels.find(packed);
    const Counts made = kernels[packed] = known == communicator.kernels.end()
                                              ? Counts{shared.calls.load(), shared.transfers.load()}
                                              : known->second;
    if (shared.calls_started.load() <= made.calls && shared.transfers_started.load() <= made.transfers)
      running.push_back(kernel);
  }
  communicator.kernels = std::move(kernels);
  return running;
}

// A rank waits while its GPU runs one of NCCL's kernels, however far ahead its program has gone. NCCL does
// not report every kernel, so a rank also waits in a call that it has made and another member has not.
std::optional<ObservedWait> NcclLogReader::find_wait(uint64_t id, Communicator& communicator,
                                                     CommunicatorReport& report,
                                                     const SlowestMembers& slowest, bool has_called) const {
  std::optional<Signature> collective;
  WatchedWait transfers{watched(id, 0, Op::kSend)};
  for (const Kernel& kernel : running_kernels(communicator)) {
    const uint64_t number = number_below(report.calls, kernel.number);
    if (kernel.op == Op::kRecv) transfers.call.op = Op::kRecv;
    if (kernel.is_transfer()) transfers.peers.push_back(kernel.peer);
    if (!kernel.is_transfer() && number < (collective ? collective->sequence : report.calls))
      collective = watched(id, number, kernel.op);
  }
  report.has_running_kernel = collective || !transfers.peers.empty();
  if (communicator.shrunk_at == communicator.made) return std::nullopt;

  const auto observe = [&](const WatchedWait& wait, uint64_t activity) {
    return ObservedWait{
        {rank_, 0, !wait.peers.empty(), wait.call.sequence, id}, {.rank = rank_, .watched = wait}, activity};
  };
  if (collective) {
    const std::optional<NcclCallLog::Call> logged = call({id, collective->sequence});
    return observe({logged ? signature_of(id, *logged) : *collective}, communicator.wait_restarts);
  }
  if (report.has_running_kernel) return observe(transfers, communicator.kernel_events);

  const auto member = slowest.find(id);
  if (member == slowest.end()) return std::nullopt;
  const uint64_t number = member->second.calls;
  const std::optional<NcclCallLog::Call> logged = call({id, number});
  if (!logged || !report.counts_alike(member->second, number + 1)) return std::nullopt;
  // Only a call with a root can finish without every member. NCCL sometimes reports another's end too early.
  if (has_root(logged->op) && number < communicator.calls_finished) return std::nullopt;
  // That member's report may be outdated, so a rank that goes on calling is not taken to be stuck.
  if (has_called) ++communicator.wait_restarts;
  return observe({.call = signature_of(id, *logged), .is_inferred = true}, communicator.wait_restarts);
}

std::optional<NcclCallLog::Call> NcclLogReader::call(const CollectiveId& id) const {
  const auto found = communicators_.find(id.group);
  if (found == communicators_.end() || id.number >= found->second.made.calls) return std::nullopt;
  const std::optional<NcclCallLog::Call> call =
      found->second.shared().ring[id.number % NcclCallLog::kCalls].load();
  const bool is_valid =
      call && call->number == id.number && call->op < Op::kBarrier && call->type <= kLastDType;
  return is_valid && found->second.is_in_log() ? call : std::nullopt;
}

std::optional<std::chrono::microseconds> NcclLogReader::duration(const CollectiveId& id) const {
  const auto found = communicators_.find(id.group);
  if (found == communicators_.end()) return std::nullopt;
  const NcclCallLog::Duration logged =
      found->second.shared().durations[id.number % NcclCallLog::kCalls].load();
  const bool is_written = logged.number == static_cast<uint32_t>(id.number) && logged.microseconds != 0;
  if (!is_written || !found->second.is_in_log()) return std::nullopt;
  return std::chrono::microseconds(logged.microseconds);
}

uint64_t NcclLogReader::calls_finished(uint64_t communicator) const {
  const auto found = communicators_.find(communicator);
  return found == communicators_.end() ? 0 : found->second.calls_finished;
}

}  // namespace gradkeel
