#pragma once

#include "cli/top/screen.h"

namespace gradkeel::top {

// Standard output as a screen. While it exists keys come singly and unechoed; a signal that ends the
// process restores that too. The last frame stays, so that it can be read and copied.
class Terminal {
 public:
  Terminal();
  ~Terminal();
  Terminal(const Terminal&) = delete;
  Terminal& operator=(const Terminal&) = delete;

  static bool is_output();
  static Room room();

  // What replaces the screen's contents with these lines.
  std::string frame(const std::vector<std::string>& lines);

  // True if q was pressed before the deadline.
  bool wait_for_quit(Deadline deadline) const;

 private:
  bool reads_keys_ = false;
  bool has_drawn_ = false;
};

}  // namespace gradkeel::top
