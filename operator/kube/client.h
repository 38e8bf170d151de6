// A Kubernetes API client, for the operator and `gradkeel top`. Any number of threads may call it; each
// request blocks and has a connection to itself. It renews credentials and honours Retry-After. A request
// throws ApiError if it is refused, and Error if no answer came.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "common/error/error.h"
#include "common/yaml/json.h"
#include "operator/kube/config.h"

namespace gradkeel::kube {

// The API server's refusal, from a response or from inside a watch.
class ApiError : public Error {
 public:
  // What the code and the text amount to. Callers test this, and never the text.
  enum class Kind : uint8_t {
    kNotFound,
    kAlreadyExists,
    kConflict,     // the object has changed since it was read, or two writes raced for one quota
    kVersionLost,  // a watch or a list cannot go on from its version, and only a new list helps
    kInvalid,      // the object is malformed, too large or invalid, so sending it again cannot help
    kOther,        // refusals by a quota, a webhook or an admission policy among them
  };

  ApiError(int status, const Json& body);

  int code;
  Kind kind;
};

inline constexpr int kNotFound = 404;

struct Resource {
  std::string_view group_path;  // "/api/v1"
  std::string_view plural;
  bool optional = false;  // some clusters do not serve it, and it is then watched as empty

  // Without a namespace it is the collection across all of them.
  std::string path(std::string_view name_space = "", std::string_view name = "") const;
};

inline constexpr Resource kPods{"/api/v1", "pods"};
inline constexpr Resource kServices{"/api/v1", "services"};
inline constexpr Resource kTrainingJobs{"/apis/gradkeel.io/v1alpha1", "trainingjobs"};
inline constexpr Resource kSecrets{"/api/v1", "secrets"};
inline constexpr Resource kEvents{"/api/v1", "events"};

class Client {
 public:
  explicit Client(Config config);

  const Config& config() const { return config_; }

  Json get(const std::string& target);
  Json create(const std::string& path, const Json& object);
  Json replace(const std::string& path, const Json& object);
  Json merge_patch(const std::string& path, const Json& patch);
  Json remove(const std::string& path, const Json& options);

  // For many pods in a row. The API server answers with the new pod's version, which this returns, and does
  // not send the pod back. Nor does it look for unknown fields, so a like pod should have passed create().
  uint64_t create_pod_unread(const Json& pod);

  // Hands over a list's items one at a time, so that they are never all parsed at once. Returns the rest.
  Json list(const std::string& target, const std::function<void(const Json&)>& on_item);

  // Hands over each line of a long response until it ends, `on_line` throws, or a stop is requested.
  void stream(const std::string& target, std::chrono::seconds silence,
              const std::function<void(std::string_view)>& on_line, const std::stop_token& stop);

 private:
  struct Connection {
    http::Tls tls;
    std::unique_ptr<http::Client> http;
  };

  Json call(const char* method, const std::string& target, const Json* body, const char* content_type);
  http::Response send(http::Request request, const std::stop_token& stop);
  http::Response send_once(http::Request& request, const std::stop_token& stop);
  Credentials credentials();

  const Config config_;
  std::mutex credentials_mutex_;
  std::optional<Credentials> credentials_;
  std::mutex idle_mutex_;
  std::vector<Connection> idle_;
};

}  // namespace gradkeel::kube
