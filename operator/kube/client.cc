#include "operator/kube/client.h"

#include <atomic>
#include <nlohmann/json.hpp>
#include <thread>

#include "common/os/clock.h"
#include "common/text/text.h"
#include "operator/kube/store.h"

namespace gradkeel::kube {
namespace {

constexpr int kUnauthorized = 401;
constexpr int kConflict = 409;
constexpr int kGone = 410;
constexpr int kMaxTries = 6;
constexpr int64_t kLongestRetryAfter = 60;

std::string explain(int status, const Json& body) {
  const std::string message = text_at(body, {"message"});
  return message.empty() ? cat("the API server answered with status ", status) : message;
}

bool has_cause(const Json& body, const char* reason) {
  const Json& causes = at(body, {"details", "causes"});
  return std::any_of(causes.begin(), causes.end(),
                     [&](const Json& cause) { return text_at(cause, {"reason"}) == reason; });
}

// A webhook or a policy chooses its own code and reason. The only mark of its refusal is the text that the
// API server puts before its message, so this is the one place where the operator reads a message.
bool is_from_admission(const Json& body) {
  const std::string message = text_at(body, {"message"});
  return message.find("admission webhook") != std::string::npos ||
         message.find("AdmissionPolicy") != std::string::npos;
}

ApiError::Kind classify(int status, const Json& body) {
  using Kind = ApiError::Kind;
  if (status == kNotFound) return Kind::kNotFound;
  if (status == kConflict)
    return at(body, {"reason"}) == "AlreadyExists" ? Kind::kAlreadyExists : Kind::kConflict;
  if (status == kGone || has_cause(body, "ResourceVersionTooLarge")) return Kind::kVersionLost;
  // An administrator can change what admission allows, so its refusals are not final.
  const bool malformed = status == 400 || status == 413 || status == 422;
  return malformed && !is_from_admission(body) ? Kind::kInvalid : Kind::kOther;
}

// interrupt() has no effect on a request that has yet to start, so it is repeated until the request returns.
http::Response send_until_stopped(http::Client& client, const http::Request& request,
                                  const std::stop_token& stop) {
  std::atomic<bool> returned = false;
  const std::stop_callback interrupt(stop, [&, sender = std::this_thread::get_id()] {
    for (; !returned && std::this_thread::get_id() != sender; std::this_thread::sleep_for(5ms))
      client.interrupt();
  });
  try {
    if (stop.stop_requested()) throw Error("stopped");
    http::Response response = client.send(request);
    returned = true;
    return response;
  } catch (...) {
    returned = true;
    throw;
  }
}

}  // namespace

ApiError::ApiError(int status, const Json& body)
    : Error(explain(status, body)), code(status), kind(classify(status, body)) {}

std::string Resource::path(std::string_view name_space, std::string_view name) const {
  return cat(group_path, name_space.empty() ? "" : "/namespaces/", name_space, '/', plural,
             name.empty() ? "" : "/", name);
}

Client::Client(Config config) : config_(std::move(config)) {
  // Bad credentials or a bad address are reported now, rather than retried for ever.
  const http::Tls tls = credentials().tls;
  idle_.push_back({tls, std::make_unique<http::Client>(config_.server, tls, config_.proxy)});
}

Json Client::get(const std::string& target) { return call("GET", target, nullptr, nullptr); }

Json Client::create(const std::string& path, const Json& object) {
  return call("POST", path, &object, "application/json");
}

Json Client::replace(const std::string& path, const Json& object) {
  return call("PUT", path, &object, "application/json");
}

Json Client::merge_patch(const std::string& path, const Json& patch) {
  return call("PATCH", path, &patch, "application/merge-patch+json");
}

Json Client::remove(const std::string& path, const Json& options) {
  return call("DELETE", path, &options, "application/json");
}

Json Client::call(const char* method, const std::string& target, const Json* body, const char* content_type) {
  http::Request request{.method = method, .target = target};
  if (body != nullptr) {
    request.headers["Content-Type"] = content_type;
    request.body = to_text(*body);
  }
  return parse_json(send(std::move(request), {}).body, "the API server's answer");
}

uint64_t Client::create_pod_unread(const Json& pod) {
  http::Request request{.method = "POST",
                        .target = kPods.path(text_at(pod, {"metadata", "namespace"})) +
                                  "?fieldValidation=Ignore&includeObject=None"};
  // The shortest answer that the API server has is a table, as kubectl prints it.
  request.headers["Accept"] = "application/json;as=Table;g=meta.k8s.io;v=v1,application/json";
  request.headers["Content-Type"] = "application/json";
  request.body = to_text(pod);
  return version_of(parse_json(send(std::move(request), {}).body, "the API server's answer"));
}

Json Client::list(const std::string& target, const std::function<void(const Json&)>& on_item) {
  constexpr int kItemDepth = 2;
  const auto keep = [&](int depth, Json::parse_event_t event, const Json& parsed) {
    if (depth != kItemDepth || event != Json::parse_event_t::object_end) return true;
    on_item(parsed);
    return false;
  };
  Json rest = Json::parse(send({.target = target}, {}).body, keep, false);
  if (rest.is_discarded()) throw Error("the API server's list is not JSON");
  return rest;
}

void Client::stream(const std::string& target, std::chrono::seconds silence,
                    const std::function<void(std::string_view)>& on_line, const std::stop_token& stop) {
  std::string unfinished;
  std::exception_ptr thrown;
  const auto on_data = [&](std::string_view data) {
    try {
      for (size_t end = 0; (end = data.find('\n')) != std::string_view::npos; data.remove_prefix(end + 1)) {
        on_line(std::exchange(unfinished, {}).append(data.substr(0, end)));
      }
      unfinished += data;
    } catch (...) {
      thrown = std::current_exception();
    }
    return !thrown;
  };
  send({.target = target, .read_timeout = silence, .on_data = on_data}, stop);
  if (thrown) std::rethrow_exception(thrown);
}

http::Response Client::send(http::Request request, const std::stop_token& stop) {
  request.headers.emplace("Accept", "application/json");
  request.headers["User-Agent"] = "gradkeel";
  bool renewed = false;
  for (int tries = 1;; ++tries) {
    http::Response response = send_once(request, stop);
    if (response.status / 100 == 2) return response;
    if (response.status == kUnauthorized && !std::exchange(renewed, true)) {
      const std::scoped_lock lock(credentials_mutex_);
      credentials_.reset();
      continue;
    }
    const Json body = Json::parse(response.body, nullptr, false);
    const auto retry_after = parse_integer(response.retry_after);
    // A server that is behind the version asks for a retry too, but only a new list helps.
    if (!retry_after || tries >= kMaxTries ||
        classify(response.status, body) == ApiError::Kind::kVersionLost ||
        !sleep_for(stop, std::chrono::seconds(std::min(*retry_after, kLongestRetryAfter)))) {
      throw ApiError(response.status, body);
    }
  }
}

http::Response Client::send_once(http::Request& request, const std::stop_token& stop) {
  const Credentials current = credentials();
  if (!current.token.empty()) request.headers["Authorization"] = "Bearer " + current.token;
  Connection connection;
  if (const std::scoped_lock lock(idle_mutex_); !idle_.empty()) {
    connection = std::move(idle_.back());
    idle_.pop_back();
  }
  if (!connection.http || connection.tls != current.tls) {
    connection = {current.tls, std::make_unique<http::Client>(config_.server, current.tls, config_.proxy)};
  }
  http::Response response = send_until_stopped(*connection.http, request, stop);
  const std::scoped_lock lock(idle_mutex_);
  if (!request.on_data) idle_.push_back(std::move(connection));
  return response;
}

Credentials Client::credentials() {
  const std::scoped_lock lock(credentials_mutex_);
  if (!credentials_ || WallClock::now() >= credentials_->expires) credentials_ = config_.fetch_credentials();
  return *credentials_;
}

}  // namespace gradkeel::kube
