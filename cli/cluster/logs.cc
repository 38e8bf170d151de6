#include "cli/cluster/logs.h"

#include <iostream>
#include <nlohmann/json.hpp>

#include "cli/cluster/follow.h"
#include "cli/cluster/stored_job.h"
#include "common/error/error.h"
#include "common/text/text.h"

namespace gradkeel::cluster {
namespace {

// A job that waits to restart has raised its attempt's number already.
int latest_attempt_with_output(const Json& job, const std::vector<PodLog>& logs) {
  if (!restarts_in_place(job)) return logs.empty() ? attempt_of(job) : logs.back().id().serial;
  if (text_at(job, {"status", "phase"}) != "Restarting") return attempt_of(job);
  return static_cast<int>(integer_at(job, {"status", "lastFailure", "attempt"}, attempt_of(job)));
}

// In the order in which the pods were made.
std::vector<PodLog> logs_of(const Json& job, const Json& pods, const LogSelection& selection) {
  std::vector<PodLog> logs;
  for (const Json& pod : pods) {
    if (std::optional<PodLog> log = PodLog::find(job, pod, selection)) logs.push_back(*std::move(log));
  }
  std::ranges::sort(logs, {}, &PodLog::id);
  return logs;
}

void check_request(const Json& job, const LogRequest& request) {
  const auto range = [](std::string_view noun, int last) {
    return last == 0 ? cat("only ", noun, " 0") : cat(noun, "s 0 to ", last);
  };
  if (request.rank >= most_ranks(job)) {
    throw InvalidInput(
        cat("--rank: ", request.name, " has ", range("rank", most_ranks(job) - 1), ", not ", request.rank));
  }
  if (request.attempt > attempt_of(job)) {
    throw InvalidInput(cat("--attempt: ", request.name, " has had ", range("attempt", attempt_of(job)),
                           ", not ", request.attempt));
  }
}

void print_note(const std::string& text) { std::cerr << cat("gradkeel: ", text, '\n'); }

}  // namespace

void print_logs(const Options& options, const LogRequest& request, const LineWriter& write) {
  const Connection connection(options);
  const Json job = connection.get_job(request.name);
  check_request(job, request);
  const Json pods = connection.list_pods(job);
  const int attempt =
      request.attempt >= 0 ? request.attempt : latest_attempt_with_output(job, logs_of(job, pods, {}));
  LogSelection selection{request.rank, attempt, attempt};

  if (request.follow && !has_finished(job) && (request.attempt < 0 || attempt == attempt_of(job))) {
    if (request.attempt < 0) selection.last_attempt = LogSelection::kEveryAttempt;
    follow(connection, job,
           {.logs = selection,
            .write = write,
            .on_note = print_note,
            .on_unreadable_log = [](const std::string& why) { throw Error(why); }});
    return;
  }

  std::vector<PodLog> logs = logs_of(job, pods, selection);
  if (logs.empty() && (has_finished(job) || attempt < attempt_of(job))) {
    throw InvalidInput(cat("no pod is left with the output of ", request.name, " in attempt ", attempt,
                           "; a job keeps the pods that have run in its last attempt and in the last that "
                           "failed"));
  }
  if (logs.empty()) print_note(cat(request.name, " has not started yet; --follow waits for it"));
  std::vector<std::string> failures;
  for (PodLog& log : logs) {
    try {
      if (!log.read(connection, false, write, {})) return;
    } catch (const Error& error) {
      failures.push_back(log.describe_failure(error));
    }
  }
  if (!failures.empty()) throw Error(join(failures, "\n"));
}

}  // namespace gradkeel::cluster
