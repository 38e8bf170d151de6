// RestartLink: a connection between the coordinator and one member. It outlasts the attempts.
//
// One thread polls it and calls it. No call blocks. Both ends send heartbeats, so each notices within a
// bounded time that the other has been cut off or frozen.
#pragma once

#include <poll.h>

#include <optional>

#include "sidecar/peer/connection.h"
#include "sidecar/peer/listener.h"
#include "sidecar/peer/messages/restart_messages.h"

namespace gradkeel {

class RestartLink {
 public:
  static constexpr auto kHeartbeatPeriod = 1s;

  // The handshake's two sides, whatever their numbers as workers.
  static constexpr int kCoordinator = 0;
  static constexpr int kMember = 1;

  // For that `side` of a connection to the member with this name.
  static Credentials credentials(const std::string& secret, const LinkSettings& links,
                                 const std::string& job_id, const std::string& member, int side);

  RestartLink(std::unique_ptr<ByteStream> stream, std::chrono::seconds longest_silence);

  pollfd poll_entry() const;

  void send(const RestartMessage& message);

  // Sends what is queued, and returns the next message that has come, if any. Throws Error at the end.
  std::optional<RestartMessage> receive();

  // Call it every kHeartbeatPeriod. Throws Error if the other end has been silent for too long. Counting
  // calls, and not seconds, leaves out any time for which this process was stopped.
  void heartbeat();

 private:
  Connection connection_;
  const std::chrono::seconds longest_silence_;
  std::chrono::seconds silence_{0};
  bool is_flushed_ = true;
};

}  // namespace gradkeel
