// ClientSocket: the Unix socket on which a pod's ranks and its exit program reach their snapshots.
//
// One thread accepts clients, and each client has a thread that reads its lines and writes the replies. So a
// client that waits, or does not read, holds up only itself. The number of clients and the length of a line
// are bounded.
#pragma once

#include "sidecar/snapshot/requests.h"

namespace gradkeel::snapshot {

inline constexpr size_t kLongestRequest = size_t{128} << 10;  // JSON may write each byte of a note as six

class ClientSocket {
 public:
  // Throws Error if it cannot listen at the config's path.
  explicit ClientSocket(const RequestContext& context);

 private:
  void accept_clients(const std::stop_token& stop);
  void serve(const Fd& socket, const std::stop_token& stop) const;

  const RequestContext context_;
  const Fd listener_;
  ThreadSet clients_;
  std::jthread acceptor_;
};

}  // namespace gradkeel::snapshot
