#include "common/ipc/channel.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>

#include "common/ipc/refusal.h"
#include "common/text/text.h"

namespace gradkeel {
namespace {

constexpr size_t kMaxBody = 4096;
constexpr auto kAnswerTimeout = 30s;

struct alignas(cmsghdr) AttachmentBuffer {
  std::array<char, CMSG_SPACE(sizeof(int))> bytes{};
};

Fd open_socket(const std::string& path, int type, decltype(&::connect) attach, std::string_view verb) {
  sockaddr_un address{.sun_family = AF_UNIX};
  if (path.size() >= sizeof address.sun_path)
    throw InvalidInput(cat("the socket path ", path, " is too long"));
  path.copy(address.sun_path, path.size());
  Fd socket = Fd::checked(::socket(AF_UNIX, type | SOCK_CLOEXEC, 0), "cannot make a socket");
  if (attach(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    throw_errno(cat("cannot ", verb, ' ', path));
  }
  return socket;
}

}  // namespace

Fd listen_unix(const std::string& path, int type) {
  ::unlink(path.c_str());
  Fd socket = open_socket(path, type, bind, "listen on");
  // The trainer may be any user. It is the folder that keeps others out: a pod's volume, or mode 700.
  if (::chmod(path.c_str(), 0666) != 0 || (type != SOCK_DGRAM && ::listen(socket.get(), SOMAXCONN) != 0)) {
    throw_errno(cat("cannot listen on ", path));
  }
  return socket;
}

Fd Channel::listen(const std::string& path) { return listen_unix(path, SOCK_SEQPACKET); }

Channel Channel::connect(const std::string& path) {
  return Channel(open_socket(path, SOCK_SEQPACKET, ::connect, "reach the gradkeel sidecar at"));
}

bool Channel::send(MessageType type, std::string_view body, int attachment, bool wait) const {
  std::array<iovec, 2> parts{{{&type, 1}, {const_cast<char*>(body.data()), std::min(body.size(), kMaxBody)}}};
  msghdr header{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
  AttachmentBuffer buffer;
  if (attachment >= 0) {
    header.msg_control = buffer.bytes.data();
    header.msg_controllen = buffer.bytes.size();
    cmsghdr* control = CMSG_FIRSTHDR(&header);
    control->cmsg_len = CMSG_LEN(sizeof attachment);
    control->cmsg_level = SOL_SOCKET;
    control->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(control), &attachment, sizeof attachment);
  }
  while (::sendmsg(socket_.get(), &header, MSG_NOSIGNAL | (wait ? 0 : MSG_DONTWAIT)) < 0) {
    if (errno != EINTR) return false;
  }
  return true;
}

std::optional<Message> Channel::receive() const {
  Message message;
  std::array<char, kMaxBody> body;  // NOLINT(*-member-init): written before it is read
  std::array<iovec, 2> parts{{{&message.type, 1}, {body.data(), body.size()}}};
  AttachmentBuffer buffer;
  // Room for exactly one descriptor: the kernel closes any more.
  msghdr header{.msg_iov = parts.data(),
                .msg_iovlen = parts.size(),
                .msg_control = buffer.bytes.data(),
                .msg_controllen = CMSG_LEN(sizeof(int))};
  ssize_t size = 0;
  // A reset is reported once, ahead of the messages that the other end sent before it went.
  do {
    size = ::recvmsg(socket_.get(), &header, MSG_CMSG_CLOEXEC);
  } while (size < 0 && (errno == EINTR || errno == ECONNRESET));
  if (size <= 0) return std::nullopt;

  message.body.assign(body.data(), size - 1);
  if (const cmsghdr* control = CMSG_FIRSTHDR(&header);
      control != nullptr && control->cmsg_type == SCM_RIGHTS) {
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(control), sizeof fd);
    message.attachment = Fd(fd);
  }
  return message;
}

void Channel::shut_down() const { ::shutdown(socket_.get(), SHUT_RDWR); }

SidecarConnection join_sidecar(const std::string& path, const Hello& hello, int attachment) {
  Channel channel = Channel::connect(path);
  channel.send(MessageType::kHello, bytes_of(hello), attachment);
  std::optional<Message> answer;
  if (wait_ready(channel.fd(), POLLIN, Clock::now() + kAnswerTimeout)) answer = channel.receive();
  if (!answer) throw Error(cat("the gradkeel sidecar at ", path, " does not answer"));
  if (answer->type != MessageType::kWelcome) throw RefusedBySidecar(answer->body);
  return {std::move(channel), decode<Welcome>(answer->body), std::move(answer->attachment)};
}

}  // namespace gradkeel
