#include "trainer/launcher/root_cause.h"

#include <csignal>
#include <utility>

#include "common/text/text.h"

namespace gradkeel {
namespace {

// A failing rank's connection ends before its process does, and those that wait for it may exit sooner.
constexpr auto kExitTimeout = 2s;

// From an exception that nobody catches until the process has ended.
constexpr auto kLongestUnwinding = 60s;

}  // namespace

// A rank may be stopped between printing its traceback and exiting, so the output counts whatever the code.
std::string error_signature(int code, std::string_view output) {
  std::string line(trim(output.substr(output.rfind('\n') + 1)));
  if (line.find("Error") == std::string::npos && line.find("Exception") == std::string::npos)
    return code > 0 && code < 128 ? cat("code ", code) : "";
  std::erase_if(line, [](char letter) { return letter >= '0' && letter <= '9'; });
  return line;
}

void RootCauseTracker::on_collective_failure(const Cause& cause) {
  if (!collective_failure_) collective_failure_ = cause;
}

void RootCauseTracker::on_group_error(int rank, std::optional<Cause> cause, Clock::time_point now) {
  group_errors_.erase(rank);
  if (cause) group_errors_[rank] = {std::move(*cause), now};
}

// No exception ends a process with SIGKILL.
const Cause* RootCauseTracker::uncaught_group_error(const FailedProcess& failed,
                                                    Clock::time_point now) const {
  for (const auto& [rank, error] : group_errors_) {
    const bool is_its_rank = rank >= failed.first_rank && rank < failed.first_rank + failed.ranks;
    if (is_its_rank && failed.code != 128 + SIGKILL && now - error.told < kLongestUnwinding)
      return &error.cause;
  }
  return nullptr;
}

void RootCauseTracker::set_cause(const Cause& cause, int code) {
  const bool follows_held = held_ && cause.kind == Cause::Kind::kRankFailed && cause.time_ms >= held_at_ms_;
  if (cause_ || follows_held) return;
  held_.reset();
  cause_ = cause;
  code_ = code;
  summary_ = cause.text;
  wait_until_ = kNever;
}

void RootCauseTracker::set_cause(Cause cause, const FailedProcess& failed) {
  cause.code = failed.code;
  set_cause(cause, failed.code);
  if (cause_ && !failed.output.empty()) cause_->text += cat("\nIts last output:\n", failed.output);
}

void RootCauseTracker::on_process_failed(const FailedProcess& failed, Clock::time_point now) {
  if (cause_) {
    if (code_ == 0) code_ = failed.code;
    return;
  }
  if (held_) return;
  const bool has_left = collective_failure_ && collective_failure_->kind == Cause::Kind::kRankLeft;
  if (!collective_failure_ || (has_left && collective_failure_->rank >= failed.first_rank &&
                               collective_failure_->rank < failed.first_rank + failed.ranks)) {
    if (const Cause* timeout = uncaught_group_error(failed, now)) return set_cause(*timeout, failed.code);
    const int rank = collective_failure_ ? collective_failure_->rank : failed.first_rank;
    return set_cause(Cause::now(Cause::Kind::kRankFailed, failed.text, rank, failed.worker), failed);
  }
  if (first_exit_after_failure_) return;
  first_exit_after_failure_ = failed;
  wait_until_ = now + kExitTimeout;
  if (!has_left) stop_waiting();
}

bool RootCauseTracker::hold(const FailedProcess& failed) {
  if (cause_ || collective_failure_ || held_) return false;
  held_ = failed;
  held_at_ms_ = Cause::now(Cause::Kind::kRankFailed, "").time_ms;
  return true;
}

void RootCauseTracker::release(std::optional<Cause> culprit, Clock::time_point now) {
  if (!held_) return;
  const FailedProcess failed = std::exchange(held_, std::nullopt).value();
  if (culprit) {
    culprit->text += cat("\nThen ", failed.text);
    set_cause(*culprit, failed);
  } else {
    on_process_failed(failed, now);
  }
  // The operator takes the earliest of the pods' causes.
  if (cause_) cause_->time_ms = held_at_ms_;
}

void RootCauseTracker::stop_waiting() {
  if (cause_ || !collective_failure_ || !first_exit_after_failure_) return;
  Cause cause = *collective_failure_;
  // The other kinds name the rank at fault, and this process's traceback would only repeat them.
  if (cause.kind != Cause::Kind::kError && cause.kind != Cause::Kind::kRankLeft)
    return set_cause(cause, first_exit_after_failure_->code);
  cause.text += cat("\nThen ", first_exit_after_failure_->text);
  set_cause(cause, *first_exit_after_failure_);
}

}  // namespace gradkeel
