#include "trainer/launcher/output.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

#include <array>
#include <cstdlib>

#include "common/text/printable.h"
#include "common/text/text.h"

namespace gradkeel {
namespace {

// Replaces the pipe's ends with a pseudo-terminal's, narrower than `like` by the prefix, if one can be had.
void upgrade_to_terminal(Pipe& pipe, int like, size_t prefix_width) {
  constexpr int kFlags = O_RDWR | O_NOCTTY | O_CLOEXEC;
  Fd controller(::posix_openpt(kFlags));
  std::array<char, 64> path{};
  if (!controller || ::unlockpt(controller.get()) != 0 ||
      ::ptsname_r(controller.get(), path.data(), path.size()) != 0)
    return;
  Fd follower(::open(path.data(), kFlags));
  termios modes{};
  if (!follower || ::tcgetattr(follower.get(), &modes) != 0) return;
  ::cfmakeraw(&modes);
  ::tcsetattr(follower.get(), TCSANOW, &modes);
  if (winsize size{}; ::ioctl(like, TIOCGWINSZ, &size) == 0 && size.ws_col > 2 * prefix_width) {
    size.ws_col = static_cast<unsigned short>(size.ws_col - prefix_width);
    ::ioctl(controller.get(), TIOCSWINSZ, &size);
  }
  pipe.read_end = std::move(controller);
  pipe.write_end = std::move(follower);
}

}  // namespace

Output::Output()
    : console_([this](int fd, std::string_view text) { pending_.add(fd, text); }),
      own_(console_.add_source("gradkeel: ", STDERR_FILENO, false)) {}

Fd Output::open(const std::string& name, int fd) {
  const std::string prefix = cat('[', name, "] ");
  const bool terminal = ::isatty(fd) != 0;
  Pipe pipe;
  if (terminal) upgrade_to_terminal(pipe, fd, prefix.size());
  ::fcntl(pipe.read_end.get(), F_SETFL, O_NONBLOCK);
  Console::Source*& source = sources_[{name, fd}];
  if (source == nullptr) source = &console_.add_source(prefix, fd, terminal);
  streams_.push_back({std::move(pipe.read_end), source, &(tails_[name] = {}), name});
  return std::move(pipe.write_end);
}

void Output::add_to_poll(std::vector<pollfd>& entries) const {
  pending_.add_to_poll(entries);
  if (pending_.full()) return;
  for (const Stream& stream : streams_) entries.push_back({stream.from.get(), POLLIN, 0});
}

void Output::forward_ready() {
  pending_.write_some();
  if (!pending_.full()) read_streams();
}

bool Output::read_streams() {
  bool any = false;
  std::array<char, 65536> buffer;  // NOLINT(*-member-init): written before it is read
  streams_.remove_if([&](const Stream& stream) {
    const ssize_t size = ::read(stream.from.get(), buffer.data(), buffer.size());
    if (size < 0 && (errno == EAGAIN || errno == EINTR)) return false;
    any = true;
    if (observer_ != nullptr)
      observer_->on_output(stream.name, stream.source->fd,
                           {buffer.data(), static_cast<size_t>(std::max<ssize_t>(size, 0))});
    if (size > 0) {
      const std::string_view text(buffer.data(), size);
      console_.feed(*stream.source, text);
      stream.tail->feed(text);
      bytes_read_ += text.size();
    } else {
      console_.end(*stream.source);
    }
    return size <= 0;
  });
  return any;
}

void Output::finish() {
  while (read_streams()) {
  }
  for (const Stream& stream : streams_) console_.end(*stream.source);
}

std::string Output::last_lines(const std::string& name) {
  // A terminal gives 4 KiB at a time. Other children may never pause.
  for (int reads = 0; reads < 20 && read_streams(); ++reads) {
  }
  return tails_[name].lines();
}

void Output::report(const std::string& line) {
  const std::string text = printable(line) + '\n';
  if (observer_ != nullptr) observer_->on_output(kLauncherName, STDERR_FILENO, text);
  console_.feed(own_, text);
}

}  // namespace gradkeel
