// TlsSession: one end of a TLS 1.3 connection whose two ends hold the same key, and no certificate.
//
// It does no I/O. Its owner hands it the bytes that have come, and sends those that it makes. Both ends also
// exchange ephemeral keys, so whoever learns the shared key later cannot read a recorded connection. One
// thread at a time may call it. A call that throws Error leaves it unusable.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "common/text/payload.h"

struct ssl_st;

namespace gradkeel::crypto {

class TlsSession {
 public:
  enum class Role : uint8_t { kClient, kServer };

  // The most plain text that a record holds. None of a record can be decrypted until all of it has come.
  static constexpr size_t kRecordBytes = size_t{16} << 10;

  // OpenSSL never changes keys by itself, and AES-GCM is safe for about 2^24 records under one key.
  static constexpr uint64_t kRecordsPerKey = uint64_t{1} << 20;

  // `key` has 32 bytes that nobody else can guess.
  TlsSession(Role role, std::string key, uint64_t records_per_key = kRecordsPerKey);
  ~TlsSession();
  TlsSession(const TlsSession&) = delete;
  TlsSession& operator=(const TlsSession&) = delete;

  // These two drop what they use from the front of `incoming`, and use all of it before they ask for more.

  // True once the handshake is over. Throws Error unless the other end holds the key.
  bool shake_hands(Bytes& incoming);

  // Returns how much of `into` it has filled. Throws Error if a record is not as the other end made it.
  size_t decrypt(Bytes& incoming, std::span<std::byte> into);

  // Whether decrypt() has more to give without any more input.
  bool has_plain_text() const;

  void encrypt(Bytes plain_text);

  // Replaces `into` with all that is to be sent, and keeps its memory for the next bytes.
  void take_outgoing(std::string& into);

 private:
  struct Callbacks;  // that OpenSSL calls

  // For a call of OpenSSL that has not succeeded. Returns if it only needs more input.
  void throw_if_failed(int result, const char* what) const;

  const std::string key_;
  const uint64_t records_per_key_;
  uint64_t records_under_key_ = 0;
  Bytes incoming_;  // during a call
  std::string outgoing_;
  std::unique_ptr<ssl_st, void (*)(ssl_st*)> ssl_;
};

}  // namespace gradkeel::crypto
