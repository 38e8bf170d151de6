#include "cli/output.h"

#include <unistd.h>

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

}  // namespace gradkeel::cli
