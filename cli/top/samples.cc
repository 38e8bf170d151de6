#include "cli/top/samples.h"

#include <charconv>
#include <cmath>
#include <optional>

#include "common/text/text.h"

namespace gradkeel::top {
namespace {

// These consume what they return from the start of the line.
std::string take_name(std::string_view& line) {
  constexpr std::string_view kLetters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_:";
  std::string name(line.substr(0, line.find_first_not_of(kLetters)));
  line.remove_prefix(name.size());
  return name;
}

std::optional<std::string> take_label_value(std::string_view& line) {
  if (!line.starts_with("=\"")) return std::nullopt;
  std::string value;
  for (size_t i = 2; i < line.size(); ++i) {
    if (line[i] == '"') {
      line.remove_prefix(i + 1);
      return value;
    }
    const bool escaped = line[i] == '\\' && i + 1 < line.size();
    if (escaped) ++i;
    value += escaped && line[i] == 'n' ? '\n' : line[i];
  }
  return std::nullopt;
}

std::optional<Sample> parse_sample(std::string_view line) {
  Sample sample{take_name(line)};
  if (sample.name.empty()) return std::nullopt;
  if (line.starts_with('{')) {
    for (line.remove_prefix(1); !line.starts_with('}'); line.remove_prefix(line.starts_with(',') ? 1 : 0)) {
      const std::string label = take_name(line);
      std::optional<std::string> value = take_label_value(line);
      if (label.empty() || !value) return std::nullopt;
      sample.labels[label] = *std::move(value);
    }
    line.remove_prefix(1);
  }
  line = trim(line);
  if (line.starts_with('+')) line.remove_prefix(1);          // as in +Inf
  const std::string number(line.substr(0, line.find(' ')));  // a timestamp may follow
  const char* end = number.data() + number.size();
  const auto result = std::from_chars(number.data(), end, sample.value);
  if (result.ec != std::errc() || result.ptr != end) return std::nullopt;
  if (!std::isfinite(sample.value) && sample.name != "gradkeel_progress_loss") return std::nullopt;
  return sample;
}

}  // namespace

std::vector<Sample> parse_samples(std::string_view text) {
  std::vector<Sample> samples;
  for (const std::string& line : split(text, '\n')) {
    if (std::optional<Sample> sample = parse_sample(line)) samples.push_back(*std::move(sample));
  }
  return samples;
}

}  // namespace gradkeel::top
