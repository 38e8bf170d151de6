#include "operator/state/progress_status.h"

#include <nlohmann/json.hpp>

namespace gradkeel::control {

std::optional<ProgressStatus> read_progress_status(const Json& stored) {
  const std::optional<Progress> reported = read_progress(to_text(stored));
  if (!reported) return std::nullopt;
  return ProgressStatus{*reported, time_at(stored, {"updateTime"}).value_or(Time())};
}

Json write_progress_status(const ProgressStatus& status, bool has_finished) {
  Json stored = parse_json(to_document(status.reported), "the progress");
  stored["done"] = describe_done(status.reported);
  stored["updateTime"] = kube::timestamp(status.updated);
  if (const std::optional<int64_t> left = status.reported.seconds_left(); left && !has_finished) {
    stored["secondsLeft"] = *left;
    stored["timeLeft"] = describe_time_left(*left);
  }
  return stored;
}

}  // namespace gradkeel::control
