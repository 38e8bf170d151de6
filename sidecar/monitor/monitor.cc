#include "sidecar/monitor/monitor.h"

#include "common/text/text.h"

namespace gradkeel {
namespace {

constexpr auto kPublishAfter = 600ms;  // a wait of this age may be part of a deadlock
constexpr auto kAnswerTimeout = 1s;
constexpr auto kDiagnosticsLifetime = 3s;
constexpr auto kLongestGapBetweenTicks = 5s;  // any longer, and this process was itself frozen

// Watched calls are reported this often while there are new ones, and less often in a large job.
constexpr auto kWatchReportPeriod = 250ms;

// A disagreement is named within 2 s, even if a worker does not answer or a member never makes the call.
constexpr auto kCallsAnswerTimeout = 600ms;

// A rank that fails after a shorter wait has not timed out, but has a fault of its own.
constexpr auto kShortestWaitGivenUp = 1s;

// In a coordinated attempt, so many workers answer when a watched rank has failed. The others speak only if
// they have something to add, for which they get this long.
constexpr int kWitnesses = 8;
constexpr auto kTimeToObject = 200ms;

// PyTorch's default timeouts are this long or longer. A script that sets a shorter one may be counting on it.
constexpr auto kShortestDefaultTimeout = 10min;

// Ranks that wait for each other, and may yet be freed by another thread, get a warning after so long.
constexpr auto kWarnOfCycleAfter = 10s;

// After a timeout that fails the job, the ranks that waited get an exception, and this long to act on it
// before they are stopped with the culprit. A script may have plans of its own for a timeout that it has set
// itself.
constexpr auto kGraceAfterJobsTimeout = 2s;
constexpr auto kGraceAfterScriptsTimeout = 30s;

}  // namespace

Monitor::Monitor(Config config)
    : config_(std::move(config)),
      slack_(config_.ranks.workers() * 2ms),
      tracker_(config_.ranks, config_.worker, config_.node, config_.gpus),
      analyzer_(config_.ranks),
      comparer_(kCallsAnswerTimeout + slack_),
      last_heard_(config_.ranks.workers()) {
  if (config_.timeouts.stall) stall_.emplace(*config_.timeouts.stall, config_.worker, slack_);
  if (!config_.is_coordinated) return;
  presence_.emplace(config_.worker, config_.ranks.workers());
  analyzer_.assume_all_started();
}

void Monitor::take_stack(int rank, std::string_view text) {
  stacks_.take(rank, text);
  const auto request = diagnostics_.find(rank);
  if (request == diagnostics_.end()) return;
  request->second.diagnostics.stack = printable(text);
  request->second.awaits_stack = false;
}

void Monitor::take_output(int rank, std::string_view text) {
  const auto request = diagnostics_.find(rank);
  if (request == diagnostics_.end()) return;
  request->second.diagnostics.output = printable(text);
  request->second.awaits_output = false;
}

void Monitor::set_debugging(bool is_debugging) {
  must_publish_ |= is_debugging != debugging_workers_.contains(config_.worker);
  note_debugging(config_.worker, is_debugging);
}

void Monitor::note_debugging(int worker, bool is_debugging) {
  const bool had_any = !debugging_workers_.empty();
  if (is_debugging) {
    debugging_workers_.insert(worker);
  } else {
    debugging_workers_.erase(worker);
  }
  if (const bool has_any = !debugging_workers_.empty(); has_any != had_any) actions_.is_debugging = has_any;
}

// The logs are read after the news of an exit has been taken. A rank logs the end of a wait before it lets
// its peer finish, so that peer's exit is never taken for the end of a wait that is still open.
Monitor::Actions Monitor::tick(Clock::time_point now, bool has_failed) {
  now_ = now;
  expire_diagnostics();
  take_new_reports();
  if (!debugging_workers_.empty()) {
    stop_job_at_ = std::max(stop_job_at_, now + kGraceAfterJobsTimeout);  // for a post-mortem of a timeout
    if (stall_) stall_->start_again();
  }
  if (now >= stop_job_at_) {
    stop_job_at_ = kNever;
    actions_.stop_job = true;
  }
  std::vector<ObservedWait> waits = tracker_.read_logs(now, comparer_.slowest());
  if (has_failed) waits.clear();
  find_blocked_ranks(waits);
  std::erase_if(waits, [this](const ObservedWait& wait) {
    return can_fail_alone(wait) && analyzer_.has_failed(wait.wait.call.id.group);
  });
  const RankTracker::Changes changes = tracker_.take_changes();
  if (stacks_.advance(now)) must_publish_ = true;
  if (must_publish_ || changes.any() || !waits.empty()) analyzer_.take(config_.worker, own_report());
  if (stack_request_) advance_stack_request();
  actions_.signal_for_stack = stacks_.take_ranks_to_signal(now);

  update_timers(waits);
  for (const ObservedWait& wait : waits) {
    if (!actions_.fail && wait.is_confirmed) actions_.fail = check(wait);
  }
  if (!has_failed && !actions_.fail) check_left_behind();
  report_presence(changes);
  report_watched_calls();
  if (!has_failed && !actions_.fail) compare_watched_calls();
  if (!has_failed && !actions_.fail && stall_) check_for_stall(!waits.empty());
  explain_ended_waits();
  advance_exit_check(has_failed || actions_.fail);
  // The failure itself reaches every worker, and after it none of them needs a report.
  const bool is_over = config_.is_coordinated && (has_failed || actions_.fail);
  if (is_over) must_publish_ = false;
  if (must_publish_ && now >= next_publication_) publish();
  update_late_warning(is_over);
  if (!all_launched_ && analyzer_.all_launched()) all_launched_ = actions_.all_launched = true;
  last_tick_ = now;
  return std::exchange(actions_, {});
}

std::optional<Report> Monitor::final_report(Clock::time_point now) {
  if (config_.is_coordinated) return std::nullopt;
  tracker_.read_logs(now);
  Report report = tracker_.report();
  for (RankReport& rank : report.ranks) rank.presence = RankReport::Presence::kExited;
  return report;
}

void Monitor::expire_diagnostics() {
  for (auto& [rank, request] : diagnostics_) {
    const bool answered = !request.awaits_stack && !request.awaits_output;
    if (!request.is_complete && (answered || now_ - request.began >= kAnswerTimeout))
      request.is_complete = must_publish_ = true;
  }
  std::erase_if(diagnostics_,
                [&](const auto& entry) { return now_ - entry.second.began > kDiagnosticsLifetime; });
}

void Monitor::take_new_reports() {
  for (auto& [worker, report] : std::exchange(new_reports_, {})) {
    const Report* earlier = analyzer_.of_worker(worker);
    if (report.query > (earlier == nullptr ? 0 : earlier->query)) {
      must_publish_ = true;
      request_diagnostics(report.suspect);
    }
    if (report.stack_query > (earlier == nullptr ? 0 : earlier->stack_query)) gather_stacks();
    if (report.failed_exits > (earlier == nullptr ? 0 : earlier->failed_exits))
      answer_failed_exit(worker, report);
    if (presence_) presence_->take(worker, report, now_);
    if (stall_) stall_->take(report);
    note_debugging(worker, report.is_debugging);
    last_heard_[worker] = now_;
    has_uncompared_reports_ = true;
    lateness_.take(report.long_calls);
    analyzer_.take(worker, std::move(report));
  }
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

void Monitor::report_presence(RankTracker::Changes changes) {
  const bool has_long_wait =
      std::ranges::any_of(timers_, [](const auto& entry) { return entry.second.published; });
  must_publish_ |= presence_ ? presence_->advance(changes, has_long_wait, now_) : changes.any();
}

void Monitor::check_for_stall(bool has_wait) {
  const bool was_idle = stall_->is_idle();
  actions_.warning = stall_->observe(tracker_, now_);
  must_publish_ |= stall_->is_idle() != was_idle;
  if (stall_->is_idle()) analyzer_.take(config_.worker, own_report());

  const StallDetector::Step step = stall_->decide(analyzer_, last_heard_, has_wait, now_);
  if (step.ask_workers || step.ask_for_stacks) ask_workers(suspect_);
  if (step.ask_for_stacks) {
    ++stack_queries_;
    gather_stacks();
  }
  if (!step.silent) return;
  auto [cause, in_full] = analyzer_.explain_stall(*config_.timeouts.stall, *step.silent, config_.worker);
  if (!in_full.empty()) actions_.stall_in_full = std::move(in_full);
  // Only a rank that waits gets an exception to act on.
  stop_job_at_ = now_ + (cause.rank < 0 ? 0s : kGraceAfterJobsTimeout);
  actions_.fail = std::move(cause);
}

void Monitor::gather_stacks() {
  std::ranges::copy(stacks_.start(tracker_, now_), std::back_inserter(actions_.ask_for_stack));
}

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
    ended_waits_[key.rank] = {{key, {.rank = key.rank, .watched = timer.watched}},
                              std::chrono::round<std::chrono::seconds>(now_ - timer.since),
                              tracker_.watched(key.rank).calls_made()};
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

// A wait's timer starts when the wait is first seen, and anew whenever it gets anywhere. It stands still
// while the rank or this process is frozen, or any rank is in a debugger.
void Monitor::update_timers(const std::vector<ObservedWait>& waits) {
  const bool was_frozen = now_ - last_tick_.value_or(now_) > kLongestGapBetweenTicks;
  std::map<Key, Timer> timers;
  std::map<int, Clock::duration> longest;
  for (const auto& [key, wait, activity, is_confirmed] : waits) {
    const auto known = timers_.find(key);
    Timer timer = known == timers_.end() ? Timer{now_, now_, activity} : known->second;
    const HangAnalyzer::Start start = analyzer_.start_of(wait);
    const bool starting = start != HangAnalyzer::Start::kOver;
    if (timer.activity != activity || (timer.starting && !starting) || was_frozen ||
        !debugging_workers_.empty() || analyzer_.of_rank(wait.rank)->frozen) {
      timer = {now_, now_, activity};
    }
    timer.starting = starting;
    timer.watched = wait.watched;
    if (start == HangAnalyzer::Start::kPulling) timer.starting_since = now_;
    longest[wait.rank] = std::max(longest[wait.rank], now_ - timer.since);
    timers[key] = timer;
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
      actions_.fail_groups.push_back(
          {wait.call.id.group, static_cast<uint64_t>(wait.rank), std::move(cause)});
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
  if (std::ranges::count(tracker_.ranks(), failed.cause.rank) > 0) left_behind_.take(failed, tracker_);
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

// True once all is known that can be. One wait is asked about at a time.
bool Monitor::advance_query(const ObservedWait& observed) {
  if (!query_) {
    query_ = {observed.key, now_};
    ask_workers(-1);
  }
  Query& query = *query_;
  if (query.key != observed.key) return false;
  if (!query.asked_culprit) {
    query.silent = silent_since(query.asked_all);
    if (!query.silent.empty() && now_ - query.asked_all < kAnswerTimeout + slack_) return false;
    const std::vector<int> culprits = analyzer_.blame(observed.wait, query.silent).culprits;
    if (culprits.empty() || query.silent.contains(config_.ranks.worker_of(culprits.front()))) return true;
    query.asked_culprit = now_;
    ask_workers(culprits.front());
    request_diagnostics(suspect_);
    return false;
  }
  const RankReport* suspect = analyzer_.of_rank(suspect_);
  const bool is_fresh = has_answered(config_.ranks.worker_of(suspect_), *query.asked_culprit);
  return (is_fresh && suspect != nullptr && suspect->diagnostics) ||
         now_ - *query.asked_culprit >= 2 * kAnswerTimeout + slack_;
}

bool Monitor::has_answered(int worker, Clock::time_point asked) const {
  return worker == config_.worker || last_heard_[worker] > asked;
}

std::set<int> Monitor::silent_since(Clock::time_point asked) const {
  std::set<int> workers = analyzer_.running_workers();
  std::erase_if(workers, [&](int worker) { return has_answered(worker, asked); });
  return workers;
}

void Monitor::ask_workers(int suspect) {
  ++queries_;
  suspect_ = suspect;
  must_publish_ = true;
}

// Several workers may ask about one rank at once, and share the answer.
void Monitor::request_diagnostics(int rank) {
  if (rank < 0 || config_.ranks.worker_of(rank) != config_.worker) return;
  if (diagnostics_.contains(rank) && now_ - diagnostics_[rank].began < kAnswerTimeout * 3 / 2) return;
  const RankReport state = tracker_.report().ranks.at(rank - config_.ranks.first_rank(config_.worker));
  const DiagnosticsRequest& request =
      diagnostics_[rank] = {.began = now_,
                            .awaits_stack = state.has_process() && !state.frozen,
                            .awaits_output = tracker_.has_launcher()};
  if (request.awaits_stack) actions_.ask_for_stack.push_back(rank);
  if (request.awaits_output) actions_.ask_for_output.push_back(rank);
}

Report Monitor::own_report() const {
  Report report = tracker_.report();
  report.query = queries_;
  report.suspect = suspect_;
  if (late_warning_) report.late_warning = late_warning_->second;
  report.call_query = comparer_.query();
  report.answers = comparer_.answers();
  report.long_calls = lateness_.long_calls();
  report.launched |= config_.is_coordinated;
  report.wants_presence = presence_ && presence_->wants_presence();
  report.failed_exits = failed_exits_;
  report.is_idle = stall_ && stall_->is_idle();
  report.stack_query = stack_queries_;
  report.stacks = stacks_.stacks();
  report.is_debugging = debugging_workers_.contains(config_.worker);
  const auto of_rank = [&](int rank) -> RankReport& {
    return report.ranks.at(rank - config_.ranks.first_rank(config_.worker));
  };
  for (const int rank : tracker_.ranks())
    of_rank(rank).blocked = blocked_.contains(rank) ? blocked_.at(rank) : 0;
  for (const auto& [rank, request] : diagnostics_) {
    if (request.is_complete) of_rank(rank).diagnostics = request.diagnostics;
  }
  for (const auto& [key, timer] : timers_) {
    if (timer.watched && timer.published) of_rank(key.rank).watched_waits.push_back(*timer.watched);
  }
  for (const auto& [rank, ended] : ended_waits_) {
    const std::optional<WatchedWait>& watched = ended.observed.wait.watched;
    if (watched && ended.observed.wait.is_given_up) of_rank(rank).watched_waits.push_back(*watched);
  }
  return report;
}

void Monitor::publish() {
  actions_.publish = own_report();
  analyzer_.take(config_.worker, *actions_.publish);
  must_publish_ = false;
  if (presence_) presence_->note_publication();
  next_publication_ = now_ + slack_ / 4;
}

// Every worker shows the warning, whichever one's rank is waiting.
void Monitor::update_late_warning(bool is_over) {
  std::string text;
  for (int worker = 0; worker < config_.ranks.workers() && text.empty() && !is_over; ++worker) {
    if (const Report* report = analyzer_.of_worker(worker)) text = report->late_warning;
  }
  if (std::exchange(has_warned_, !text.empty()) != !text.empty()) actions_.late_warning = printable(text);
}

}  // namespace gradkeel
