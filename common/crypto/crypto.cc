#include "common/crypto/crypto.h"

#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <sys/random.h>

#include <memory>

#include "common/error/error.h"
#include "common/text/text.h"

namespace gradkeel::crypto {
namespace {

const unsigned char* input(std::string_view text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}
unsigned char* output(std::string& text) { return reinterpret_cast<unsigned char*>(text.data()); }

}  // namespace

std::string random_bytes(size_t count) {
  std::string bytes(count, '\0');
  if (::getrandom(bytes.data(), count, 0) != static_cast<ssize_t>(count)) throw_errno("getrandom");
  return bytes;
}

std::string new_secret() { return to_hex(random_bytes(32)); }

std::string hmac_sha256(std::string_view key, std::string_view message) {
  std::string digest(32, '\0');
  if (HMAC(EVP_sha256(), input(key), static_cast<int>(key.size()), input(message), message.size(),
           output(digest), nullptr) == nullptr) {
    throw Error("OpenSSL cannot compute HMAC-SHA256");
  }
  return digest;
}

bool equal_in_constant_time(std::string_view a, std::string_view b) {
  return a.size() == b.size() && CRYPTO_memcmp(a.data(), b.data(), a.size()) == 0;
}

std::string base64_encode(std::string_view bytes) {
  std::string text((bytes.size() + 2) / 3 * 4 + 1, '\0');  // OpenSSL adds a zero
  text.resize(EVP_EncodeBlock(output(text), input(bytes), static_cast<int>(bytes.size())));
  return text;
}

std::optional<std::string> base64_decode(std::string_view text) {
  const std::unique_ptr<EVP_ENCODE_CTX, decltype(&EVP_ENCODE_CTX_free)> context(EVP_ENCODE_CTX_new(),
                                                                                EVP_ENCODE_CTX_free);
  std::string bytes(text.size() + 3, '\0');
  int body = 0;
  int tail = 0;
  EVP_DecodeInit(context.get());
  if (EVP_DecodeUpdate(context.get(), output(bytes), &body, input(text), static_cast<int>(text.size())) < 0 ||
      EVP_DecodeFinal(context.get(), output(bytes) + body, &tail) < 0) {
    return std::nullopt;
  }
  bytes.resize(body + tail);
  return bytes;
}

}  // namespace gradkeel::crypto
