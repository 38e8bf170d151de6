#include "sidecar/monitor/monitor.h"

#include "common/text/text.h"

namespace gradkeel {
namespace {

constexpr auto kDiagnosticsLifetime = 3s;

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
