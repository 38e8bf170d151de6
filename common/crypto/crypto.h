// The few cryptographic operations that gradkeel needs, on top of OpenSSL.
//
// The operator and `gradkeel run` make a job's secret with it, and sidecars prove to one another that they
// know that secret. Any thread may call these functions.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace gradkeel::crypto {

std::string random_bytes(size_t count);

// 256 random bits, as text.
std::string new_secret();

std::string hmac_sha256(std::string_view key, std::string_view message);
bool equal_in_constant_time(std::string_view a, std::string_view b);
std::string base64_encode(std::string_view bytes);
std::optional<std::string> base64_decode(std::string_view text);

}  // namespace gradkeel::crypto
