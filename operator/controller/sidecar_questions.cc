#include "operator/controller/sidecar_questions.h"

#include "common/error/error.h"
#include "common/log/log.h"
#include "operator/controller/sidecar_client.h"

namespace gradkeel::control {
namespace {

constexpr int kLate = 503;
constexpr size_t kLongestLateMessage = 2048;
constexpr size_t kLongestTrainingAnswer = 16384;
constexpr int kFasterWhenUnsettled = 6;
constexpr int kNoCoordinator = 404;

// Empty if no answer came.
std::optional<http::Response> ask_sidecar(const Address& sidecar, const char* path, size_t longest_answer,
                                          const std::stop_token& stop) try {
  return get_from_sidecar(sidecar.host, sidecar.port, path, stop, longest_answer);
} catch (const std::exception& error) {
  log::debug("asking the sidecar at ", sidecar.to_string(), " for ", path, ": ", error.what());
  return std::nullopt;
}

// Empty if the sidecar is too old to answer, or a NetworkPolicy cuts it off.
std::optional<TrainingObservation> observe_training(const Address& sidecar, TrainingObservation known,
                                                    const std::stop_token& stop) {
  const std::optional<http::Response> late = ask_sidecar(sidecar, "/late", kLongestTrainingAnswer, stop);
  if (!late || (late->status != 200 && late->status != kLate)) return std::nullopt;
  if (late->status != kLate) {
    known.late_ranks.reset();
  } else if (!known.late_ranks) {
    known.late_ranks = trim(late->body).substr(0, kLongestLateMessage);
  }
  if (const auto answer = ask_sidecar(sidecar, kProgressPath, kLongestTrainingAnswer, stop))
    known.progress = read_progress(answer->body);
  return known;
}

CoordinatorObservation observe_coordinator(const PollTarget& target, const std::stop_token& stop) try {
  const auto ask = [&](const Address& sidecar) {
    return ask_sidecar(sidecar, kRestartStatusPath, kLongestRestartStatus, stop);
  };
  const std::optional<http::Response> answer = ask(target.sidecar);
  if (!answer) {
    const std::optional<http::Response> others = target.other ? ask(*target.other) : std::nullopt;
    return {.is_silent = true, .is_cut_off = others && others->status == kNoCoordinator};
  }
  if (answer->status == kNoCoordinator || answer->status == kFollowingStatus) return {.has_no_list = true};
  return {read_restart_status(answer->body)};
} catch (const InvalidInput& error) {
  log::debug("the sidecar at ", target.sidecar.to_string(), ": ", error.what());
  return {.is_silent = true};
}

}  // namespace

Question<TrainingObservation> training_question(Milliseconds period) {
  const auto ask = [period](const PollTarget& target, const TrainingObservation& known,
                            const std::stop_token& stop) -> PollResult<TrainingObservation> {
    const std::optional<TrainingObservation> found = observe_training(target.sidecar, known, stop);
    if (!found) return {known};
    return {*found, found->late_ranks != known.late_ranks || (found->progress && !known.progress), period};
  };
  return {ask, {period / 4, period * 60}};
}

Question<CoordinatorObservation> coordinator_question(Milliseconds period) {
  const auto ask = [period](const PollTarget& target, const CoordinatorObservation& known,
                            const std::stop_token& stop) -> PollResult<CoordinatorObservation> {
    const CoordinatorObservation found = observe_coordinator(target, stop);
    if (found.is_silent) return {found, found != known};
    const bool is_training = found.report && found.report->phase == RestartStatus::Phase::kRunning &&
                             found.report->attempt_version >= target.version;
    return {found, found != known, is_training ? period : period / kFasterWhenUnsettled};
  };
  return {ask, {period / kFasterWhenUnsettled, period * 5}};
}

}  // namespace gradkeel::control
