// How the `gradkeel` command reaches a cluster: the flags that choose one, and the lookups of TrainingJobs
// that its subcommands share. Any thread may use a Connection. A cluster that is not configured, does not
// answer or lacks gradkeel is reported as InvalidInput, and so is a job that does not exist.
#pragma once

#include <exception>
#include <memory>
#include <string>

#include "common/yaml/json.h"

namespace gradkeel {
class Flags;
namespace kube {
class Client;
}
}  // namespace gradkeel

namespace gradkeel::cluster {

struct Options {
  // --namespace, --context and --kubeconfig.
  void add_to(Flags& flags);
  bool any() const { return !kubeconfig.empty() || !context.empty() || !name_space.empty(); }

  // Those that are set, as a shell takes them, each after a space. For commands that a message suggests.
  std::string as_flags() const;

  std::string kubeconfig;
  std::string context;
  std::string name_space;
};

// Whether the flags, the environment or ~/.kube/config name a cluster. It sends nothing.
bool is_configured(const Options& options);

class Connection {
 public:
  // Reads the kubeconfig, and sends nothing.
  explicit Connection(const Options& options);

  kube::Client& client() const { return *client_; }
  const std::string& name_space() const { return name_space_; }

  Json get_job(const std::string& name) const;
  Json list_jobs() const;  // an array

  Json list_pods(const Json& job) const;  // an array
  // The request for that, to which a caller can add parameters.
  std::string pods_target(const Json& job) const;

  [[noreturn]] void throw_not_installed() const;

 private:
  std::shared_ptr<kube::Client> client_;
  std::string name_space_;
};

// For the error of a command's first request, if no answer came.
[[noreturn]] void throw_unreachable(const std::exception& error);

}  // namespace gradkeel::cluster
