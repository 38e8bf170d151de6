#include "sidecar/telemetry/progress_socket.h"

#include <sys/socket.h>
#include <sys/un.h>

#include "common/ipc/channel.h"
#include "common/os/thread.h"

namespace gradkeel {

ProgressSocket::ProgressSocket(const std::string& path, ProgressMetrics& metrics)
    : metrics_(metrics),
      socket_(listen_unix(path, SOCK_DGRAM)),
      thread_(start_thread("to read reports of progress",
                           [this](const std::stop_token& stop) { serve(stop); })) {}

void ProgressSocket::serve(const std::stop_token& stop) const {
  const std::stop_callback wake(stop, [this] { ::shutdown(socket_.get(), SHUT_RDWR); });
  while (!stop.stop_requested()) {
    ProgressReport report;
    sockaddr_un address{};
    auto* const sender = reinterpret_cast<sockaddr*>(&address);
    socklen_t length = sizeof address;
    const ssize_t size = ::recvfrom(socket_.get(), &report, sizeof report, 0, sender, &length);
    if (size == sizeof report) metrics_.record(report);
    if (size != 0 || length <= sizeof address.sun_family) continue;
    const std::optional<Progress> progress = metrics_.latest();
    const std::string document = progress ? to_document(*progress) : "{}";
    ::sendto(socket_.get(), document.data(), document.size(), MSG_DONTWAIT | MSG_NOSIGNAL, sender, length);
  }
}

}  // namespace gradkeel
