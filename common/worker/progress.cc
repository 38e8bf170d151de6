#include "common/worker/progress.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>

#include "common/text/text.h"

namespace gradkeel {
namespace {

constexpr std::string_view kFinalProgressMark = " gradkeel-progress ";
constexpr size_t kLongestProgressDocument = 1024;
constexpr double kMostSeconds = 1e12;

// Empty unless the whole text is a number.
std::optional<double> parse_real(std::string_view text) {
  double value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  return error == std::errc() && end == text.end() ? std::optional(value) : std::nullopt;
}

std::string with_six_digits(double value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.begin(), text.end(), value, std::chars_format::general, 6).ptr};
}

}  // namespace

std::optional<int64_t> Progress::seconds_left() const {
  if (total > 0 && step >= total) return 0;
  if (total <= 0 || seconds_per_step <= 0) return std::nullopt;
  return std::llround(std::min(static_cast<double>(total - step) * seconds_per_step, kMostSeconds));
}

std::string describe_loss(double loss) {
  if (std::isfinite(loss)) return with_six_digits(loss);
  if (std::isnan(loss)) return "NaN";
  return loss > 0 ? "Inf" : "-Inf";
}

std::string describe_done(const Progress& progress) {
  if (progress.total <= 0) return cat("step ", progress.step);
  if (progress.step >= progress.total) return "100%";
  const double percent = 100 * static_cast<double>(progress.step) / static_cast<double>(progress.total);
  return cat(std::min(static_cast<int>(percent), 99), '%');
}

std::string describe_time_left(int64_t seconds) {
  constexpr std::array<std::pair<int64_t, char>, 4> kUnits{{{86400, 'd'}, {3600, 'h'}, {60, 'm'}, {1, 's'}}};
  for (size_t i = 0; i + 1 < kUnits.size(); ++i) {
    const auto [length, letter] = kUnits.at(i);
    if (seconds < length) continue;
    const auto [next_length, next_letter] = kUnits.at(i + 1);
    const int64_t rest = seconds % length / next_length;
    return cat(seconds / length, letter, rest > 0 ? cat(rest, next_letter) : "");
  }
  return cat(seconds, 's');
}

std::string to_document(const Progress& progress) {
  nlohmann::json document{{"step", progress.step}};
  if (progress.total > 0) document["total"] = progress.total;
  if (!progress.loss.empty()) document["loss"] = progress.loss;
  if (progress.seconds_per_step > 0)
    document["secondsPerStep"] = parse_real(with_six_digits(progress.seconds_per_step)).value_or(0);
  return document.dump();
}

std::optional<Progress> read_progress(std::string_view document) try {
  if (document.size() > kLongestProgressDocument) return std::nullopt;
  const nlohmann::json fields = nlohmann::json::parse(document, nullptr, false);
  const auto count = [&](const char* name, int64_t if_absent) {
    if (!fields.contains(name)) return if_absent;
    return fields[name].is_number_integer() ? fields[name].get<int64_t>() : int64_t{-1};
  };
  Progress progress{.step = count("step", -1), .total = count("total", 0)};
  if (progress.step < 0 || progress.total < 0) return std::nullopt;
  progress.seconds_per_step = fields.value("secondsPerStep", 0.0);
  if (progress.seconds_per_step < 0 || progress.seconds_per_step > kMostSeconds) return std::nullopt;
  if (const std::optional<double> loss = parse_real(fields.value("loss", "")))
    progress.loss = describe_loss(*loss);
  return progress;
} catch (const nlohmann::json::exception&) {
  return std::nullopt;
}

std::string final_progress_suffix(const Progress& progress) {
  return cat(kFinalProgressMark, to_document(progress));
}

std::optional<Progress> read_final_progress(std::string_view termination_message) {
  const size_t mark = termination_message.rfind(trim(kFinalProgressMark));
  if (mark == std::string_view::npos) return std::nullopt;
  return read_progress(termination_message.substr(mark + trim(kFinalProgressMark).size()));
}

}  // namespace gradkeel
