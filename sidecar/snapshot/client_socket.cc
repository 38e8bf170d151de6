#include "sidecar/snapshot/client_socket.h"

#include <sys/socket.h>
#include <unistd.h>

#include <cstring>

#include "common/ipc/channel.h"
#include "common/log/log.h"
#include "common/os/thread.h"

namespace gradkeel::snapshot {
namespace {

// The descriptor goes with the first byte.
void send_reply(const Fd& socket, Reply reply) {
  reply.line += '\n';
  iovec left{reply.line.data(), reply.line.size()};
  msghdr message{.msg_iov = &left, .msg_iovlen = 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> attachment{};
  if (reply.buffer) {
    message.msg_control = attachment.data();
    message.msg_controllen = attachment.size();
    cmsghdr* const control = CMSG_FIRSTHDR(&message);
    control->cmsg_len = CMSG_LEN(sizeof(int));
    control->cmsg_level = SOL_SOCKET;
    control->cmsg_type = SCM_RIGHTS;
    const int file = reply.buffer->file().get();
    std::memcpy(CMSG_DATA(control), &file, sizeof file);
  }
  while (left.iov_len > 0) {
    const ssize_t sent = ::sendmsg(socket.get(), &message, MSG_NOSIGNAL);
    if (sent < 0 && errno == EINTR) continue;
    if (sent < 0) throw_errno("cannot reply to a client");
    left = {static_cast<char*>(left.iov_base) + sent, left.iov_len - sent};
    message = {.msg_iov = &left, .msg_iovlen = 1};
  }
}

}  // namespace

ClientSocket::ClientSocket(const RequestContext& context)
    : context_(context),
      listener_(listen_unix(context.config.socket_path, SOCK_STREAM)),
      acceptor_(start_thread("to accept clients for snapshots",
                             [this](const std::stop_token& stop) { accept_clients(stop); })) {}

void ClientSocket::accept_clients(const std::stop_token& stop) {
  const std::stop_callback wake(stop, [this] { ::shutdown(listener_.get(), SHUT_RDWR); });
  while (!stop.stop_requested()) {
    try {
      const auto socket =
          std::make_shared<Fd>(Fd::checked(::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC),
                                           "cannot accept a client for snapshots"));
      if (clients_.running() < context_.config.most_clients) {
        try {
          clients_.start([this, socket](const std::stop_token& ending) { serve(*socket, ending); });
        } catch (const ThreadError& error) {
          send_reply(*socket, error_reply(cat("the sidecar ", error.what())));
        }
      } else {
        send_reply(*socket, error_reply(cat("the sidecar has ", context_.config.most_clients,
                                            " clients for snapshots already, which is its limit")));
      }
    } catch (const std::exception& error) {
      if (sleep_for(stop, 1s)) log::warning(error.what());
    }
  }
}

// Of a line that is too long, nothing is kept but that fact, so that it too gets exactly one reply.
void ClientSocket::serve(const Fd& socket, const std::stop_token& stop) const {
  const std::stop_callback wake(stop, [&] { ::shutdown(socket.get(), SHUT_RDWR); });
  std::array<char, 4096> chunk{};
  std::string line;
  bool is_too_long = false;
  while (!stop.stop_requested()) {
    const ssize_t count = ::read(socket.get(), chunk.data(), chunk.size());
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return;
    for (const char byte : std::string_view(chunk.data(), count)) {
      if (byte != '\n') {
        is_too_long = line.size() == kLongestRequest;
        if (!is_too_long) line += byte;
        continue;
      }
      send_reply(socket, is_too_long ? error_reply(cat("a request about snapshots may have at most ",
                                                       kLongestRequest, " bytes"))
                                     : answer(line, context_, stop));
      line.clear();
      is_too_long = false;
    }
  }
}

}  // namespace gradkeel::snapshot
