// The part of Monitor that reports and compares the calls of a framework's own NCCL.
#include "common/text/text.h"
#include "sidecar/monitor/monitor.h"

namespace gradkeel {
namespace {

// Watched calls are reported this often while there are new ones, and less often in a large job.
constexpr auto kWatchReportPeriod = 250ms;

// A rank that fails after a shorter wait has not timed out, but has a fault of its own.
constexpr auto kShortestWaitGivenUp = 1s;

}  // namespace

uint64_t Monitor::watched_changes() const {
  uint64_t changes = 0;
  for (const int rank : tracker_.ranks()) changes += tracker_.watched(rank).changes();
  return changes;
}

void Monitor::report_watched_calls() {
  for (const int rank : tracker_.ranks())
    std::ranges::move(tracker_.watched(rank).take_totals(), std::back_inserter(actions_.totals));
  const uint64_t changes = watched_changes();
  if (changes == 0 || now_ < next_watch_report_) return;
  next_watch_report_ = now_ + kWatchReportPeriod + 3 * slack_;
  actions_.lateness = lateness_.next_round(tracker_, tracker_.report());
  if (std::exchange(changes_reported_, changes) != changes || !lateness_.long_calls().empty())
    must_publish_ = true;
}

// Nothing can be told to the ranks, whose framework has its own NCCL, so a disagreement stops them at once.
void Monitor::compare_watched_calls() {
  const uint64_t changes = watched_changes();
  const bool is_due = (has_uncompared_reports_ || changes != changes_compared_) && now_ >= next_comparison_;
  if (!is_due && !comparer_.query() && !exit_check_) return;
  has_uncompared_reports_ = false;
  changes_compared_ = changes;
  next_comparison_ = now_ + slack_ / 2;

  analyzer_.take(config_.worker, own_report());
  const std::optional<CallQuery> asked = comparer_.query();
  if (comparer_.answer(tracker_, analyzer_)) must_publish_ = true;
  actions_.fail = comparer_.compare(tracker_, analyzer_, now_);
  actions_.stop_job |= actions_.fail.has_value();
  if (comparer_.query() != asked) must_publish_ = true;
}

void Monitor::remember_ended_waits(const std::map<Key, Timer>& continuing) {
  std::erase_if(ended_waits_, [&](const auto& entry) {
    return tracker_.watched(entry.first).calls_made() != entry.second.calls_made;
  });
  for (const auto& [key, timer] : timers_) {
    if (!timer.watched || continuing.contains(key) || now_ - timer.since < kShortestWaitGivenUp) continue;
    if (timer.watched->is_inferred && ended_waits_.contains(key.rank)) continue;
    const ObservedWait observed{key, {.rank = key.rank, .watched = timer.watched}};
    const Milliseconds length = std::chrono::round<std::chrono::seconds>(now_ - timer.since);
    const uint64_t calls_made = tracker_.watched(key.rank).calls_made();
    ended_waits_.insert_or_assign(key.rank, EndedWait{observed, length, calls_made});
  }
}

// An abort may make a kernel look finished. For a collective the members' counts tell the difference, but a
// send or receive counts as given up only if its kernel never ended.
void Monitor::explain_ended_waits() {
  for (auto& [rank, ended] : ended_waits_) {
    const Key& key = ended.observed.key;
    const auto& communicators = tracker_.report(rank).communicators;
    if (const auto found = communicators.find(key.communicator); found != communicators.end())
      ended.observed.wait.is_given_up =
          found->second.is_destroyed && (!key.is_transfer || found->second.has_running_kernel);
    if (!ended.observed.wait.is_given_up || ended.is_explained) continue;
    analyzer_.take(config_.worker, own_report());
    if (!advance_query(ended.observed)) continue;
    ended.cause = analyzer_.explain_giving_up(ended.observed.wait, ended.length,
                                              std::exchange(query_, std::nullopt).value().silent);
    ended.is_explained = true;
    // torchrun stops the other ranks as soon as one has failed, so the culprit's stack may be lost by now.
    if (!ended.cause || !late_stack_ || late_stack_->rank != ended.cause->rank || late_stack_->text.empty())
      continue;
    const bool is_same_call =
        late_stack_->key.communicator == key.communicator && late_stack_->key.id == key.id;
    if (const RankReport* culprit = analyzer_.of_rank(late_stack_->rank);
        is_same_call && !culprit->is_watched)
      ended.cause->text +=
          cat("\nStack of rank ", late_stack_->rank, ", when it was first late:\n", late_stack_->text);
  }
}

}  // namespace gradkeel
