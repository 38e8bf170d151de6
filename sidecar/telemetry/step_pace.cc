#include "sidecar/telemetry/step_pace.h"

namespace gradkeel {
namespace {

constexpr double kPaceWindowSeconds = 900;
constexpr double kSecondsBetweenReadings = 1;

}  // namespace

void StepPace::add(uint64_t process, double seconds, int64_t step) {
  // A step that falls belongs to another training, or to an earlier save of this one.
  if (process != process_ || step < latest_.step || seconds < latest_.seconds) window_.clear();
  if (!window_.empty() && step == latest_.step) return;
  process_ = process;
  latest_ = {seconds, step};
  while (window_.size() > 1 && seconds - window_[1].seconds >= kPaceWindowSeconds) window_.pop_front();
  if (!window_.empty() && seconds > window_.front().seconds) {
    seconds_per_step_ =
        (seconds - window_.front().seconds) / static_cast<double>(step - window_.front().step);
  }
  if (window_.empty() || seconds - window_.back().seconds >= kSecondsBetweenReadings)
    window_.push_back(latest_);
}

}  // namespace gradkeel
