#include "sidecar/telemetry/progress_metrics.h"

#include <prometheus/gauge.h>
#include <prometheus/registry.h>

namespace gradkeel {

void ProgressMetrics::record(const ProgressReport& report) {
  if (report.step < 0 || report.total < 0 || report.time_ns < 0) return;
  const std::scoped_lock lock(mutex_);
  report_ = report;
  pace_.add(report.process, static_cast<double>(report.time_ns) / 1e9, report.step);
}

void ProgressMetrics::clear() {
  const std::scoped_lock lock(mutex_);
  report_.reset();
  pace_ = {};
}

std::optional<Progress> ProgressMetrics::latest() {
  const std::scoped_lock lock(mutex_);
  return latest_under_lock();
}

std::optional<Progress> ProgressMetrics::latest_under_lock() const {
  if (!report_) return std::nullopt;
  return Progress{report_->step, report_->total, report_->has_loss != 0 ? describe_loss(report_->loss) : "",
                  pace_.seconds_per_step()};
}

std::vector<prometheus::MetricFamily> ProgressMetrics::collect() {
  prometheus::Registry fresh;
  const auto gauge = [&](const char* name, const char* help, auto value) {
    prometheus::BuildGauge().Name(name).Help(help).Register(fresh).Add(labels_).Set(
        static_cast<double>(value));
  };

  const std::scoped_lock lock(mutex_);
  const std::optional<Progress> progress = latest_under_lock();
  if (!progress) return {};
  gauge("gradkeel_progress_step", "The step that rank 0 has reported last.", progress->step);
  if (progress->total > 0)
    gauge("gradkeel_progress_total_steps", "The step at which the training ends.", progress->total);
  if (report_->has_loss != 0)
    gauge("gradkeel_progress_loss", "The loss that rank 0 has reported last.", report_->loss);
  if (progress->seconds_per_step > 0) {
    gauge("gradkeel_progress_step_duration_seconds", "The mean time of a recent step.",
          progress->seconds_per_step);
  }
  if (const std::optional<int64_t> left = progress->seconds_left())
    gauge("gradkeel_progress_remaining_seconds", "The time that the remaining steps take at that pace.",
          *left);
  return fresh.Collect();
}

}  // namespace gradkeel
