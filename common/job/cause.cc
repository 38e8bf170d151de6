#include "common/job/cause.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <limits>

#include "common/text/text.h"
#include "common/text/unicode.h"

namespace gradkeel {
namespace {

constexpr std::array<std::string_view, 12> kKindNames{
    "Error",        "RankFailed",  "RankLeft", "Hang",  "SidecarDied",   "WorkerLost",
    "NeverArrived", "Interrupted", "Invalid",  "Stall", "CleanupFailed", "GpuUnhealthy"};
constexpr std::string_view kTrailer = "\ngradkeel-cause ";
// A launcher that restarts in place puts a line with a PodExit ahead of its cause.
constexpr std::string_view kExitLine = "gradkeel-exit ";
constexpr std::string_view kCut = "\n...\n";

// The start says what happened, and the end holds the last lines of output.
std::string shortened(std::string_view text, size_t most) {
  if (text.size() <= most) return std::string(text);
  const size_t half = (most - kCut.size()) / 2;
  std::string_view tail = text.substr(text.size() - half);
  while (!tail.empty() && !first_character(tail)) tail.remove_prefix(1);
  return cat(valid_utf8_prefix(text.substr(0, half)), kCut, tail);
}

}  // namespace

Cause Cause::now(Kind kind, std::string text, int rank, int worker, int code) {
  const auto since_epoch = std::chrono::system_clock::now().time_since_epoch();
  return {kind, std::move(text), code, rank, worker, since_epoch / std::chrono::milliseconds(1)};
}

std::string Cause::to_string(size_t most) const {
  const std::string trailer =
      cat(kTrailer, name_of(kind), " code=", code, " rank=", rank, " worker=", worker, " time=", time_ms);
  // The space keeps the text from passing for that line.
  return shortened(printable(text.starts_with(kExitLine) ? ' ' + text : text), most - trailer.size()) +
         trailer;
}

Cause Cause::parse(std::string_view written) {
  if (written.starts_with(kExitLine)) written.remove_prefix(written.find('\n') + 1);
  Cause plain{.text = printable(written)};
  const size_t start = written.rfind(kTrailer);
  if (start == std::string_view::npos) return plain;
  const std::vector<std::string> words = split(trim(written.substr(start + kTrailer.size())), ' ');
  if (words.size() < 5) return plain;

  std::array<int64_t, 4> numbers{};
  for (size_t i = 0; const std::string_view key : {"code=", "rank=", "worker=", "time="}) {
    const std::string& word = words[i + 1];
    const auto number = word.starts_with(key) ? parse_integer(word.substr(key.size())) : std::nullopt;
    if (!number || *number < -1 || (key != "time=" && *number > std::numeric_limits<int>::max()))
      return plain;
    numbers.at(i++) = *number;
  }
  // A later release may know more kinds.
  const auto* const name = std::ranges::find(kKindNames, words[0]);
  return {name == kKindNames.end() ? Kind::kError : static_cast<Kind>(name - kKindNames.begin()),
          printable(written.substr(0, start)),
          static_cast<int>(numbers[0]),
          static_cast<int>(numbers[1]),
          static_cast<int>(numbers[2]),
          numbers[3]};
}

std::string_view name_of(Cause::Kind kind) { return kKindNames.at(static_cast<size_t>(kind)); }

}  // namespace gradkeel
