#include "cli/records/log_writer.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <set>

#include "common/error/error.h"
#include "common/text/text.h"

namespace gradkeel::records {
namespace {

constexpr uint64_t kAttemptBytes = uint64_t{96} << 20;
constexpr uint64_t kEarlierAttemptsBytes = uint64_t{192} << 20;
constexpr size_t kEarlierAttempts = 100;
constexpr uint64_t kSmallestFile = 16384;
constexpr int kFilesKept = 3;
constexpr size_t kMostOpenFiles = 32;  // the ranks' pipes need the descriptors more
constexpr std::string_view kAttemptPrefix = "attempt-";

}  // namespace

LogLimits LogLimits::shared_by(int processes, int machines) {
  return {std::max(kAttemptBytes / kFilesKept / processes, kSmallestFile), kEarlierAttemptsBytes / machines,
          kEarlierAttempts};
}

fs::path attempt_folder(const fs::path& worker, int attempt) { return worker / cat(kAttemptPrefix, attempt); }

std::string log_stem(std::string_view process) {
  std::string stem(process);
  std::ranges::replace(stem, ' ', '-');
  return stem;
}

fs::path log_file(const fs::path& attempt, std::string_view stem, int64_t number) {
  return attempt / cat(stem, '.', number, ".log");
}

void LogWriter::begin_attempt(int attempt) {
  finish(now_ms());
  logs_.clear();
  remove_old_attempts();
  attempt_ = attempt_folder(worker_, attempt);
  if (::mkdir(attempt_.c_str(), 0700) != 0 && errno != EEXIST)
    throw_errno(cat("cannot create ", attempt_.string()));
}

void LogWriter::remove_old_attempts() const {
  std::set<int, std::greater<>> attempts;
  for (const std::string& name : entries_of(worker_)) {
    if (name.starts_with(kAttemptPrefix))
      attempts.insert(static_cast<int>(parse_integer(name.substr(kAttemptPrefix.size())).value_or(0)));
  }
  if (attempts.size() < 3) return;
  const int first = *attempts.rbegin();
  attempts.erase(first);
  uint64_t bytes = bytes_under(attempt_folder(worker_, first));
  for (size_t count = 1; const int attempt : attempts) {
    bytes += bytes_under(attempt_folder(worker_, attempt));
    const bool fits = ++count <= limits_.earlier_attempts && bytes <= limits_.earlier_attempts_bytes;
    if (std::error_code ignored; !fits && attempt != *attempts.begin())
      fs::remove_all(attempt_folder(worker_, attempt), ignored);
  }
}

void LogWriter::write(const std::string& process, int fd, std::string_view text, int64_t time_ms) {
  Log& log = logs_[process];
  if (log.stem.empty()) log.stem = log_stem(process);
  Stream& stream = log.streams.at(fd == STDERR_FILENO ? 1 : 0);
  if (text.empty() && !stream.line.empty()) text = "\n";
  while (!text.empty()) {
    const size_t plain =
        std::ranges::find_if(text, [](char c) { return c == '\n' || c == '\r'; }) - text.begin();
    if (plain > 0) {
      add_text(log, stream, text.substr(0, plain), time_ms);
    } else if (text.front() == '\n') {
      add_line(log, stream, kFinishedMark, time_ms);
    } else {
      stream.returned = true;
    }
    text.remove_prefix(std::max<size_t>(plain, 1));
  }
  write_out(log);
}

void LogWriter::add_text(Log& log, Stream& stream, std::string_view text, int64_t time_ms) {
  if (std::exchange(stream.returned, false)) stream.line.clear();
  while (!text.empty()) {
    if (stream.line.size() == kLongestLogLine) add_line(log, stream, kFinishedMark, time_ms);
    const std::string_view part = text.substr(0, kLongestLogLine - stream.line.size());
    stream.line += part;
    text.remove_prefix(part.size());
  }
  stream.has_changed = true;
}

void LogWriter::add_line(Log& log, Stream& stream, char mark, int64_t time_ms) {
  if (log.bytes >= limits_.file_bytes) {
    write_out(log);
    files_.erase(log.stem);
    log.bytes = 0;
    if (++log.number >= kFilesKept)
      ::unlink(log_file(attempt_, log.stem, log.number - (kFilesKept - 1)).c_str());
  }
  const size_t before = log.unwritten.size();
  log.unwritten.append(std::to_string(time_ms)).append(1, mark).append(stream.line) += '\n';
  log.bytes += log.unwritten.size() - before;
  stream.has_changed = false;
  if (mark != kFinishedMark) return;
  stream.line.clear();
  stream.returned = false;
}

void LogWriter::write_out(Log& log) {
  if (log.unwritten.empty()) return;
  if (files_.size() >= kMostOpenFiles && !files_.contains(log.stem)) files_.erase(files_.begin());
  Fd& file = files_[log.stem];
  if (!file) {
    const fs::path path = log_file(attempt_, log.stem, log.number);
    file = Fd(::open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600));
  }
  if (!file || !write_all(file.get(), log.unwritten)) {
    const std::string cause = errno_text();
    throw Error(cat("cannot write ", log_file(attempt_, log.stem, log.number).string(), ": ", cause));
  }
  log.unwritten.clear();
}

void LogWriter::flush(int64_t time_ms) {
  for (auto& [process, log] : logs_) {
    for (Stream& stream : log.streams) {
      if (stream.has_changed) add_line(log, stream, kUnfinishedMark, time_ms);
    }
    write_out(log);
  }
  files_.clear();
}

void LogWriter::finish(int64_t time_ms) {
  for (const auto& [process, log] : logs_) {
    for (const int fd : {STDOUT_FILENO, STDERR_FILENO}) write(process, fd, "", time_ms);
  }
  files_.clear();
}

}  // namespace gradkeel::records
