#include "trainer/launcher/final_progress.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>

#include "common/os/fd.h"
#include "common/worker/progress.h"

namespace gradkeel {

std::string ask_for_final_progress(const WorkerConfig& config) {
  const Deadline deadline = Clock::now() + 2s;
  sockaddr_un address{.sun_family = AF_UNIX};
  progress_socket_path(config.socket_path).copy(address.sun_path, sizeof address.sun_path - 1);
  const auto* const sidecar = reinterpret_cast<const sockaddr*>(&address);
  const Fd socket(::socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  // Bound to an address that has no path, a socket gets a name from the kernel, to which the answer can go.
  if (::bind(socket.get(), sidecar, sizeof address.sun_family) != 0 ||
      ::connect(socket.get(), sidecar, sizeof address) != 0 || !wait_ready(socket.get(), POLLOUT, deadline) ||
      ::send(socket.get(), "", 0, MSG_NOSIGNAL) != 0 || !wait_ready(socket.get(), POLLIN, deadline))
    return "";
  std::array<char, 1024> answer{};
  const auto size =
      static_cast<size_t>(std::max<ssize_t>(::recv(socket.get(), answer.data(), answer.size(), 0), 0));
  const std::optional<Progress> progress = read_progress({answer.data(), size});
  return progress ? final_progress_suffix(*progress) : "";
}

}  // namespace gradkeel
