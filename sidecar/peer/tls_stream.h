// TlsStream: the ByteStream of a job with `encryption: tls`, which encrypts what crosses a TCP socket.
//
// listener.cc makes it, and calls shake_hands() before anything else. From then on one thread may read while
// one other writes. They take turns at the TlsSession, and neither holds it during a system call.
//
// A buffer between the caller and the socket could hide bytes from poll(), or from the other side. So:
// - The last byte of what has been read is left in the socket, for as long as there is more to decrypt here.
// - Bytes count as written only once the socket has taken the whole of their records.
//
// The stream ends as a plain one does, with no TLS alert. Someone on the way can cut it short, but the frames
// have lengths and end with a goodbye, so that is taken for a lost connection.
#pragma once

#include <mutex>

#include "common/crypto/tls_session.h"
#include "sidecar/peer/byte_stream.h"

namespace gradkeel {

class TlsStream final : public ByteStream {
 public:
  // `socket` is a SocketStream. The rest is for the TlsSession.
  TlsStream(std::unique_ptr<ByteStream> socket, crypto::TlsSession::Role role, std::string key,
            uint64_t records_per_key = crypto::TlsSession::kRecordsPerKey);

  // Never blocks. Until it returns true, call it again once the stream is readable. Throws Error.
  bool shake_hands();

  size_t read_some(std::span<std::byte> into) override;
  size_t write_some(std::span<const Bytes> parts) override;
  bool wait_readable(Deadline deadline) override { return socket_->wait_readable(deadline); }
  bool wait_writable(Deadline deadline) override { return socket_->wait_writable(deadline); }
  int poll_fd() const override { return socket_->poll_fd(); }
  void set_low_water_mark(size_t bytes) override;
  void shut_down_writing() override { socket_->shut_down_writing(); }
  void shut_down() override { socket_->shut_down(); }
  Address remote() const override { return socket_->remote(); }
  Clock::duration round_trip() const override { return socket_->round_trip(); }

 private:
  // Copies what has come into `incoming_`, and leaves it in the socket. False if nothing has.
  bool peek();

  // Drops those bytes from the socket, but for the last if `keeps_one`.
  void drop_peeked(bool keeps_one);

  size_t decrypt(std::span<std::byte> into);

  // Encrypts the start of the parts into `outgoing_`, and returns how much that is.
  size_t encrypt(std::span<const Bytes> parts);

  // True once the socket has taken all of `outgoing_`.
  bool send_outgoing();

  const std::unique_ptr<ByteStream> socket_;
  std::mutex session_mutex_;
  crypto::TlsSession session_;

  // The reader's. The two spans are ends of what was last peeked at.
  const Payload incoming_;
  std::span<std::byte> still_in_socket_;
  Bytes undecrypted_;
  bool has_more_ = false;  // that the caller can read with no more from the socket

  // The writer's.
  std::string outgoing_;
  size_t sent_ = 0;        // of `outgoing_`
  size_t unreported_ = 0;  // bytes that have been encrypted, and that write_some() has yet to count
};

}  // namespace gradkeel
