#include "cli/cluster/submission.h"

#include <algorithm>
#include <array>
#include <csignal>
#include <iostream>
#include <nlohmann/json.hpp>

#include "common/crypto/crypto.h"
#include "common/text/printable.h"
#include "common/text/text.h"
#include "operator/api/code.h"
#include "operator/api/training_job.h"
#include "operator/kube/client.h"
#include "operator/render/names.h"

namespace gradkeel::cluster {
namespace {

using Kind = kube::ApiError::Kind;

// Holds back the signals that would end the process, until it is destroyed. Those that are ignored, as under
// nohup, stay so.
class DeferredSignals {
 public:
  DeferredSignals() {
    sigemptyset(&deferred_);
    for (const int signal : kSignals) {
      struct sigaction action{};
      ::sigaction(signal, nullptr, &action);
      if (action.sa_handler != SIG_IGN) sigaddset(&deferred_, signal);
    }
    ::pthread_sigmask(SIG_BLOCK, &deferred_, &before_);
  }
  DeferredSignals(const DeferredSignals&) = delete;
  DeferredSignals& operator=(const DeferredSignals&) = delete;
  ~DeferredSignals() { ::pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

  static bool any_is_pending() {
    sigset_t pending{};
    ::sigpending(&pending);
    return std::ranges::any_of(kSignals, [&](int signal) { return sigismember(&pending, signal) == 1; });
  }

 private:
  static constexpr std::array kSignals{SIGINT, SIGTERM, SIGHUP};

  sigset_t deferred_{};
  sigset_t before_{};
};

Json code_secret(const Json& name, std::string_view part) {
  return {{"apiVersion", "v1"},
          {"kind", "Secret"},
          {"metadata", {{"name", name}}},
          {"type", "gradkeel.io/code"},
          {"immutable", true},
          {"data", {{api::kCodeKey, crypto::base64_encode(part)}}}};
}

// So that a user who may not create Secrets does not start a job, which might preempt others.
void check_that_code_can_be_sent(const Connection& connection, const Json& job) {
  try {
    connection.client().create(kube::kSecrets.path(connection.name_space()) + "?dryRun=All",
                               code_secret(at(job, {"spec", "code", "secrets"}).front(), ""));
  } catch (const kube::ApiError& error) {
    if (error.kind == Kind::kNotFound)
      throw InvalidInput(cat("there is no namespace ", connection.name_space(), "; -n names another"));
    throw Error(cat("the code travels in Secrets, and the cluster refuses one: ", printable(error.what())));
  } catch (const Error& error) {
    throw_unreachable(error);
  }
}

Json post_job(const Connection& connection, const Json& job) {
  try {
    // Without Strict, an older CRD would drop the fields that it lacks, spec.code among them.
    return connection.client().create(
        kube::kTrainingJobs.path(connection.name_space()) + "?fieldValidation=Strict", job);
  } catch (const kube::ApiError& error) {
    const std::string name = text_at(job, {"metadata", "name"});
    if (error.kind == Kind::kAlreadyExists && !name.empty()) {
      throw InvalidInput(cat("there is already a TrainingJob ", name, " in namespace ",
                             connection.name_space(),
                             "; give another --name, or remove it with gradkeel delete"));
    }
    if (error.kind == Kind::kNotFound) connection.list_jobs();  // which tells if gradkeel is not installed
    const std::string message = cat("the cluster refuses the job: ", printable(error.what()));
    if (error.kind == Kind::kInvalid || error.kind == Kind::kNotFound) throw InvalidInput(message);
    throw Error(message);
  } catch (const Error& error) {
    throw_unreachable(error);
  }
}

void upload_code(const Connection& connection, const Json& stored, std::string_view archive) {
  const Json& metadata = at(stored, {"metadata"});
  const Json owner = {{"apiVersion", api::kApiVersion},
                      {"kind", api::kKind},
                      {"name", at(metadata, {"name"})},
                      {"uid", at(metadata, {"uid"})}};
  for (const Json& name : at(stored, {"spec", "code", "secrets"})) {
    if (DeferredSignals::any_is_pending()) break;
    const std::string_view part = archive.substr(0, api::kCodeBytesPerSecret);
    archive.remove_prefix(part.size());
    Json secret = code_secret(name, part);
    secret["metadata"]["ownerReferences"] = Json::array({owner});
    secret["metadata"]["labels"][render::kUidLabel] = at(metadata, {"uid"});
    connection.client().create(kube::kSecrets.path(connection.name_space()), secret);
  }
  if (DeferredSignals::any_is_pending()) throw Error("interrupted");
}

// Says what became of the job.
std::string withdraw_job(const Connection& connection, const Json& stored) {
  const std::string name = text_at(stored, {"metadata", "name"});
  try {
    delete_job(connection, stored);
    return cat("the job ", name, " has been deleted again");
  } catch (const Error& error) {
    return cat("the job ", name, " cannot start, and could not be deleted either: ", printable(error.what()));
  }
}

}  // namespace

void name_code_secrets(std::string_view archive, Json& job) {
  const std::string stem = cat("gradkeel-code-", to_hex(crypto::random_bytes(8)), '-');
  Json names = Json::array();
  while (names.size() * api::kCodeBytesPerSecret < archive.size()) names.push_back(cat(stem, names.size()));
  job["spec"]["code"] = {{"secrets", names}};
}

Json create_job(const Connection& connection, const Json& job, std::string_view archive) {
  if (archive.empty()) return post_job(connection, job);
  check_that_code_can_be_sent(connection, job);
  const DeferredSignals deferred;
  Json stored = post_job(connection, job);
  try {
    upload_code(connection, stored, archive);
  } catch (const Error& error) {
    const std::string message =
        cat("the code was not sent: ", printable(error.what()), "; ", withdraw_job(connection, stored));
    // The signal ends the process as soon as it is let through.
    if (DeferredSignals::any_is_pending()) std::cerr << cat("gradkeel: ", message, '\n');
    throw Error(message);
  }
  return stored;
}

void delete_job(const Connection& connection, const Json& job) {
  const Json options = {{"propagationPolicy", "Background"},
                        {"preconditions", {{"uid", at(job, {"metadata", "uid"})}}}};
  try {
    connection.client().remove(
        kube::kTrainingJobs.path(connection.name_space(), text_at(job, {"metadata", "name"})), options);
  } catch (const kube::ApiError& error) {
    if (error.kind != Kind::kNotFound && error.kind != Kind::kConflict) throw;  // it has gone already
  }
}

}  // namespace gradkeel::cluster
