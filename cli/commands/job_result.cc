#include "cli/commands/job_result.h"

#include <unistd.h>

#include <csignal>
#include <iostream>
#include <nlohmann/json.hpp>

#include "cli/cluster/follow.h"
#include "cli/cluster/stored_job.h"
#include "cli/commands/output.h"
#include "common/error/error.h"
#include "common/text/printable.h"
#include "common/text/text.h"
#include "common/text/units.h"

namespace gradkeel::cli {
namespace {

using End = cluster::FollowResult::End;

// Set before the handler is installed, and never changed after that.
std::string interruption_message;

// The process still ends by the signal, so that a shell's loop of jobs stops too.
void tell_and_end(int signal) {
  [[maybe_unused]] const ssize_t written =
      ::write(STDERR_FILENO, interruption_message.data(), interruption_message.size());
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

void tell_on_interruption(std::string message) {
  interruption_message = std::move(message);
  if (std::signal(SIGINT, tell_and_end) == SIG_IGN) std::signal(SIGINT, SIG_IGN);
}

void print_status(const std::string& text) { std::cerr << cat("gradkeel: ", printable(text), '\n'); }

std::string still_runs_message(const std::string& name, cluster::Options cluster,
                               const std::string& name_space) {
  cluster.name_space = name_space;
  const std::string job = name + cluster.as_flags();
  return cat(name, " goes on. To follow it again, or to stop it:\n  gradkeel wait --logs ", job,
             "\n  gradkeel delete ", job);
}

std::string status_line(const Json& job) {
  const std::string message = text_at(job, {"status", "message"});
  const int64_t restarts = integer_at(job, {"status", "restarts"});
  return cat(text_at(job, {"metadata", "name"}), ": ", cluster::phase_of(job),
             cluster::has_finished(job) && restarts > 0 ? " after " + counted(restarts, "restart") : "",
             message.empty() ? "" : ": ", message);
}

// Nothing while the job goes on.
std::optional<int> exit_code_after(const cluster::Connection& connection,
                                   const cluster::FollowResult& result) {
  if (result.end == End::kDeleted) return 1;
  if (!cluster::has_finished(result.job)) return std::nullopt;
  if (cluster::phase_of(result.job) == "Succeeded") return 0;
  Json pods;
  try {
    pods = connection.list_pods(result.job);
  } catch (const Error& error) {
    warn({cat("cannot learn the exit code from the job's pods: ", error.what())});
  }
  return cluster::exit_code_of(result.job, pods);
}

Json result_as_json(const cluster::FollowResult& result, std::optional<int> code) {
  const Json& job = result.job;
  const bool is_deleted = result.end == End::kDeleted;
  return {{"name", text_at(job, {"metadata", "name"})},
          {"namespace", text_at(job, {"metadata", "namespace"})},
          {"phase", is_deleted ? "Deleted" : cluster::phase_of(job)},
          {"message",
           is_deleted ? "the job was deleted before it had finished" : text_at(job, {"status", "message"})},
          {"restarts", integer_at(job, {"status", "restarts"})},
          {"exitCode", code ? Json(*code) : Json()}};
}

}  // namespace

int wait_for_result(const cluster::Options& cluster, const cluster::Connection& connection, const Json& job,
                    const WaitOptions& options) {
  const std::string name = text_at(job, {"metadata", "name"});
  const std::string still_runs = still_runs_message(name, cluster, connection.name_space());
  tell_on_interruption(cat("\ngradkeel: ", still_runs, '\n'));

  std::string last_line;
  const auto on_status = [&](const Json& changed) {
    if (options.as_json || at(changed, {"status", "phase"}).is_null()) return;
    if (const std::string line = status_line(changed); line != std::exchange(last_line, line))
      print_status(line);
  };
  cluster::FollowOptions following{.deadline = options.deadline,
                                   .write = print,
                                   .on_status = on_status,
                                   .on_note = print_status,
                                   .on_unreadable_log = [](const std::string& why) { warn({why}); }};
  if (options.with_logs) following.logs.emplace();
  const cluster::FollowResult result = cluster::follow(connection, job, following);

  const std::optional<int> code = exit_code_after(connection, result);
  if (options.as_json) {
    print(to_text(result_as_json(result, code)) + '\n');
  } else if (result.end == End::kDeleted) {
    print_status(name + " was deleted before it had finished");
  } else {
    print_status(code ? status_line(result.job) : still_runs);
  }
  return code.value_or(result.end == End::kTimedOut ? kExitCodeOfTimeout : 128 + SIGPIPE);
}

}  // namespace gradkeel::cli
