#include "common/crypto/tls_session.h"

#include <openssl/err.h>
#include <openssl/ssl.h>

#include <algorithm>
#include <array>
#include <utility>

#include "common/error/error.h"
#include "common/text/text.h"

namespace gradkeel::crypto {
namespace {

// The one cipher suite, by its name and by its number.
constexpr const char* kSuite = "TLS_AES_128_GCM_SHA256";
constexpr std::array<unsigned char, 2> kSuiteNumber{0x13, 0x01};

// TLS has the client name its key. A session has only one, so the name says nothing.
constexpr std::array<unsigned char, 8> kKeyName{'g', 'r', 'a', 'd', 'k', 'e', 'e', 'l'};

[[noreturn]] void throw_openssl_error(const char* what) {
  const char* reason = ERR_reason_error_string(ERR_get_error());
  ERR_clear_error();
  throw Error(cat(what, ": ", reason != nullptr ? reason : "OpenSSL gives no reason"));
}

void require_of_openssl(bool has_succeeded) {
  if (!has_succeeded) throw_openssl_error("cannot set up TLS");
}

// These come after the machine's openssl.cnf, so that file cannot weaken them.
SSL_CTX* make_tls_context() {
  std::unique_ptr<SSL_CTX, decltype(&SSL_CTX_free)> context(SSL_CTX_new(TLS_method()), SSL_CTX_free);
  require_of_openssl(context && SSL_CTX_set_min_proto_version(context.get(), TLS1_3_VERSION) == 1 &&
                     SSL_CTX_set_max_proto_version(context.get(), TLS1_3_VERSION) == 1 &&
                     SSL_CTX_set_ciphersuites(context.get(), kSuite) == 1 &&
                     SSL_CTX_set_num_tickets(context.get(), 0) == 1);
  SSL_CTX_set_session_cache_mode(context.get(), SSL_SESS_CACHE_OFF);
  SSL_CTX_clear_options(context.get(), SSL_OP_ALLOW_NO_DHE_KEX | SSL_OP_ENABLE_MIDDLEBOX_COMPAT);
  return context.release();
}

}  // namespace

struct TlsSession::Callbacks {
  static int read(BIO* bio, char* into, size_t size, size_t* count) {
    Bytes& incoming = static_cast<TlsSession*>(BIO_get_data(bio))->incoming_;
    *count = std::min(size, incoming.size());
    BIO_clear_retry_flags(bio);
    if (*count == 0) {
      BIO_set_retry_read(bio);
      return 0;
    }
    std::copy_n(incoming.data(), *count, reinterpret_cast<std::byte*>(into));
    incoming = incoming.subspan(*count);
    return 1;
  }

  static int write(BIO* bio, const char* bytes, size_t size, size_t* count) {
    static_cast<TlsSession*>(BIO_get_data(bio))->outgoing_.append(bytes, size);
    *count = size;
    return 1;
  }

  static long control(BIO* /*bio*/, int command, long /*number*/, void* /*pointer*/) {
    return command == BIO_CTRL_FLUSH ? 1 : 0;
  }

  static BIO_METHOD* make_bio_method() {
    BIO_METHOD* method = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "TlsSession");
    require_of_openssl(method != nullptr && BIO_meth_set_read_ex(method, read) == 1 &&
                       BIO_meth_set_write_ex(method, write) == 1 && BIO_meth_set_ctrl(method, control) == 1);
    return method;
  }

  // The server's. OpenSSL takes a pre-shared key in the form of a session, which it then owns.
  static int find_key(SSL* ssl, const unsigned char* /*name*/, size_t /*name_size*/, SSL_SESSION** found) {
    const std::string& key = static_cast<TlsSession*>(BIO_get_data(SSL_get_rbio(ssl)))->key_;
    const auto* key_bytes = reinterpret_cast<const unsigned char*>(key.data());
    std::unique_ptr<SSL_SESSION, decltype(&SSL_SESSION_free)> session(SSL_SESSION_new(), SSL_SESSION_free);
    if (!session || SSL_SESSION_set1_master_key(session.get(), key_bytes, key.size()) != 1 ||
        SSL_SESSION_set_cipher(session.get(), SSL_CIPHER_find(ssl, kSuiteNumber.data())) != 1 ||
        SSL_SESSION_set_protocol_version(session.get(), TLS1_3_VERSION) != 1) {
      return 0;
    }
    *found = session.release();
    return 1;
  }

  // The client's.
  static int offer_key(SSL* ssl, const EVP_MD* /*digest*/, const unsigned char** name, size_t* name_size,
                       SSL_SESSION** offered) {
    *name = kKeyName.data();
    *name_size = kKeyName.size();
    return find_key(ssl, *name, *name_size, offered);
  }
};

TlsSession::TlsSession(Role role, std::string key, uint64_t records_per_key)
    : key_(std::move(key)), records_per_key_(records_per_key), ssl_(nullptr, SSL_free) {
  // Never freed, since another thread may use them until the process ends.
  static SSL_CTX* const kContext = make_tls_context();
  static const BIO_METHOD* const kBioMethod = Callbacks::make_bio_method();

  ssl_.reset(SSL_new(kContext));
  require_of_openssl(ssl_ != nullptr);
  BIO* bio = BIO_new(kBioMethod);
  require_of_openssl(bio != nullptr);
  BIO_set_data(bio, this);
  BIO_set_init(bio, 1);
  SSL_set_bio(ssl_.get(), bio, bio);
  if (role == Role::kServer) {
    SSL_set_psk_find_session_callback(ssl_.get(), Callbacks::find_key);
    SSL_set_accept_state(ssl_.get());
  } else {
    SSL_set_psk_use_session_callback(ssl_.get(), Callbacks::offer_key);
    // No authority is trusted, so this refuses a server that shows a certificate in place of using the key.
    SSL_set_verify(ssl_.get(), SSL_VERIFY_PEER, nullptr);
    SSL_set_connect_state(ssl_.get());
  }
}

TlsSession::~TlsSession() = default;

void TlsSession::throw_if_failed(int result, const char* what) const {
  if (SSL_get_error(ssl_.get(), result) != SSL_ERROR_WANT_READ) throw_openssl_error(what);
}

bool TlsSession::shake_hands(Bytes& incoming) {
  ERR_clear_error();
  incoming_ = incoming;
  const int result = SSL_do_handshake(ssl_.get());
  incoming = std::exchange(incoming_, {});
  if (result != 1) throw_if_failed(result, "the TLS handshake has failed");
  return result == 1;
}

size_t TlsSession::decrypt(Bytes& incoming, std::span<std::byte> into) {
  ERR_clear_error();
  incoming_ = incoming;
  size_t done = 0;
  for (size_t count = 0; done < into.size(); done += count) {
    if (SSL_read_ex(ssl_.get(), into.data() + done, into.size() - done, &count) == 1) continue;
    throw_if_failed(0, "its encrypted data has been damaged or changed on the way");
    break;
  }
  incoming = std::exchange(incoming_, {});
  return done;
}

bool TlsSession::has_plain_text() const { return SSL_pending(ssl_.get()) > 0; }

void TlsSession::encrypt(Bytes plain_text) {
  if (plain_text.empty()) return;
  ERR_clear_error();
  // Each end changes only the key that it writes with, so reading never has to write an answer.
  if (records_under_key_ >= records_per_key_) {
    if (SSL_key_update(ssl_.get(), SSL_KEY_UPDATE_NOT_REQUESTED) != 1)
      throw_openssl_error("cannot change the TLS key");
    records_under_key_ = 0;
  }
  size_t count = 0;
  if (SSL_write_ex(ssl_.get(), plain_text.data(), plain_text.size(), &count) != 1)
    throw_openssl_error("cannot encrypt");
  records_under_key_ += (count + kRecordBytes - 1) / kRecordBytes;
}

void TlsSession::take_outgoing(std::string& into) {
  into.clear();
  into.swap(outgoing_);
}

}  // namespace gradkeel::crypto
