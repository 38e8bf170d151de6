#include "sidecar/peer/tls_stream.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>

#include "common/error/error.h"

namespace gradkeel {
namespace {

using crypto::TlsSession;

// For one system call. It is many records, and still fits the processor's cache.
constexpr size_t kTlsBatchBytes = 8 * TlsSession::kRecordBytes;

}  // namespace

TlsStream::TlsStream(std::unique_ptr<ByteStream> socket, TlsSession::Role role, std::string key,
                     uint64_t records_per_key)
    : socket_(std::move(socket)),
      session_(role, std::move(key), records_per_key),
      incoming_(kTlsBatchBytes) {}

bool TlsStream::shake_hands() {
  peek();
  const bool is_over = session_.shake_hands(undecrypted_);
  has_more_ = !undecrypted_.empty();
  drop_peeked(has_more_);
  session_.take_outgoing(outgoing_);
  sent_ = 0;
  // A new socket has room for the handshake's few messages.
  if (!send_outgoing()) throw Error("it does not read the TLS handshake");
  return is_over;
}

bool TlsStream::peek() {
  drop_peeked(false);
  const ssize_t count = ::recv(poll_fd(), incoming_.data(), incoming_.size(), MSG_PEEK | MSG_DONTWAIT);
  if (count == 0) throw Error("the connection was closed");
  if (count < 0 && errno != EAGAIN && errno != EINTR) throw Error(errno_text());
  still_in_socket_ = {incoming_.data(), static_cast<size_t>(std::max<ssize_t>(count, 0))};
  undecrypted_ = still_in_socket_;
  return count > 0;
}

// MSG_TRUNC saves copying them again. Only a broken socket refuses, which the next peek() finds out.
void TlsStream::drop_peeked(bool keeps_one) {
  const size_t kept = keeps_one ? 1 : 0;
  if (still_in_socket_.size() <= kept) return;
  [[maybe_unused]] const ssize_t dropped =
      ::recv(poll_fd(), still_in_socket_.data(), still_in_socket_.size() - kept, MSG_TRUNC | MSG_DONTWAIT);
  still_in_socket_ = still_in_socket_.last(kept);
}

size_t TlsStream::decrypt(std::span<std::byte> into) {
  const std::scoped_lock lock(session_mutex_);
  const size_t count = session_.decrypt(undecrypted_, into);
  has_more_ = !undecrypted_.empty() || session_.has_plain_text();
  return count;
}

size_t TlsStream::read_some(std::span<std::byte> into) {
  if (into.empty()) return 0;
  size_t count = has_more_ ? decrypt(into) : 0;
  while (count == 0 && peek()) count = decrypt(into);
  drop_peeked(has_more_);
  if (has_more_) socket_->set_low_water_mark(1);
  return count;
}

// The session may hold most of a record of those bytes already, and they will not come to the socket again.
void TlsStream::set_low_water_mark(size_t bytes) {
  const bool needs_many = !has_more_ && bytes > TlsSession::kRecordBytes;
  socket_->set_low_water_mark(needs_many ? bytes - TlsSession::kRecordBytes : 1);
}

size_t TlsStream::encrypt(std::span<const Bytes> parts) {
  const std::scoped_lock lock(session_mutex_);
  size_t taken = 0;
  for (const Bytes part : parts) {
    const size_t count = std::min(part.size(), kTlsBatchBytes - taken);
    session_.encrypt(part.first(count));
    taken += count;
  }
  session_.take_outgoing(outgoing_);
  sent_ = 0;
  return taken;
}

bool TlsStream::send_outgoing() {
  if (sent_ < outgoing_.size()) sent_ += socket_->write_some(std::array{as_bytes(outgoing_).subspan(sent_)});
  return sent_ == outgoing_.size();
}

// While some bytes are unreported, the caller offers those again, so they are not looked at.
size_t TlsStream::write_some(std::span<const Bytes> parts) {
  if (unreported_ == 0) unreported_ = encrypt(parts);
  if (!send_outgoing()) return 0;
  size_t offered = 0;
  for (const Bytes part : parts) offered += part.size();
  const size_t written = std::min(offered, unreported_);
  unreported_ -= written;
  return written;
}

}  // namespace gradkeel
