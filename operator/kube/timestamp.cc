#include "operator/kube/timestamp.h"

#include <array>
#include <cstring>
#include <ctime>

#include "common/clock.h"
#include "common/text.h"

namespace gradkeel::kube {

std::string timestamp(WallClock::time_point time, bool microseconds) {
  const std::time_t seconds = WallClock::to_time_t(time);
  std::tm parts{};
  std::array<char, 32> text{};
  std::strftime(text.data(), text.size(), "%FT%T", ::gmtime_r(&seconds, &parts));
  const std::string fraction = cat(1'000'000 + time.time_since_epoch() % 1s / 1us).replace(0, 1, ".");
  return cat(text.data(), microseconds ? fraction : "", 'Z');
}

std::optional<WallClock::time_point> parse_timestamp(const std::string& text) {
  std::tm parts{};
  const char* rest = ::strptime(text.c_str(), "%Y-%m-%dT%H:%M:%S", &parts);
  if (rest == nullptr || ::strptime(rest + std::strspn(rest, ".0123456789"), "%z", &parts) == nullptr)
    return std::nullopt;
  const std::chrono::seconds offset(parts.tm_gmtoff);
  return WallClock::from_time_t(::timegm(&parts)) - offset;
}

}  // namespace gradkeel::kube
