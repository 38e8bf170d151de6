// LogReader: reads the output of one attempt from the files of LogWriter, which may still be growing.
// `gradkeel logs` has one on its main thread. It holds only a little of each file, and keeps none open.
#pragma once

#include <functional>
#include <map>
#include <set>

#include "cli/records/store.h"

namespace gradkeel::records {

struct LogLine {
  int64_t time_ms = 0;
  bool is_finished = true;
  bool follows_gap = false;  // the lines before it have been removed
  std::string text;
};

// One line of a file, without its end. Empty if it is not of that form.
std::optional<LogLine> parse_log_line(std::string_view line);

class LogReader {
 public:
  // False asks to stop.
  using OnLine = std::function<bool(const std::string& process, const LogLine& line)>;

  // Of one process, such as "rank 3", or of all if that is empty.
  LogReader(int attempt, std::string only_process) : attempt_(attempt), only_(std::move(only_process)) {}

  // Hands over the lines that are new since the last call, in the order of their times. An unfinished line
  // comes only if it is the last of its process. False if it was asked to stop. Throws InvalidInput if a file
  // is damaged.
  bool read(const std::vector<fs::path>& workers, const OnLine& on_line);

 private:
  // The files of one process.
  class Series {
   public:
    Series(fs::path attempt, std::string stem);

    void add_file(int64_t number) { numbers_.insert(number); }
    std::optional<LogLine> next();
    const std::string& process() const { return process_; }

   private:
    std::optional<LogLine> next_of_any_kind();
    bool read_more();
    [[noreturn]] void refuse(std::string_view why) const;

    fs::path attempt_;
    std::string stem_;
    std::string process_;
    std::set<int64_t> numbers_;  // of the files that have been seen
    int64_t number_ = 0;
    int64_t offset_ = 0;  // in that file, of the buffer's end
    std::string buffer_;
    size_t taken_ = 0;  // of the buffer
    bool has_gap_ = false;
  };

  void find_files(const fs::path& attempt);

  int attempt_;
  std::string only_;
  std::map<fs::path, Series> series_;  // by folder and stem
};

}  // namespace gradkeel::records
