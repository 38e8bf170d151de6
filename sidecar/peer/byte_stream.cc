#include "sidecar/peer/byte_stream.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <climits>
#include <utility>

#include "common/error/error.h"

namespace gradkeel {

bool ByteStream::fill(std::span<std::byte> into, size_t& done) {
  while (done < into.size()) {
    const size_t count = read_some(into.subspan(done));
    if (count == 0) return false;
    done += count;
  }
  return true;
}

size_t SocketStream::read_some(std::span<std::byte> into) {
  while (true) {
    const ssize_t count = ::recv(socket_.get(), into.data(), into.size(), MSG_DONTWAIT);
    if (count > 0) return count;
    if (count == 0) throw Error("the connection was closed");
    if (errno == EAGAIN) return 0;
    if (errno != EINTR) throw Error(errno_text());
  }
}

size_t SocketStream::write_some(std::span<const Bytes> parts) {
  std::array<iovec, IOV_MAX> pieces;  // NOLINT(*-member-init): written before it is read
  const size_t count = std::min(parts.size(), pieces.size());
  for (size_t i = 0; i < count; ++i) pieces[i] = {const_cast<std::byte*>(parts[i].data()), parts[i].size()};
  const msghdr message{.msg_iov = pieces.data(), .msg_iovlen = count};
  const ssize_t written = ::sendmsg(socket_.get(), &message, MSG_NOSIGNAL | MSG_DONTWAIT);
  if (written >= 0) return written;
  if (errno == EAGAIN || errno == EINTR) return 0;
  throw Error(errno_text());
}

bool SocketStream::wait_readable(Deadline deadline) { return wait_ready(socket_.get(), POLLIN, deadline); }

bool SocketStream::wait_writable(Deadline deadline) { return wait_ready(socket_.get(), POLLOUT, deadline); }

// An old kernel never reports a mark that its window cannot reach, and the window may be as little as half
// of the buffer.
void SocketStream::set_low_water_mark(size_t bytes) {
  int mark = 1;
  if (bytes > 1) {
    int buffer = 0;
    socklen_t size = sizeof buffer;
    ::getsockopt(socket_.get(), SOL_SOCKET, SO_RCVBUF, &buffer, &size);
    mark = static_cast<int>(std::min<size_t>(bytes, std::max(1, buffer / 4)));
  }
  if (std::exchange(low_water_mark_, mark) != mark)
    ::setsockopt(socket_.get(), SOL_SOCKET, SO_RCVLOWAT, &mark, sizeof mark);
}

Clock::duration SocketStream::round_trip() const {
  tcp_info info{};
  socklen_t size = sizeof info;
  ::getsockopt(socket_.get(), IPPROTO_TCP, TCP_INFO, &info, &size);
  return std::chrono::microseconds(info.tcpi_min_rtt);
}

void SocketStream::shut_down_writing() { ::shutdown(socket_.get(), SHUT_WR); }

void SocketStream::shut_down() { ::shutdown(socket_.get(), SHUT_RDWR); }

}  // namespace gradkeel
