#include "cli/records/log_reader.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "cli/records/log_writer.h"
#include "common/error/error.h"
#include "common/text/printable.h"
#include "common/text/text.h"

namespace gradkeel::records {
namespace {

constexpr size_t kReadBytes = 32768;
constexpr size_t kLongestTime = 20;

}  // namespace

std::optional<LogLine> parse_log_line(std::string_view line) {
  const size_t mark = line.find_first_not_of("0123456789");
  if (mark == std::string_view::npos || (line[mark] != kFinishedMark && line[mark] != kUnfinishedMark))
    return std::nullopt;
  const std::optional<int64_t> time = parse_integer(line.substr(0, mark));
  if (!time) return std::nullopt;
  return LogLine{*time, line[mark] == kFinishedMark, false, std::string(line.substr(mark + 1))};
}

LogReader::Series::Series(fs::path attempt, std::string stem)
    : attempt_(std::move(attempt)), stem_(std::move(stem)), process_(printable(stem_)) {
  std::ranges::replace(process_, '-', ' ');
}

std::optional<LogLine> LogReader::Series::next() {
  std::optional<LogLine> line = next_of_any_kind();
  while (line && !line->is_finished) {
    std::optional<LogLine> later = next_of_any_kind();
    if (!later) break;
    later->follows_gap |= line->follows_gap;
    line = std::move(later);
  }
  return line;
}

std::optional<LogLine> LogReader::Series::next_of_any_kind() {
  size_t end = 0;
  while ((end = buffer_.find('\n', taken_)) == std::string::npos) {
    if (buffer_.size() - taken_ > kLongestTime + kLongestLogLine) refuse("a line is too long");
    if (!read_more()) return std::nullopt;
  }
  std::optional<LogLine> line = parse_log_line(std::string_view(buffer_).substr(taken_, end - taken_));
  if (!line) refuse("a line does not start with its time");
  taken_ = end + 1;
  line->follows_gap = std::exchange(has_gap_, false);
  return line;
}

// A file is complete if a later one was there before it was read.
bool LogReader::Series::read_more() {
  buffer_.erase(0, std::exchange(taken_, 0));
  const Fd file(::open(log_file(attempt_, stem_, number_).c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file && errno != ENOENT) refuse(errno_text());
  if (file) {
    const size_t before = buffer_.size();
    buffer_.resize(before + kReadBytes);
    const ssize_t size = ::pread(file.get(), buffer_.data() + before, kReadBytes, offset_);
    if (size < 0 && errno != ESTALE) refuse(errno_text());
    buffer_.resize(before + std::max<ssize_t>(size, 0));
    offset_ += std::max<ssize_t>(size, 0);
    if (size > 0) return true;
  }
  const auto later = numbers_.upper_bound(number_);
  if (later == numbers_.end()) return false;
  has_gap_ |= !file || *later != number_ + 1;
  number_ = *later;
  offset_ = 0;
  buffer_.clear();
  return true;
}

void LogReader::Series::refuse(std::string_view why) const {
  throw InvalidInput(
      printable(cat(log_file(attempt_, stem_, number_).string(), " is damaged or unreadable: ", why)));
}

void LogReader::find_files(const fs::path& attempt) {
  for (const std::string& name : entries_of(attempt)) {
    const std::vector<std::string> parts = split(name, '.');
    if (parts.size() != 3 || parts[2] != "log" || (!only_.empty() && parts[0] != log_stem(only_))) continue;
    if (const std::optional<int64_t> number = parse_integer(parts[1]); number && *number >= 0)
      series_.try_emplace(attempt / parts[0], attempt, parts[0]).first->second.add_file(*number);
  }
}

bool LogReader::read(const std::vector<fs::path>& workers, const OnLine& on_line) {
  for (const fs::path& worker : workers) find_files(attempt_folder(worker, attempt_));
  // Each series' next line. The launcher's lines are about those of its children, so at equal times they
  // wait.
  std::multimap<std::pair<int64_t, bool>, std::pair<Series*, LogLine>> next_lines;
  const auto advance = [&](Series& series) {
    std::optional<LogLine> line = series.next();
    if (!line) return;
    const std::pair order(line->time_ms, series.process() == "gradkeel");
    next_lines.emplace(order, std::pair(&series, *std::move(line)));
  };
  for (auto& [path, series] : series_) advance(series);
  while (!next_lines.empty()) {
    const auto first = next_lines.extract(next_lines.begin());
    const auto& [series, line] = first.mapped();
    if (!on_line(series->process(), line)) return false;
    advance(*series);
  }
  return true;
}

}  // namespace gradkeel::records
