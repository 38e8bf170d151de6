// Console: merges the output of many processes. Each line gets its source's prefix and is written whole.
// A line that is redrawn with carriage returns, such as a progress bar, is shown as it changes, and gives way
// to other output. What it writes grows no faster than what it is fed. It does no I/O itself. Output owns it,
// on the Supervisor's thread.
#pragma once

#include <deque>
#include <functional>
#include <string>
#include <string_view>

namespace gradkeel {

class Console {
 public:
  using Write = std::function<void(int fd, std::string_view text)>;

  struct Source {
    std::string prefix;
    int fd = 1;
    bool terminal = false;

    std::string line;  // the unfinished one
    size_t shown = 0;  // how much of it is on display, or was when it gave way
    bool redrawn = false;
    bool returned = false;  // the last byte was a carriage return
  };

  explicit Console(Write write) : write_(std::move(write)) {}

  Source& add_source(std::string prefix, int fd, bool terminal);
  void feed(Source& source, std::string_view text);
  void end(Source& source);

  // Call when output has paused. On a terminal an unfinished line may be a prompt, so it is shown.
  void show_prompt();

  // The same for the line that was last left unfinished, in any kind of stream, and in place of a progress
  // bar.
  void show_latest_prompt();

 private:
  void show_unfinished(Source& source, std::string& out);
  void show(Source& source, std::string& out);
  void finish_line(Source& source, std::string& out);

  Write write_;
  std::deque<Source> sources_;
  Source* open_ = nullptr;  // whose unfinished line the cursor is on
  Source* latest_prompt_ = nullptr;
};

}  // namespace gradkeel
