// The part of Monitor that times each wait, and decides on a warning or a timeout.
#include "sidecar/monitor/monitor.h"

namespace gradkeel {
namespace {

constexpr auto kPublishAfter = 600ms;         // a wait of this age may be part of a deadlock
constexpr auto kLongestGapBetweenTicks = 5s;  // any longer, and this process was itself frozen

// PyTorch's default timeouts are this long or longer. A script that sets a shorter one may be counting on it.
constexpr auto kShortestDefaultTimeout = 10min;

// Ranks that wait for each other, and may yet be freed by another thread, get a warning after so long.
constexpr auto kWarnOfCycleAfter = 10s;

}  // namespace

// A wait's timer starts when the wait is first seen, and anew whenever it gets anywhere. It stands still
// while the rank or this process is frozen, or any rank is in a debugger.
void Monitor::update_timers(const std::vector<ObservedWait>& waits) {
  const bool was_frozen = now_ - last_tick_.value_or(now_) > kLongestGapBetweenTicks;
  std::map<Key, Timer> timers;
  std::map<int, Clock::duration> longest;
  for (const auto& [key, wait, activity, is_confirmed] : waits) {
    const auto known = timers_.find(key);
    Timer& timer = timers[key];
    if (known != timers_.end()) timer = known->second;
    const HangAnalyzer::Start start = analyzer_.start_of(wait);
    const bool starting = start != HangAnalyzer::Start::kOver;
    if (known == timers_.end() || timer.activity != activity || (timer.starting && !starting) || was_frozen ||
        !debugging_workers_.empty() || analyzer_.of_rank(wait.rank)->frozen) {
      timer = {now_, now_, activity};
    }
    timer.starting = starting;
    timer.watched = wait.watched;
    if (start == HangAnalyzer::Start::kPulling) timer.starting_since = now_;
    longest[wait.rank] = std::max(longest[wait.rank], now_ - timer.since);
  }
  if (!timers.empty() || !timers_.empty()) actions_.waiting = std::move(longest);
  remember_ended_waits(timers);
  timers_ = std::move(timers);

  const auto is_being_explained = [&](const Key& key) {
    const auto ended = ended_waits_.find(key.rank);
    return ended != ended_waits_.end() && ended->second.observed.key == key &&
           ended->second.observed.wait.is_given_up;
  };
  if (query_ && !timers_.contains(query_->key) && !is_being_explained(query_->key)) query_.reset();
  if (late_warning_ && !(timers_.contains(late_warning_->first) && timers_[late_warning_->first].warned)) {
    late_warning_.reset();
    must_publish_ = true;
  }
}

// Returns why the attempt must fail, if this wait shows that it must.
std::optional<Cause> Monitor::check(const ObservedWait& observed) {
  const Wait& wait = observed.wait;
  Timer& timer = timers_[observed.key];
  if (std::optional<Cause> exit = analyzer_.find_exit(wait)) return exit;
  if (now_ - timer.since >= kPublishAfter + slack_) {
    if (!std::exchange(timer.published, true)) must_publish_ = true;
    if (std::optional<Cause> conflict = analyzer_.find_conflict(wait)) return conflict;
  }

  const Timeouts& timeouts = config_.timeouts;
  const std::optional<Milliseconds> limit = exceeded_limit(wait, timer);
  const bool may_warn = !timer.warned && !late_warning_;
  Milliseconds delay = timeouts.late;
  if (may_warn && delay > kWarnOfCycleAfter && now_ - timer.since >= kWarnOfCycleAfter &&
      now_ - timer.since < delay && analyzer_.is_in_cycle(wait))
    delay = kWarnOfCycleAfter;
  const bool is_late = may_warn && now_ - timer.since >= delay;
  if (!limit && !is_late) {
    if (query_ && query_->key == observed.key) query_.reset();
    return std::nullopt;
  }
  if (!advance_query(observed)) return std::nullopt;
  const std::set<int> silent = std::exchange(query_, std::nullopt).value().silent;
  if (limit) return time_out(observed, *limit, silent);
  late_warning_ = {observed.key, analyzer_.explain_delay(wait, delay, silent)};
  timer.warned = must_publish_ = true;
  if (const RankReport* suspect = suspect_ < 0 ? nullptr : analyzer_.of_rank(suspect_);
      suspect != nullptr && suspect->diagnostics)
    late_stack_ = {observed.key, suspect_, suspect->diagnostics->stack};
  return std::nullopt;
}

// The script's own timeout fails only the group, if a rank is at fault and not its pod. Otherwise this
// returns why the attempt must fail.
std::optional<Cause> Monitor::time_out(const ObservedWait& observed, Milliseconds limit,
                                       const std::set<int>& silent) {
  const Wait& wait = observed.wait;
  Cause cause = analyzer_.explain_timeout(wait, limit, silent);
  const bool scripts_own = limit == wait.timeout && config_.timeouts.hang != wait.timeout;
  if (scripts_own && cause.kind == Cause::Kind::kHang && can_fail_alone(observed)) {
    if (analyzer_.note_failure(wait.call.id.group))
      actions_.fail_groups.push_back({wait.call.id.group, static_cast<uint64_t>(wait.rank), std::move(cause),
                                      analyzer_.blame(wait, silent).culprits});
    return std::nullopt;
  }
  stop_job_at_ = now_ + (scripts_own ? kGraceAfterScriptsTimeout : kGraceAfterJobsTimeout);
  actions_.stop_job |= wait.watched.has_value();  // its ranks get no exception to act on
  return cause;
}

// A GPU rank's first region has the calls of the groups that use the GPU, of which none can be left out.
bool Monitor::can_fail_alone(const ObservedWait& observed) const {
  const Wait& wait = observed.wait;
  if (wait.watched || wait.call.id.group == 0 || wait.call.signature.on_gpu != 0) return false;
  return wait.is_transfer() || config_.gpus.empty() || observed.key.region != 0;
}

void Monitor::take_group_failure(const GroupFailMessage& failed) {
  analyzer_.note_failure(failed.group);
  left_behind_.take(failed, tracker_, config_.worker);
}

void Monitor::check_left_behind() {
  if (!debugging_workers_.empty()) left_behind_.start_again();
  actions_.fail = left_behind_.find(tracker_, analyzer_, now_);
  actions_.stop_job |= actions_.fail.has_value();
}

// A rank does not count as blocked if a timeout that it may be counting on will end one of its calls. Others
// must hear when a long wait's rank becomes blocked, or stops being so.
void Monitor::find_blocked_ranks(const std::vector<ObservedWait>& waits) {
  std::map<int, uint64_t> blocked;
  for (const int rank : tracker_.ranks()) {
    if (const uint64_t mark = tracker_.report(rank).blocked; mark != 0) blocked[rank] = mark;
  }
  bool has_long_wait = false;
  for (const ObservedWait& observed : waits) {
    const Milliseconds timeout = observed.wait.timeout;
    if (!config_.timeouts.hang && can_fail_alone(observed) && timeout >= 0ms &&
        timeout < kShortestDefaultTimeout)
      blocked.erase(observed.wait.rank);
    const auto timer = timers_.find(observed.key);
    has_long_wait |= timer != timers_.end() && timer->second.published;
  }
  must_publish_ |= has_long_wait && blocked != blocked_;
  blocked_ = std::move(blocked);
}

std::optional<Milliseconds> Monitor::exceeded_limit(const Wait& wait, const Timer& timer) const {
  const Timeouts& timeouts = config_.timeouts;
  if (timer.starting && now_ - timer.starting_since >= timeouts.start) return timeouts.start;
  Milliseconds limit = timer.starting ? wait.timeout : timeouts.hang.value_or(wait.timeout);
  if (wait.keeps_timeout && wait.timeout >= 0ms) limit = std::min(limit, wait.timeout);
  if (limit >= 0ms && std::chrono::floor<Milliseconds>(now_ - timer.since) >= limit) return limit;
  return std::nullopt;
}

}  // namespace gradkeel
