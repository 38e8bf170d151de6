// An HTTP client and server. It wraps httplib.h, which is slow to compile, so that only one file includes it.
//
// The operator and the command call the Kubernetes API and scrape metrics with the client. The operator and
// the sidecar serve metrics with the server. One thread at a time may send on a Client. A Server calls its
// handlers on its own threads, possibly several at once.
#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "common/http/proxy.h"

namespace gradkeel::http {

struct Tls {
  std::string ca_pem;  // the only authorities trusted; empty: the system's
  std::string certificate_pem;
  std::string key_pem;
  std::string server_name;  // empty: the URL's host
  bool verify = true;

  bool operator==(const Tls&) const = default;
};

struct Request {
  std::string method = "GET";
  std::string target;  // path and query, already encoded
  std::map<std::string, std::string> headers;
  std::string body;
  std::chrono::seconds read_timeout{30};
  // If set, takes the body of a 200 response as it arrives. False ends the request.
  std::function<bool(std::string_view)> on_data;
};

struct Response {
  int status = 200;
  std::string body;
  std::string content_type = "text/plain";
  std::string retry_after;
};

std::string encode_query_value(std::string_view text);

// One kept-alive connection, which carries one request at a time.
class Client {
 public:
  Client(const std::string& url, const Tls& tls, const std::optional<Proxy>& proxy = std::nullopt);
  ~Client();

  // Throws Error if no response came.
  Response send(const Request& request);

  // Ends the request in flight, from any thread. It has no effect on one that has yet to start.
  void interrupt();

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

// Serves GET requests on threads of its own until it is destroyed.
class Server {
 public:
  using Routes = std::map<std::string, std::function<Response()>>;

  // An empty host is every address, and port 0 is a free one.
  Server(const std::string& host, int port, const Routes& routes);
  ~Server();

  int port() const;

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace gradkeel::http
