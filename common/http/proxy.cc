#include "common/http/proxy.h"

#include <arpa/inet.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>

#include "common/error/error.h"
#include "common/os/process.h"
#include "common/text/text.h"

namespace gradkeel::http {
namespace {

// An IPv4 address is held in its IPv6 form, ::ffff:a.b.c.d.
using IpAddress = std::array<uint8_t, 16>;
constexpr int kIpBits = 128;
constexpr int kBitsBeforeIpv4 = 96;

std::string lower_case(std::string_view text) {
  std::string lower;
  for (const unsigned char letter : text) lower += static_cast<char>(std::tolower(letter));
  return lower;
}

std::optional<IpAddress> parse_ip(const std::string& text) {
  IpAddress address{};
  const std::string as_ipv6 = text.find(':') == std::string::npos ? "::ffff:" + text : text;
  return ::inet_pton(AF_INET6, as_ipv6.c_str(), address.data()) == 1 ? std::optional(address) : std::nullopt;
}

// `range` is "10.0.0.0/8" or "fd00::/8". A malformed one holds nothing.
bool is_in_range(const IpAddress& address, const std::string& range) {
  const size_t slash = range.find('/');
  const std::optional<IpAddress> first = parse_ip(range.substr(0, slash));
  const int64_t length = parse_integer(range.substr(slash + 1)).value_or(-1);
  if (!first || length < 0 || length > kIpBits) return false;
  const int64_t bits = length + (range.find(':') == std::string::npos ? kBitsBeforeIpv4 : 0);
  if (bits > kIpBits) return false;
  for (int64_t bit = 0; bit < bits; ++bit) {
    if (((address.at(bit / 8) ^ first->at(bit / 8)) & (0x80 >> (bit % 8))) != 0) return false;
  }
  return true;
}

bool matches_entry(const Address& server, const std::string& entry) {
  if (entry == "*") return true;
  const std::optional<IpAddress> ip = parse_ip(server.host);
  if (entry.find('/') != std::string::npos) return ip && is_in_range(*ip, entry);
  Address named;
  try {
    named = Address::parse(entry, server.port);
  } catch (const InvalidInput&) {
    return false;  // other programs read the variable too, and may know other forms
  }
  if (named.port != server.port) return false;
  if (ip) return ip == parse_ip(named.host);
  const std::string host = lower_case(server.host);
  const std::string domain = named.host.starts_with("*.") ? named.host.substr(1) : named.host;
  return domain.starts_with('.') ? host.ends_with(domain) : host == domain || host.ends_with('.' + domain);
}

std::string percent_decoded(std::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    uint8_t byte = 0;
    const bool is_escape = text[i] == '%' && i + 2 < text.size() &&
                           std::from_chars(&text[i + 1], &text[i + 2] + 1, byte, 16).ptr == &text[i + 2] + 1;
    decoded += is_escape ? static_cast<char>(byte) : text[i];
    if (is_escape) i += 2;
  }
  return decoded;
}

// The variable, or else the one with its name in lower case. An empty one counts as absent.
std::string variable_in_either_case(const std::string& name) {
  const std::string upper = get_env(name.c_str()).value_or("");
  return upper.empty() ? get_env(lower_case(name).c_str()).value_or("") : upper;
}

}  // namespace

Proxy parse_proxy(std::string_view url, std::string_view source) {
  if (const size_t end = url.find("://"); end != std::string_view::npos) {
    if (const std::string scheme = lower_case(url.substr(0, end)); scheme != "http")
      throw InvalidInput(cat(source, ": gradkeel supports only an http:// proxy, not ", scheme, "://"));
    url.remove_prefix(end + 3);
  }
  Proxy proxy;
  if (const size_t end = url.rfind('@'); end != std::string_view::npos) {
    const size_t colon = std::min(url.find(':'), end);
    proxy.user = percent_decoded(url.substr(0, colon));
    if (colon < end) proxy.password = percent_decoded(url.substr(colon + 1, end - colon - 1));
    url.remove_prefix(end + 1);
  }
  try {
    proxy.address = Address::parse(url.substr(0, url.find('/')), 80);
  } catch (const InvalidInput&) {
    throw InvalidInput(cat(source, ": is not a proxy's URL, such as http://proxy.example.com:3128"));
  }
  return proxy;
}

bool bypasses_proxy(const Address& server, std::string_view no_proxy) {
  return server.host == "localhost" ||
         std::ranges::any_of(
             split(cat("127.0.0.0/8,::1,", lower_case(no_proxy)), ','),
             [&](const std::string& entry) { return matches_entry(server, std::string(trim(entry))); });
}

std::optional<Proxy> proxy_from_environment(std::string_view url) {
  const bool secure = url.starts_with("https://");
  if (!secure && !url.starts_with("http://")) return std::nullopt;
  const std::string name = secure ? "HTTPS_PROXY" : "HTTP_PROXY";
  const std::string proxy = variable_in_either_case(name);
  url.remove_prefix(url.find("//") + 2);
  const Address server = Address::parse(url.substr(0, url.find('/')), secure ? 443 : 80);
  if (proxy.empty() || bypasses_proxy(server, variable_in_either_case("NO_PROXY"))) return std::nullopt;
  return parse_proxy(proxy, name);
}

}  // namespace gradkeel::http
