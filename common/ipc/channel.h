// One end of a connection to a sidecar's Unix socket, which carries the messages of messages.h.
//
// The client, the launcher and the sidecar use it. Any number of threads may send while one receives.
// Messages arrive whole and in order, each with at most one descriptor.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "common/ipc/messages.h"
#include "common/os/fd.h"

namespace gradkeel {

// A Unix socket of that type, such as SOCK_STREAM, to which any user who can reach its folder may connect.
Fd listen_unix(const std::string& path, int type);

class Channel {
 public:
  explicit Channel(Fd socket) : socket_(std::move(socket)) {}

  static Fd listen(const std::string& path);

  // Throws Error if no sidecar listens there.
  static Channel connect(const std::string& path);

  // False if the other end has gone or, with `wait` off, has no room yet. Long text is cut short.
  bool send(MessageType type, std::string_view body, int attachment = -1, bool wait = true) const;

  // Blocks. Empty once the other end has gone.
  std::optional<Message> receive() const;

  // Ends the connection, and with it a receive() in another thread.
  void shut_down() const;

  int fd() const { return socket_.get(); }

 private:
  Fd socket_;
};

struct SidecarConnection {
  Channel channel;
  Welcome welcome;
  Fd region;
};

// Connects and says hello. Throws with the sidecar's reason if it refuses.
SidecarConnection join_sidecar(const std::string& path, const Hello& hello, int attachment = -1);

}  // namespace gradkeel
