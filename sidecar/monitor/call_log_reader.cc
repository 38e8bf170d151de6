#include "sidecar/monitor/call_log_reader.h"

namespace gradkeel {
namespace {

bool is_known_collective(const Signature& call) {
  return call.op <= Op::kBarrier && static_cast<int>(call.type) < kDTypeCount &&
         static_cast<int>(call.reduction) < kReductionCount;
}

}  // namespace

CallLogReader::CallLogReader(const CallLog& log, int rank, const RankReport& report, uint64_t region)
    : log_(log), rank_(rank), region_(region), generation_(report.generation), earlier_calls_(report.calls) {}

std::vector<ObservedWait> CallLogReader::read(RankReport& report, Clock::time_point now) {
  read_collectives(report);
  find_oldest_unfinished();
  const CallProgress& progress = log_.progress();
  report.in_call = is_in_call_ = latest_ && !has_finished(latest_->logged);
  report.stream_behind = oldest_ && oldest_->logged.signature.on_gpu != 0 &&
                         progress.gpu_steps_staged.load() <= progress.gpu_steps_done.load();

  std::vector<ObservedWait> waits;
  const auto add = [&](const Collective& call) {
    waits.push_back({{rank_, generation_, false, call.logged.index, 0, region_},
                     {rank_, generation_, call.report, Milliseconds(call.logged.timeout_ms)},
                     progress.activity()});
  };
  // Those between these two have been agreed on, and wait only for the oldest.
  if (oldest_) add(*oldest_);
  if (report.in_call && (!oldest_ || oldest_->logged.index != latest_->logged.index)) add(*latest_);
  read_transfers(report, now, waits);
  return waits;
}

// A call on the host may finish while an earlier one is still on the GPU.
uint64_t CallLogReader::progress() const {
  return finished_ + log_.tables().host_calls_end.load() + log_.tables().transfers_finished.load();
}

// The counts are read after `started`, so they cover the latest call and all before it.
void CallLogReader::read_collectives(RankReport& report) {
  const uint64_t started = log_.progress().calls_taken.load();
  if (started <= started_ || !read_counts(started, report)) return;
  const std::optional<CallLog::Call> call = read_call(started - 1);
  std::optional<Collective> latest = call ? with_members(*call) : std::nullopt;
  if (!latest) return;
  started_ = started;
  latest_ = std::move(latest);
  report.last = latest_->report;
}

bool CallLogReader::read_counts(uint64_t started, RankReport& report) const {
  const CallLog::Tables& tables = log_.tables();
  const size_t used = std::min<uint64_t>(tables.groups_used.load(), CallLog::kGroups);
  for (size_t entry = 0; entry < used; ++entry) {
    const std::optional<CallLog::Group> group = tables.groups[entry].load();
    if (!group) return false;
    // A call that is logged but has not started is still queued behind another, and nobody can meet it.
    const uint64_t queued = group->last_index >= started ? 1 : 0;
    if (group->calls <= queued) continue;
    // A group may have moved on to another entry, or to another log.
    uint64_t& calls = report.calls[group->digest];
    calls = std::max(calls, earlier_calls(group->digest) + group->calls - queued);
  }
  return true;
}

bool CallLogReader::list_groups(std::set<uint64_t>& groups) const {
  const CallLog::Tables& tables = log_.tables();
  const size_t used = std::min<uint64_t>(tables.groups_used.load(), CallLog::kGroups);
  for (size_t entry = 0; entry < used; ++entry) {
    const std::optional<CallLog::Group> group = tables.groups[entry].load();
    if (!group) return false;
    groups.insert(group->digest);
  }
  return true;
}

// If a rank is more than a whole ring ahead of its GPU, the oldest call that is still known stands in.
void CallLogReader::find_oldest_unfinished() {
  if (oldest_ && !has_finished(oldest_->logged)) return;
  oldest_.reset();
  finished_ = std::max(finished_, started_ - std::min<uint64_t>(started_, CallLog::kCalls));
  for (; finished_ < started_; ++finished_) {
    const std::optional<CallLog::Call> call = read_call(finished_);
    if (call && !has_finished(*call)) oldest_ = with_members(*call);
    if (oldest_) return;
  }
}

std::optional<CallLog::Call> CallLogReader::read_call(uint64_t index) const {
  std::optional<CallLog::Call> call = log_.tables().calls[index % CallLog::kCalls].load();
  if (call && (call->index != index || !is_known_collective(call->signature))) call.reset();
  return call;
}

std::optional<CallLogReader::Collective> CallLogReader::with_members(const CallLog::Call& call) const {
  RankSet members(log_.members(call.group_entry).list());
  // Read afterwards, to show that the entry was not given to another group meanwhile.
  const std::optional<CallLog::Group> group =
      log_.tables().groups[call.group_entry % CallLog::kGroups].load();
  if (!group || group->digest != call.group || members.runs.empty()) return std::nullopt;
  return Collective{
      call, {{call.group, earlier_calls(call.group) + call.number}, call.signature, std::move(members)}};
}

bool CallLogReader::has_finished(const CallLog::Call& call) const {
  return call.signature.on_gpu != 0 ? log_.progress().gpu_steps_done.load() >= call.gpu_steps_end
                                    : log_.tables().host_calls_end.load() > call.index;
}

uint64_t CallLogReader::earlier_calls(uint64_t group) const {
  const auto found = earlier_calls_.find(group);
  return found == earlier_calls_.end() ? 0 : found->second;
}

void CallLogReader::read_transfers(RankReport& report, Clock::time_point now,
                                   std::vector<ObservedWait>& waits) {
  const CallLog::Tables& tables = log_.tables();
  const size_t used = std::min<uint64_t>(tables.waits_used.load(), CallLog::kWaits);
  std::map<uint64_t, Confirmation> transfers;
  report.peer = -1;
  logged_waits_.resize(used);
  for (size_t entry = 0; entry < used; ++entry) {
    const CallLog::Wait logged = logged_waits_[entry] =
        tables.waits[entry].load().value_or(logged_waits_[entry]);
    if (logged.id == 0) continue;
    const auto known = transfers_.find(logged.id);
    const bool is_confirmed = known == transfers_.end() || known->second.count != logged.confirmations;
    const Confirmation last = is_confirmed ? Confirmation{logged.confirmations, now} : known->second;
    transfers[logged.id] = last;
    if (now - last.seen > CallLog::kWaitExpiry) continue;

    std::vector<int> peers = log_.peers(entry).list();
    if (peers.empty() || tables.waits[entry].load().value_or(logged).id != logged.id) continue;
    if (logged.any_source != 0 && peers.size() > 1) std::erase(peers, rank_);
    if (logged.any_source == 0) report.peer = peers.front();
    const Wait wait{.rank = rank_,
                    .generation = generation_,
                    .call = {.id = {logged.group},
                             .signature = {.op = logged.sends != 0 ? Op::kSend : Op::kRecv},
                             .members = RankSet(std::move(peers))},
                    .timeout = Milliseconds(logged.timeout_ms),
                    .tag = logged.tag,
                    .any_source = logged.any_source != 0,
                    .matched = logged.matched != 0,
                    .keeps_timeout = logged.keeps_timeout != 0};
    waits.push_back({{rank_, generation_, true, logged.id}, wait, 0, is_confirmed});
  }
  transfers_ = std::move(transfers);
}

}  // namespace gradkeel
