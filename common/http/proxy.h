// Which HTTP proxy a URL is reached through, by the rules of Go's net/http, and so of kubectl. Only the
// Kubernetes client asks: an http::Client that is given no Proxy connects directly. For any thread.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "common/os/net.h"

namespace gradkeel::http {

struct Proxy {
  Address address;
  std::string user;  // empty: it is given no credentials
  std::string password;
};

// [http://][USER:PASSWORD@]HOST[:PORT]. Throws InvalidInput, which names `source` and never the password.
Proxy parse_proxy(std::string_view url, std::string_view source);

// Whether the server is on loopback, or matches an entry of `no_proxy`, which is written as NO_PROXY is.
bool bypasses_proxy(const Address& server, std::string_view no_proxy);

// From HTTPS_PROXY or HTTP_PROXY, as the URL's scheme says, and NO_PROXY. Throws InvalidInput.
std::optional<Proxy> proxy_from_environment(std::string_view url);

}  // namespace gradkeel::http
