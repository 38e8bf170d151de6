// PartStream: one end of a connection that carries parts between two pods, as snapshot_messages.h describes.
//
// It belongs to one thread, and its calls block. Bytes go straight between the socket and a part's buffer.
// Every call throws Error if the stream breaks, or makes no progress for the time that it was given.
#pragma once

#include "sidecar/peer/connection.h"
#include "sidecar/peer/listener.h"
#include "sidecar/snapshot/part_store.h"

namespace gradkeel::snapshot {

// A sender hangs up once it has had nothing to send for this long, and a receiver after twice that.
inline constexpr auto kLongestIdle = 60s;

class PartStream {
 public:
  // The handshake's two sides, whatever their numbers as workers.
  static constexpr int kSender = 0;
  static constexpr int kReceiver = 1;

  // For that `side` of a connection to the member with this name.
  static Credentials credentials(const std::string& secret, const LinkSettings& links,
                                 const std::string& job_id, const std::string& member, int side);

  // Called before each read and write, and ten times a second during a wait. It throws to end the call.
  using Check = std::function<void()>;

  PartStream(std::unique_ptr<ByteStream> stream, Milliseconds longest_stall, std::stop_token stop);

  void send(const SnapshotMessage& message, const Check& check = [] {});
  void send_bytes(Bytes bytes, const Check& check);

  template <typename T>
  T receive(const Check& check = [] {}) {
    SnapshotMessage message = receive_any(check);
    if (auto* expected = std::get_if<T>(&message)) return std::move(*expected);
    throw Error("it sent a message out of turn");
  }

  // `check` runs with the buffer's lock held, which is kept for the read that follows.
  void receive_bytes(const HeldPart& into, const Check& check);

  // Whether a message has begun to come, or the other end has hung up.
  bool wait_readable(Deadline deadline) { return connection_.stream().wait_readable(deadline); }

  // Ends the connection, and with it any wait. Any thread may call this one.
  void shut_down() { connection_.stream().shut_down(); }

 private:
  SnapshotMessage receive_any(const Check& check);

  // Calls `move` until it has moved `total` bytes. It returns how many it has moved each time.
  void pump(size_t total, bool is_writing, const std::function<size_t(size_t done)>& move);

  Connection connection_;
  const Milliseconds longest_stall_;
  const std::stop_token stop_;
};

}  // namespace gradkeel::snapshot
