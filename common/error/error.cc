#include "common/error/error.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <system_error>

#include "common/error/limit_behind.h"
#include "common/text/printable.h"

namespace gradkeel {
namespace {

// The next file that is opened would take a closed stream's number, and a stream that is open only for
// reading never becomes ready for a write. Each becomes /dev/null, for reading: input is then empty, and a
// write fails at once.
void replace_unusable_streams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    const int flags = ::fcntl(stream, F_GETFL);
    if (flags >= 0 && (stream == STDIN_FILENO || (flags & O_ACCMODE) != O_RDONLY)) continue;
    ::close(stream);
    ::open("/dev/null", O_RDONLY);  // the lowest free number is the stream's
  }
}

}  // namespace

std::string errno_text() {
  const int error = errno;
  return std::generic_category().message(error) + limit_behind(error);
}

void throw_errno(std::string_view what) {
  const std::string cause = errno_text();
  throw Error(std::string(what) + ": " + cause);
}

int run_main(std::string_view program, const std::function<int()>& body) noexcept {
  // The calls that would raise these signals fail instead, and their errors can be reported.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  replace_unusable_streams();
  try {
    return body();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%.*s: %s\n", static_cast<int>(program.size()), program.data(),
                 printable(error.what()).c_str());
    return dynamic_cast<const InvalidInput*>(&error) != nullptr ? 2 : 1;
  }
}

}  // namespace gradkeel
