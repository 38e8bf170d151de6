#include "cli/cluster/pod_log.h"

#include <nlohmann/json.hpp>

#include "cli/cluster/stored_job.h"
#include "common/os/clock.h"
#include "common/text/printable.h"
#include "common/text/text.h"
#include "operator/api/training_job.h"
#include "operator/kube/client.h"
#include "operator/state/child.h"

namespace gradkeel::cluster {
namespace {

// A connection that has been silent for so long may be dead, and is made anew.
constexpr std::chrono::seconds kQuietLogTimeout = 240s;
constexpr std::chrono::seconds kStoredLogTimeout = 30s;

struct ReaderHasLeft : std::exception {};

// Under Recreate. Each entry of spec.workers stands for as many workers as it has replicas.
int64_t worker_with_rank(const Json& job, int64_t rank) {
  int64_t worker = 0;
  for (const Json& entry : at(job, {"spec", "workers"})) {
    const int64_t replicas = integer_at(entry, {"replicas"}, 1);
    if (rank < ranks_per_pod(entry) * replicas) return worker + rank / ranks_per_pod(entry);
    rank -= ranks_per_pod(entry) * replicas;
    worker += replicas;
  }
  return -1;
}

// With timestamps=true a line starts as in "2025-01-31T12:00:00.123456789Z ". Empty if this one does not.
std::string_view time_of_line(std::string_view line) {
  const std::string_view word = line.substr(0, line.find(' '));
  return word.size() >= sizeof("2025-01-31T12:00:00") && word[4] == '-' && word[10] == 'T' ? word : "";
}

}  // namespace

std::optional<PodLog> PodLog::find(const Json& job, const Json& pod, const LogSelection& selection) {
  const control::Pod state = control::summarize_pod(pod);
  if (!state.trainer_started) return std::nullopt;
  int attempt = state.attempt;
  if (restarts_in_place(job)) {
    // For the lines before the first that names an attempt, which the kubelet may have rotated away.
    attempt = state.exit ? std::max(state.exit->attempt, 0) : attempt_of(job);
  } else if (!selection.has_attempt(attempt) ||
             (selection.rank >= 0 && state.worker != worker_with_rank(job, selection.rank))) {
    return std::nullopt;
  }
  return PodLog(state.name, text_at(pod, {"metadata", "annotations", api::kTrainerAnnotation}), state.id(),
                LogFilter(selection, attempt));
}

bool PodLog::read(const Connection& connection, bool follow, const LineWriter& write,
                  const std::stop_token& stop) {
  const std::string target = cat(
      kube::kPods.path(connection.name_space(), pod_),
      "/log?timestamps=true&container=", http::encode_query_value(container_), follow ? "&follow=true" : "",
      last_time_.empty() ? "" : "&sinceTime=", http::encode_query_value(last_time_));
  // The API server rounds sinceTime down to a second, so some lines come again.
  bool repeats = !last_time_.empty();
  const auto on_line = [&](std::string_view line) {
    if (const std::string_view time = time_of_line(line); !time.empty()) {
      if (repeats && time <= last_time_) return;
      repeats = false;
      if (time > last_time_) last_time_ = time;
      line.remove_prefix(std::min(time.size() + 1, line.size()));
    }
    if (const std::optional<std::string> text = filter_.take(line); text && !write(*text + '\n'))
      throw ReaderHasLeft();
  };
  try {
    connection.client().stream(target, follow ? kQuietLogTimeout : kStoredLogTimeout, on_line, stop);
    return true;
  } catch (const ReaderHasLeft&) {
    return false;
  }
}

std::string PodLog::describe_failure(const std::exception& error) const {
  return cat("cannot read the log of pod ", pod_, ": ", printable(error.what()));
}

}  // namespace gradkeel::cluster
