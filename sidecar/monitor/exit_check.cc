// The part of Monitor that consults the other workers before a rank's exit is reported.
#include "sidecar/monitor/monitor.h"

namespace gradkeel {
namespace {

// In a coordinated attempt, so many workers answer when a watched rank has failed. The others speak only if
// they have something to add, for which they get this long.
constexpr int kWitnesses = 8;
constexpr auto kTimeToObject = 200ms;

}  // namespace

void Monitor::advance_exit_check(bool has_failed) {
  if (!exit_check_) return;
  if (!exit_check_->asked) {
    exit_check_->asked = now_;
    ++(asks_only_witnesses(*exit_check_) ? failed_exits_ : queries_);
    must_publish_ = true;
  }
  const auto [first, count] = exit_check_->ranks;
  std::optional<Cause> cause;
  bool is_unexplained = false;
  for (const auto& [rank, ended] : ended_waits_) {
    if (rank < first || rank - int64_t{first} >= count) continue;
    if (!cause) cause = ended.cause;
    is_unexplained |= ended.observed.wait.is_given_up && !ended.is_explained;
  }
  if (!has_failed && (!has_heard_enough(*exit_check_) || comparer_.query() || (is_unexplained && !cause)))
    return;
  actions_.exit_checked = cause ? cause->to_string() : "";
  exit_check_.reset();
}

// A restart follows a rank's failure, and must not cost a report from every worker.
bool Monitor::asks_only_witnesses(const ExitCheck& check) const {
  return config_.is_coordinated && check.ranks.count > 0 && config_.ranks.workers() > kWitnesses + 1;
}

// They are the next few workers.
bool Monitor::is_witness(int worker, int of) const {
  const int workers = config_.ranks.workers();
  return (worker - of + workers) % workers <= kWitnesses;
}

bool Monitor::has_heard_enough(const ExitCheck& check) const {
  const Clock::duration waited = now_ - *check.asked;
  std::set<int> silent = silent_since(*check.asked);
  if (asks_only_witnesses(check)) {
    if (waited < kTimeToObject + slack_ / 2) return false;
    // Another worker has found a difference, and is about to fail the attempt.
    for (int worker = 0; worker < config_.ranks.workers(); ++worker) {
      if (analyzer_.of_worker(worker)->call_query)
        return waited >= kAnswerTimeout + 2 * (kCallsAnswerTimeout + slack_);
    }
    std::erase_if(silent, [&](int worker) { return !is_witness(worker, config_.worker); });
  }
  return silent.empty() || waited >= kAnswerTimeout + slack_;
}

// A rank with at least as many calls is compared here, and a difference leads to a query. One with fewer can
// be compared only there.
void Monitor::answer_failed_exit(int worker, const Report& report) {
  next_comparison_ = now_;
  must_publish_ |= is_witness(config_.worker, worker);
  for (const RankReport& theirs : report.ranks) {
    for (const int rank : tracker_.ranks()) {
      for (const auto& [id, ours] : tracker_.report(rank).communicators) {
        const auto same = theirs.communicators.find(id);
        must_publish_ |= same != theirs.communicators.end() && ours.calls < same->second.calls;
      }
    }
  }
}

}  // namespace gradkeel
