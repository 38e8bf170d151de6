#include "common/http/http.h"

#define CPPHTTPLIB_OPENSSL_SUPPORT
#define CPPHTTPLIB_EXPECT_100_THRESHOLD 0
#define CPPHTTPLIB_LISTEN_BACKLOG 128
#include <httplib.h>

#include "common/error/error.h"
#include "common/http/request_threads.h"
#include "common/os/net.h"
#include "common/os/thread.h"
#include "common/text/text.h"

namespace gradkeel::http {
namespace {

// Limits the body of a response other than 200, which does not pass through the caller's on_data.
constexpr size_t kLongestRefusal = 65536;

std::unique_ptr<httplib::ClientImpl> secure_client(const Address& address, const Tls& tls) {
  const std::string name = tls.server_name.empty() ? address.host : tls.server_name;
  const httplib::SSLClient::PemMemory pem{tls.certificate_pem.data(), tls.certificate_pem.size(),
                                          tls.key_pem.data(), tls.key_pem.size(), nullptr};
  auto client = tls.certificate_pem.empty() ? std::make_unique<httplib::SSLClient>(name, address.port)
                                            : std::make_unique<httplib::SSLClient>(name, address.port, pem);
  if (!client->is_valid()) throw InvalidInput("the client certificate or its key is not valid PEM");
  if (name != address.host) client->set_hostname_addr_map({{name, resolve(address.host)}});
  client->load_ca_cert_store(tls.ca_pem.data(), tls.ca_pem.size());
  client->enable_server_certificate_verification(tls.verify);
  return client;
}

}  // namespace

std::string encode_query_value(std::string_view text) {
  std::string out;
  for (const char letter : text) {
    const bool plain =
        std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '-' || letter == '.';
    out += plain ? cat(letter) : cat('%', to_hex({&letter, 1}));
  }
  return out;
}

struct Client::Impl {
  std::string url;  // and its proxy, for messages
  bool hides_proxy_password = false;
  std::string path_prefix;
  std::unique_ptr<httplib::ClientImpl> client;
};

Client::Client(const std::string& url, const Tls& tls, const std::optional<Proxy>& proxy)
    : impl_(std::make_unique<Impl>()) {
  const bool secure = url.starts_with("https://");
  if (!secure && !url.starts_with("http://")) throw InvalidInput(cat('"', url, "\" is not an http(s) URL"));
  const std::string rest = url.substr(url.find("//") + 2);
  const size_t slash = std::min(rest.find('/'), rest.size());
  const Address address = Address::parse(rest.substr(0, slash), secure ? 443 : 80);
  // httplib would ask the proxy for that name, and not for the server's.
  if (proxy && secure && !tls.server_name.empty() && tls.server_name != address.host) {
    throw InvalidInput(cat("gradkeel does not support tls-server-name through a proxy; add ", address.host,
                           " to NO_PROXY, or drop one of the two"));
  }
  impl_->url = proxy ? cat(url, " through the proxy ", proxy->address.to_string()) : url;
  impl_->path_prefix = rest.substr(slash);
  if (impl_->path_prefix.ends_with('/')) impl_->path_prefix.pop_back();
  impl_->client = secure ? secure_client(address, tls)
                         : std::make_unique<httplib::ClientImpl>(address.host, address.port);
  if (proxy) {
    impl_->client->set_proxy(proxy->address.host, proxy->address.port);
    impl_->client->set_proxy_basic_auth(proxy->user, proxy->password);
    impl_->hides_proxy_password = secure && !proxy->user.empty();
  }
  impl_->client->set_keep_alive(true);
  impl_->client->set_tcp_nodelay(true);
  impl_->client->set_path_encode(false);
  impl_->client->set_connection_timeout(5);
  impl_->client->set_payload_max_length(std::numeric_limits<size_t>::max());
}

Client::~Client() = default;

Response Client::send(const Request& request) {
  Response response;
  httplib::Request raw;
  raw.method = request.method;
  raw.path = impl_->path_prefix + request.target;
  raw.headers.insert(request.headers.begin(), request.headers.end());
  // httplib adds the proxy's password to a request that lacks this header, even inside the tunnel.
  if (impl_->hides_proxy_password) raw.headers.emplace("Proxy-Authorization", "");
  raw.body = request.body;
  raw.response_handler = [&](const httplib::Response& head) {
    response.status = head.status;
    return true;
  };
  bool ended_by_caller = false;
  raw.content_receiver = [&](const char* data, size_t size, size_t /*offset*/, size_t /*total*/) {
    if (request.on_data && response.status == 200) {
      ended_by_caller = !request.on_data({data, size});
    } else {
      response.body.append(data, size);
      ended_by_caller = request.on_data && response.body.size() > kLongestRefusal;
    }
    return !ended_by_caller;
  };
  impl_->client->set_read_timeout(request.read_timeout);
  const httplib::Result result = impl_->client->send(raw);
  if (ended_by_caller) return response;
  if (!result) throw Error(cat(impl_->url, ": ", httplib::to_string(result.error())));
  if (result.error() == httplib::Error::ProxyConnection)
    throw Error(cat(impl_->url, ": the proxy answered with status ", result->status));
  response.status = result->status;
  response.retry_after = result->get_header_value("Retry-After");
  return response;
}

void Client::interrupt() { impl_->client->stop(); }

// httplib's own pool ends the process if one of its threads cannot start.
class RequestQueue final : public httplib::TaskQueue {
 public:
  explicit RequestQueue(RequestThreads& threads) : threads_(threads) {}

  bool enqueue(std::function<void()> request) override { return threads_.add(std::move(request)); }
  void shutdown() override { threads_.finish(); }

 private:
  RequestThreads& threads_;
};

struct Server::Impl {
  httplib::Server server;
  RequestThreads request_threads;
  int port = 0;
  std::jthread thread;

  bool bind(const std::string& host, int wanted) {
    port = wanted == 0 ? server.bind_to_any_port(host) : wanted;
    return wanted == 0 ? port > 0 : server.bind_to_port(host, wanted);
  }
};

Server::Server(const std::string& host, int port, const Routes& routes) : impl_(std::make_unique<Impl>()) {
  httplib::Server& server = impl_->server;
  server.new_task_queue = [&threads = impl_->request_threads] { return new RequestQueue(threads); };
  server.set_keep_alive_max_count(1);
  server.set_keep_alive_timeout(1);
  server.set_payload_max_length(0);
  // In place of the default SO_REUSEPORT, which would hide a clash of ports.
  server.set_socket_options([](int socket) {
    const int on = 1;
    ::setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  });
  for (const auto& [path, handler] : routes) {
    server.Get(path, [handler](const httplib::Request& /*request*/, httplib::Response& raw) {
      const Response response = handler();
      raw.status = response.status;
      raw.set_content(response.body, response.content_type);
    });
  }
  if (!impl_->bind(host.empty() ? any_host() : host, port))
    throw_errno(cat("cannot serve HTTP on port ", port));
  impl_->thread = start_thread("to accept HTTP requests", [&server] { server.listen_after_bind(); });
  server.wait_until_ready();
}

Server::~Server() { impl_->server.stop(); }

int Server::port() const { return impl_->port; }

}  // namespace gradkeel::http
