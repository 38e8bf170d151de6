// A reader of Prometheus's text format, for `gradkeel top`. It is pure, and the scraping threads call it.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace gradkeel::top {

struct Sample {
  std::string name;
  std::map<std::string, std::string, std::less<>> labels;
  double value = 0;

  bool operator==(const Sample&) const = default;
};

// Skips a line that is not a sample, or whose value is not finite. Only a loss need not be.
std::vector<Sample> parse_samples(std::string_view text);

}  // namespace gradkeel::top
