#include "sidecar/restart/coordinator.h"

#include "common/job/failure_kind.h"
#include "common/text/text.h"

namespace gradkeel {
namespace {

auto order_of(const Cause& cause) { return std::pair(failure_kind_of(cause.kind), cause.time_ms); }

}  // namespace

Coordinator::Coordinator(RestartPolicy policy, MemberList list, Clock::time_point now,
                         const Coordinator* earlier)
    : policy_(std::move(policy)),
      list_(std::move(list)),
      created_(now),
      peers_(list_.members.size()),
      was_reached_(peers_.size()),
      status_(earlier != nullptr ? earlier->status_ : RestartStatus()),
      is_withdrawn_(list_.is_withdrawn),
      earliest_start_(earlier != nullptr ? earlier->earliest_start_ : now),
      last_failure_(earlier != nullptr ? earlier->last_failure_ : std::nullopt) {
  const bool backs_off = earliest_start_ > now && !is_withdrawn_;
  status_.phase = backs_off ? RestartStatus::Phase::kBackingOff : RestartStatus::Phase::kWaiting;
  status_.version = list_.version;
  status_.counts.merge(list_.by_sidecars);
}

void Coordinator::withdraw() {
  is_withdrawn_ = true;
  if (!has_ended()) status_.phase = RestartStatus::Phase::kWaiting;
  if (!status_.stop_cause)
    status_.stop_cause = Cause::now(Cause::Kind::kInterrupted, "the job's pods are changing");
}

void Coordinator::on_connected(int worker) {
  peers_.at(worker) = {.is_connected = true};
  outbox_.emplace_back(worker, Invitation{list_, worker});
  was_reached_[worker] = true;
  if (exit_order_) outbox_.emplace_back(worker, *exit_order_);
}

void Coordinator::on_lost(int worker, const std::string& why) {
  peers_.at(worker) = {};
  const Cause cause = Cause::now(Cause::Kind::kWorkerLost,
                                 cat("lost the sidecar of ", describe(worker), ": ", why), -1, worker);
  if (!absence_) absence_ = cause;
  if (is_in_attempt_ && !status_.stop_cause) status_.stop_cause = cause;
}

void Coordinator::on_state(int worker, MemberState state) {
  if (state.version < list_.version) return;             // it has yet to read the invitation
  if (state.version > list_.version) return withdraw();  // it has gone over to a later list's coordinator
  status_.counts.merge(state.counts);
  if (state.attempt > status_.attempt) {
    status_.attempt = state.attempt;
    status_.attempt_version = state.attempt_version;
  }
  if (state.phase == MemberState::Phase::kLeft && !absence_) absence_ = state.cause;
  // A member that is ready for the attempt that is on its way to it has that attempt still before it.
  const bool is_current = state.attempt == status_.attempt || state.phase == MemberState::Phase::kLeft;
  if (is_in_attempt_ && is_current && !status_.stop_cause) status_.stop_cause = state.cause;
  peers_.at(worker).state = std::move(state);
}

void Coordinator::on_saved(int attempt) {
  if (!is_in_attempt_ || attempt != status_.attempt) return;
  status_.counts.merge({.saved_version = list_.version, .failures_before_save = job_failures()});
}

Coordinator::Outbox Coordinator::tick(Clock::time_point now) {
  if (is_withdrawn_) {
    stop_running_members();
    return std::exchange(outbox_, {});
  }
  if (!has_ended() && !policy_.is_replaceable) give_up_if_absent(now);
  if (!has_ended() && is_in_attempt_) are_all_ready() ? conclude(now) : stop_running_members();
  if (!has_ended() && !is_in_attempt_ && now >= earliest_start_) {
    status_.phase = RestartStatus::Phase::kWaiting;
    if (are_all_ready()) start(now);
  }
  return std::exchange(outbox_, {});
}

Deadline Coordinator::next_tick() const {
  if (status_.phase == RestartStatus::Phase::kBackingOff) return earliest_start_;
  const bool awaits_arrivals = !policy_.is_replaceable && status_.phase == RestartStatus::Phase::kWaiting;
  return awaits_arrivals ? created_ + policy_.start_timeout : kNever;
}

RestartStatus Coordinator::status() const {
  RestartStatus status = status_;
  if (has_ended()) return status;
  for (size_t worker = 0; worker < peers_.size(); ++worker) {
    const Peer& peer = peers_[worker];
    const bool is_there = peer.is(MemberState::Phase::kReady) || peer.is(MemberState::Phase::kRunning);
    if (is_there || std::cmp_greater(++status.missing_count, RestartStatus::kMissingListed)) continue;
    const std::string& name = status.missing.emplace_back(list_.members[worker].name);
    if (peer.state && peer.state->cause && status.departures.size() < RestartStatus::kFailuresKept)
      status.departures[name] = *peer.state->cause;
  }
  if (!status.missing.empty()) {
    status.phase = RestartStatus::Phase::kWaiting;
  } else if (is_in_attempt_ ? status.stop_cause.has_value() : !are_all_ready()) {
    status.phase = RestartStatus::Phase::kStopping;
  }
  return status;
}

bool Coordinator::are_all_ready() const {
  return std::ranges::all_of(peers_, [](const Peer& peer) { return peer.is(MemberState::Phase::kReady); });
}

void Coordinator::start(Clock::time_point now) {
  is_in_attempt_ = true;
  attempt_began_ = now;
  status_.phase = RestartStatus::Phase::kRunning;
  status_.attempt = std::max(status_.attempt + 1, list_.next_attempt);
  status_.attempt_version = list_.version;
  status_.stop_cause.reset();
  for (Peer& peer : peers_) {
    peer.was_told_to_stop = false;
    peer.state = {.phase = MemberState::Phase::kRunning};
  }
  send_to_all(StartOrder{status_.attempt, status_.counts});
}

// The attempt's own connections usually bring the news sooner, but they may be cut or not yet made.
void Coordinator::stop_running_members() {
  if (!status_.stop_cause) return;
  for (int worker = 0; Peer& peer : peers_) {
    if (peer.is(MemberState::Phase::kRunning) && !std::exchange(peer.was_told_to_stop, true))
      outbox_.emplace_back(worker, StopOrder{*status_.stop_cause});
    ++worker;
  }
}

void Coordinator::conclude(Clock::time_point now) {
  is_in_attempt_ = false;
  const std::optional<FailedAttempt> failed = find_failure();
  if (!failed) return end(JobEnd::kSucceeded, last_failure_);

  const Cause& cause = failed->cause;
  last_failure_ = status_.stop_cause = cause;
  status_.failures.push_back(*failed);
  if (status_.failures.size() > RestartStatus::kFailuresKept)
    status_.failures.erase(status_.failures.begin());
  const std::optional<JobEnd> how = end_after(cause);
  // As under Recreate, a failure that no limit would have survived is not counted.
  if (how.value_or(JobEnd::kBackoffLimitExceeded) == JobEnd::kBackoffLimitExceeded) ++status_.counts.failures;
  if (how) return end(how, cause);

  const int failures = job_failures();
  const int since_save = failures - status_.counts.failures_before_save;
  earliest_start_ = attempt_began_ + restart_delay(since_save - 1, policy_.first_delay);
  ++status_.counts.by_cause[std::string(name_of(cause.kind))];
  status_.phase = RestartStatus::Phase::kBackingOff;
  send_to_all(RestartNotice{status_.counts, failures,
                            std::max(std::chrono::ceil<Milliseconds>(earliest_start_ - now), 0ms), cause});
}

std::optional<FailedAttempt> Coordinator::find_failure() const {
  std::optional<Cause> first;
  bool is_alike = peers_.size() > 1;
  for (const Peer& peer : peers_) {
    const MemberState& state = peer.state.value();
    // A member that was cut off may never have heard of the attempt.
    const std::optional<Cause>& cause = state.attempt == status_.attempt ? state.cause : status_.stop_cause;
    if (cause && (!first || order_of(*cause) < order_of(*first))) first = cause;
    is_alike = is_alike && !state.error.empty() && state.error == peers_[0].state.value().error;
  }
  if (!first) return std::nullopt;
  const bool is_blamed = first->worker >= 0 && first->worker < std::ssize(peers_);
  return FailedAttempt{status_.attempt, *first, is_blamed ? list_.members[first->worker].name : "", is_alike};
}

std::optional<JobEnd> Coordinator::end_after(const Cause& cause) const {
  if (cause.kind == Cause::Kind::kInvalid) return JobEnd::kInvalid;
  if (cause.kind == Cause::Kind::kRankFailed && std::ranges::count(policy_.fatal_exit_codes, cause.code) > 0)
    return JobEnd::kFatalExitCode;
  if (job_failures() >= policy_.backoff_limit) return JobEnd::kBackoffLimitExceeded;
  return std::nullopt;
}

void Coordinator::give_up_if_absent(Clock::time_point now) {
  if (absence_) return end(std::nullopt, absence_);
  if (status_.phase != RestartStatus::Phase::kWaiting || now < created_ + policy_.start_timeout) return;
  const auto late =
      std::ranges::find_if(peers_, [](const Peer& peer) { return !peer.is(MemberState::Phase::kReady); });
  if (late == peers_.end()) return;
  const auto worker = static_cast<int>(late - peers_.begin());
  end(std::nullopt,
      Cause::now(Cause::Kind::kNeverArrived,
                 cat(describe(worker), " was not ready within ", gradkeel::describe(policy_.start_timeout)),
                 -1, worker));
}

void Coordinator::end(std::optional<JobEnd> how, std::optional<Cause> cause) {
  status_.phase = RestartStatus::Phase::kEnded;
  send_to_all(exit_order_.emplace(how, std::move(cause), status_.counts));
}

void Coordinator::send_to_all(const RestartMessage& message) {
  for (int worker = 0; worker < std::ssize(peers_); ++worker) {
    if (peers_[worker].is_connected) outbox_.emplace_back(worker, message);
  }
}

std::string Coordinator::describe(int worker) const {
  return cat(policy_.is_replaceable ? "pod " : "", list_.members.at(worker).name);
}

}  // namespace gradkeel
