// Finds the API server and the credentials for it, as kubectl does. A program loads its Config once. Client
// calls fetch_credentials under a lock, on whichever thread finds that they have expired.
#pragma once

#include <functional>
#include <string>

#include "common/http/http.h"
#include "operator/kube/timestamp.h"

namespace gradkeel::kube {

struct Credentials {
  std::string token;
  http::Tls tls;
  WallClock::time_point expires = WallClock::time_point::max();
};

// How to reach an API server.
struct Config {
  std::string server;
  std::string name_space;  // the pod's own, or the context's
  std::function<Credentials()> fetch_credentials;
  std::optional<http::Proxy> proxy;  // the kubeconfig's proxy-url, or else the environment's
};

// From `path`; else from $KUBECONFIG, whose files are merged; else from the pod's service account; else
// from ~/.kube/config. An empty context is the current one. Throws InvalidInput.
Config load_config(const std::string& path, const std::string& context);

}  // namespace gradkeel::kube
