#include "core/records.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>

#include "core/machine.h"

namespace gpusim {

void record(std::string_view kind, std::string_view fields) {
  const std::string folder = environment("GPU_SIM_DIR");
  if (folder.empty() || ::access(folder.c_str(), F_OK) != 0) return;
  const std::string line =
      cat("kind=", kind, "\tpid=", ::getpid(), "\tprogram=", program_invocation_short_name,
          "\trank=", environment("RANK"), '\t', fields, '\n');
  gradkeel::write_all(open_shared(folder + "/records", O_APPEND).get(), line);
}

void report_misuse(std::string_view function, std::string_view why) {
  print_line(cat(function, ": ", why));
  record("misuse", cat("function=", function, "\twhy=", why));
}

void print_line(std::string_view text) { gradkeel::write_all(STDERR_FILENO, cat("gpu-sim: ", text, '\n')); }

}  // namespace gpusim
