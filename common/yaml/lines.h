#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace gradkeel {

// UTF-8 with no byte-order mark, whose every line ends in \n. A byte-order mark may announce UTF-16.
// Throws Mistake.
std::string with_plain_lines(std::string_view bytes);

// What can be told of a YAML text from its lines alone. They count from 1. Its checks throw Mistake.
class Lines {
 public:
  // The text has plain lines, and outlives this.
  explicit Lines(std::string_view text);

  int count() const { return static_cast<int>(lines_.size()); }
  std::string_view operator[](int line) const;

  // Refuses the letters and separators that kubectl refuses, or that mean to it what nobody expects.
  void check_letters() const;

  void check_no_tab_indents(int first, int last) const;

  // Throws the likely cause of a parser's complaint about a line in that range, if there is one.
  void blame(int first, int last) const;

 private:
  std::vector<std::string_view> lines_;
};

}  // namespace gradkeel
