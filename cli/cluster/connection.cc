#include "cli/cluster/connection.h"

#include <unistd.h>

#include <nlohmann/json.hpp>

#include "common/flags/flags.h"
#include "common/os/process.h"
#include "common/text/printable.h"
#include "common/text/spelling.h"
#include "common/text/text.h"
#include "operator/kube/client.h"
#include "operator/render/names.h"

namespace gradkeel::cluster {
namespace {

// Any other name cannot exist, and might change the meaning of a request's path.
bool fits_in_path(std::string_view name) {
  return !name.empty() && !name.starts_with('.') &&
         name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-.") == std::string_view::npos;
}

std::string quoted_for_shell(const std::string& word) {
  const auto is_plain = [](char letter) {
    return std::isalnum(static_cast<unsigned char>(letter)) != 0 ||
           std::string_view("-_./:@").find(letter) != std::string_view::npos;
  };
  if (std::ranges::all_of(word, is_plain)) return word;
  std::string quoted = "'";
  for (const char letter : printable(word)) quoted += letter == '\'' ? "'\\''" : cat(letter);
  return quoted + '\'';
}

kube::Config config_for(const Options& options) {
  if (!is_configured(options)) {
    throw InvalidInput(
        "there is no cluster to use: ~/.kube/config does not exist; set KUBECONFIG, or give --kubeconfig");
  }
  return kube::load_config(options.kubeconfig, options.context);
}

}  // namespace

void Options::add_to(Flags& flags) {
  flags.text("-n,--namespace", name_space, "The job's namespace (default: the context's)");
  flags.text("--context", context, "The kubeconfig's context (default: its current one)");
  flags.text("--kubeconfig", kubeconfig, "Default: $KUBECONFIG, or ~/.kube/config");
}

std::string Options::as_flags() const {
  const auto flag = [](const char* name, const std::string& value) {
    return value.empty() ? "" : cat(' ', name, ' ', quoted_for_shell(value));
  };
  return cat(flag("-n", name_space), flag("--context", context), flag("--kubeconfig", kubeconfig));
}

bool is_configured(const Options& options) {
  return options.any() || get_env("KUBECONFIG") || get_env("KUBERNETES_SERVICE_HOST") ||
         ::access((get_env("HOME").value_or("") + "/.kube/config").c_str(), F_OK) == 0;
}

Connection::Connection(const Options& options)
    : client_(std::make_shared<kube::Client>(config_for(options))),
      name_space_(options.name_space.empty() ? client_->config().name_space : options.name_space) {
  if (!fits_in_path(name_space_))
    throw InvalidInput(cat("--namespace: \"", printable(name_space_), "\" is not a namespace's name"));
}

// Whoever may read one job need not be allowed to list them.
Json Connection::get_job(const std::string& name) const {
  if (name.find('/') != std::string::npos)
    throw InvalidInput(cat('"', printable(name), "\" is not a job's name, since it has a slash"));
  try {
    if (fits_in_path(name)) return client_->get(kube::kTrainingJobs.path(name_space_, name));
  } catch (const kube::ApiError& error) {
    if (error.code != kube::kNotFound) throw;
  } catch (const Error& error) {
    throw_unreachable(error);
  }
  std::vector<std::string> names;
  try {
    for (const Json& job : list_jobs()) names.push_back(text_at(job, {"metadata", "name"}));
  } catch (const kube::ApiError&) {
    names.clear();
  }
  throw InvalidInput(cat("there is no TrainingJob ", printable(name), " in namespace ", name_space_, "; ",
                         suggestion(name, names, "kubectl get trainingjobs -A lists them")));
}

Json Connection::list_jobs() const {
  try {
    return at(client_->get(kube::kTrainingJobs.path(name_space_)), {"items"});
  } catch (const kube::ApiError& error) {
    if (error.code != kube::kNotFound) throw;
    throw_not_installed();
  } catch (const Error& error) {
    throw_unreachable(error);
  }
}

Json Connection::list_pods(const Json& job) const { return at(client_->get(pods_target(job)), {"items"}); }

std::string Connection::pods_target(const Json& job) const {
  const std::string selector = cat(render::kUidLabel, '=', text_at(job, {"metadata", "uid"}));
  return cat(kube::kPods.path(name_space_), "?labelSelector=", http::encode_query_value(selector));
}

void Connection::throw_not_installed() const {
  throw InvalidInput(cat("gradkeel is not installed on ", client_->config().server));
}

void throw_unreachable(const std::exception& error) {
  throw InvalidInput(cat("cannot reach the cluster: ", error.what(), "; check the kubeconfig's context"));
}

}  // namespace gradkeel::cluster
