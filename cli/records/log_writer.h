// LogWriter: keeps the output of a run's processes in a worker's folder, within a bounded size. The process
// that supervises the ranks owns it, on its only thread.
//
// Each process has a series of files in each attempt: attempt-0/rank-3.0.log, rank-3.1.log and so on. Of
// these the first and the last two are kept. A line in them is the time in milliseconds since the epoch, a
// mark, and the text. Of a line that is redrawn with carriage returns only the last state is kept.
#pragma once

#include <array>
#include <map>

#include "cli/records/store.h"
#include "common/os/fd.h"

namespace gradkeel::records {

inline constexpr char kFinishedMark = ' ';
inline constexpr char kUnfinishedMark = '~';      // the line so far, which will be written again
inline constexpr size_t kLongestLogLine = 65536;  // a longer one is split

struct LogLimits {
  // Each of so many processes, on all machines, gets an equal share.
  static LogLimits shared_by(int processes, int machines);

  uint64_t file_bytes = 0;
  uint64_t earlier_attempts_bytes = 0;
  size_t earlier_attempts = 0;
};

fs::path attempt_folder(const fs::path& worker, int attempt);

// "rank-3" for "rank 3".
std::string log_stem(std::string_view process);
fs::path log_file(const fs::path& attempt, std::string_view stem, int64_t number);

// All but the constructor throw Error if a file cannot be written.
class LogWriter {
 public:
  LogWriter(fs::path worker, LogLimits limits) : worker_(std::move(worker)), limits_(limits) {}

  // Call it before any output. Past the limits it removes earlier attempts, oldest first, but never the
  // first.
  void begin_attempt(int attempt);

  // `fd` is 1 or 2. Empty text ends that stream.
  void write(const std::string& process, int fd, std::string_view text, int64_t time_ms);

  // Writes the unfinished lines that have changed, such as progress bars. It also closes the files, which is
  // when a network file system shows other machines what they hold.
  void flush(int64_t time_ms);

  // Ends every stream.
  void finish(int64_t time_ms);

 private:
  struct Stream {
    std::string line;       // the unfinished one
    bool returned = false;  // the last byte was a carriage return
    bool has_changed = false;
  };
  struct Log {
    std::string stem;
    std::array<Stream, 2> streams;
    std::string unwritten;
    int64_t number = 0;  // of the present file
    uint64_t bytes = 0;  // in it, and in `unwritten`
  };

  void add_text(Log& log, Stream& stream, std::string_view text, int64_t time_ms);
  void add_line(Log& log, Stream& stream, char mark, int64_t time_ms);
  void write_out(Log& log);
  void remove_old_attempts() const;

  fs::path worker_;
  LogLimits limits_;
  fs::path attempt_;
  std::map<std::string, Log> logs_;  // by process
  std::map<std::string, Fd> files_;  // by stem; some of the present ones
};

}  // namespace gradkeel::records
