#include "cli/commands/output.h"

#include <unistd.h>

#include <iostream>

#include "common/error/error.h"
#include "common/os/fd.h"
#include "common/text/printable.h"
#include "common/text/text.h"

namespace gradkeel::cli {

bool print(std::string_view text) {
  if (write_all(STDOUT_FILENO, text)) return true;
  if (errno != EPIPE) throw_errno("cannot write the output");
  return false;
}

void warn(const std::vector<std::string>& warnings) {
  for (const std::string& warning : warnings)
    std::cerr << cat("gradkeel: warning: ", printable(warning), '\n');
}

}  // namespace gradkeel::cli
