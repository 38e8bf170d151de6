#include "cli/output.h"

#include <unistd.h>

#include <algorithm>
#include <iostream>

#include "common/error.h"
#include "common/fd.h"
#include "common/text.h"

namespace gradkeel::cli {

bool print(std::string_view text) {
  if (write_all(STDOUT_FILENO, text)) return true;
  if (errno != EPIPE) throw_errno("cannot write the output");
  return false;
}

void warn(const std::vector<std::string>& warnings) {
  for (const std::string& warning : warnings) std::cerr << cat("gradkeel: warning: ", warning, '\n');
}

std::string align(const std::vector<Row>& rows) {
  std::vector<size_t> widths(rows.front().size());
  for (const Row& row : rows) {
    for (size_t column = 0; column < row.size(); ++column)
      widths[column] = std::max(widths[column], row[column].size());
  }
  std::string text;
  for (const Row& row : rows) {
    for (size_t column = 0; column + 1 < row.size(); ++column)
      text += row[column] + std::string(widths[column] + 2 - row[column].size(), ' ');
    text += row.back() + '\n';
  }
  return text;
}

}  // namespace gradkeel::cli
