#include "cli/cluster/log_filter.h"

#include <algorithm>

#include "common/text/runs.h"
#include "common/text/text.h"

namespace gradkeel::cluster {
namespace {

// What lies after the first `before`, up to the next `after`. Empty if either is missing.
std::string_view text_between(std::string_view text, std::string_view before, char after) {
  const size_t start = text.find(before);
  if (start == std::string_view::npos) return {};
  text.remove_prefix(start + before.size());
  const size_t end = text.find(after);
  return end == std::string_view::npos ? std::string_view() : text.substr(0, end);
}

// A progress bar repeats its prefix after each carriage return.
std::string without_prefixes(std::string_view line, std::string_view prefix) {
  std::string text;
  while (!line.empty()) {
    if (line.starts_with(prefix)) line.remove_prefix(prefix.size());
    const size_t end = line.find('\r');
    const size_t length = end == std::string_view::npos ? line.size() : end + 1;
    text += line.substr(0, length);
    line.remove_prefix(length);
  }
  return text;
}

}  // namespace

// The line is as in "gradkeel: attempt 2: this is worker 1 (ranks 4-7), in a world of 8".
void LogFilter::note_new_attempt(std::string_view line) {
  constexpr std::string_view kStart = "gradkeel: attempt ";
  if (!line.starts_with(kStart)) return;
  const std::optional<int64_t> attempt = parse_integer(text_between(line, kStart, ':'));
  if (!attempt || !line.starts_with(cat(kStart, *attempt, ": this is worker "))) return;
  attempt_ = static_cast<int>(*attempt);
  const std::string_view ranks = text_between(line, "(rank", ')');
  has_rank_ =
      std::ranges::any_of(split(ranks.substr(ranks.find(' ') + 1), ','), [&](const std::string& part) {
        const std::optional<NumberRun> run = parse_run(trim(part));
        return run && run->first <= selection_.rank && selection_.rank <= run->last;
      });
}

std::optional<std::string> LogFilter::take(std::string_view line) {
  note_new_attempt(line);
  if (!selection_.has_attempt(attempt_)) return std::nullopt;
  if (selection_.rank < 0) return std::string(line);
  const std::string_view start = line.substr(line.starts_with('\r') ? 1 : 0);
  if (const std::string prefix = cat("[rank ", selection_.rank, "] "); start.starts_with(prefix))
    return without_prefixes(line, prefix);
  // Under perPod one command has all the pod's ranks, whose lines cannot be told apart.
  if (has_rank_ && start.starts_with("[worker "))
    return without_prefixes(line, cat('[', text_between(start, "[", ']'), "] "));
  return std::nullopt;
}

}  // namespace gradkeel::cluster
