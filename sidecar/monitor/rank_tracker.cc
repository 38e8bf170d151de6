#include "sidecar/monitor/rank_tracker.h"

namespace gradkeel {

RankTracker::RankTracker(const RankMap& ranks, int worker, std::string node,
                         const std::vector<std::string>& gpus)
    : first_rank_(ranks.first_rank(worker)), node_(std::move(node)) {
  for (int local = 0; local < ranks.ranks_of(worker); ++local)
    ranks_.push_back({NcclLogReader(first_rank_ + local)});
  for (size_t local = 0; local < gpus.size(); ++local) ranks_.at(local).report.gpu = gpus[local];
}

void RankTracker::launch() {
  launched_ = changes_.has_launch = true;
  launcher_gone_ = false;
}

void RankTracker::set_presence(Rank& rank, RankReport::Presence presence) {
  using Presence = RankReport::Presence;
  // Its last messages may yet be on their way, so an exit shows only once the connection has ended too.
  if (presence == Presence::kExited) {
    rank.exited = true;
    rank.watched.disconnect(nullptr);
  }
  if (presence == Presence::kExited && rank.report.presence == Presence::kConnected) return;
  rank.report.presence = rank.exited && presence == Presence::kDisconnected ? Presence::kExited : presence;
  (presence == Presence::kConnected ? changes_.has_arrival : changes_.has_departure) = true;
}

void RankTracker::connect(int rank, RankProcess process) {
  Rank& own = at(rank);
  own.report.generation = process.generation;
  own.reader.emplace(process.log, rank, own.report);
  own.process = std::move(process);
  set_presence(own, RankReport::Presence::kConnected);
}

void RankTracker::disconnect(int rank) {
  Rank& own = at(rank);
  if (own.reader) {
    own.reader->read(own.report, {});
    earlier_progress_ += own.reader->progress();
  }
  own.reader.reset();
  own.process.reset();
  own.report.frozen = own.report.in_call = own.report.stream_behind = false;
  own.report.peer = -1;
  own.report.other_calls.clear();
  own.report.blocked = 0;
  set_presence(own, RankReport::Presence::kDisconnected);
}

void RankTracker::exit(int rank) { set_presence(at(rank), RankReport::Presence::kExited); }

void RankTracker::open_log(int rank, uint64_t region, const CallLog& log,
                           std::shared_ptr<const void> memory) {
  if (Rank& own = at(rank); own.reader) own.reader->open(region, log, std::move(memory));
}

void RankTracker::close_log(int rank, uint64_t region) {
  if (Rank& own = at(rank); own.reader) own.reader->close(region, own.report);
}

void RankTracker::exit_all() {
  launcher_gone_ = true;
  for (Rank& rank : ranks_) set_presence(rank, RankReport::Presence::kExited);
}

std::vector<ObservedWait> RankTracker::read_logs(Clock::time_point now, const SlowestMembers& slowest) {
  std::vector<ObservedWait> waits;
  for (Rank& rank : ranks_) {
    if (rank.reader) std::ranges::move(rank.reader->read(rank.report, now), std::back_inserter(waits));
    std::ranges::move(rank.watched.read(rank.report, slowest), std::back_inserter(waits));
  }
  return waits;
}

Report RankTracker::report() const {
  Report report{.node = node_, .launched = launched_};
  for (const int rank : ranks()) report.ranks.emplace_back(this->report(rank)).frozen = is_frozen(rank);
  return report;
}

bool RankTracker::is_frozen(int rank) const {
  const Rank& own = ranks_.at(rank - first_rank_);
  return (own.process && own.process->is_frozen()) || own.watched.is_frozen();
}

uint64_t RankTracker::progress() const {
  uint64_t sum = earlier_progress_;
  for (const int rank : ranks()) sum += progress_of(rank);
  return sum;
}

uint64_t RankTracker::progress_of(int rank) const {
  const Rank& own = ranks_.at(rank - first_rank_);
  return (own.reader ? own.reader->progress() : 0) + own.watched.progress();
}

}  // namespace gradkeel
