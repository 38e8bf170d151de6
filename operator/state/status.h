// A job's status, as a value and as the API server stores it. It is all that the operator remembers of a job,
// so a new operator carries on from it. Reading accepts what any earlier release wrote. Reconcile threads
// call these pure functions.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "operator/layout/assignment.h"
#include "operator/layout/bad_nodes.h"
#include "operator/render/ports.h"
#include "operator/state/failure.h"
#include "operator/state/in_place_status.h"
#include "operator/state/kueue_status.h"
#include "operator/state/progress_status.h"
#include "operator/state/queue_status.h"
#include "operator/state/time.h"

namespace gradkeel::control {

enum class Phase : uint8_t { kPending, kStarting, kRunning, kRestarting, kSuspended, kSucceeded, kFailed };

inline constexpr std::array<std::string_view, 7> kPhaseNames{
    "Pending", "Starting", "Running", "Restarting", "Suspended", "Succeeded", "Failed"};

// Why a job is in its phase. Its name is the reason of the job's conditions, and of the event for a change.
enum class Reason : uint8_t {
  kNone,  // no status has been stored, or another release stored a reason that this one lacks
  kCreating,
  kWaitingForGpus,
  kClusterTooSmall,
  kPreempted,
  kWaitingForPods,  // of the last attempt, to end
  kBlocked,         // the API server refuses a child for the time being, as for a quota
  kScheduling,
  kRequeued,
  kStarting,
  kRunning,
  kRankLate,
  kStopping,  // the attempt has failed, and some node has yet to report
  kRestarting,
  kSuspended,
  kDeactivated,  // by Kueue
  kResumed,
  kSucceeded,
  kBackoffLimitExceeded,
  kFatalExitCode,
  kDeadlineExceeded,
  kInvalid,
};

std::string_view name_of(Reason reason);

inline constexpr int kMaxRanksListed = 256;

struct RankStatus {
  int rank = 0;
  std::string pod;
  std::string node;
  Gpu gpu;
};

struct LastFailure {
  int attempt = 0;
  Time time;  // when the operator learnt of it
  Failure::Kind kind{};
  std::string message;
};

// How a job will end, once the containers beside its trainers have finished.
struct PendingEnd {
  Phase phase{};
  Reason reason{};
  std::string message;
  Time since;
};

struct Status {
  bool has_gpus() const { return gpus && gpus->reserved; }
  bool finished() const { return phase == Phase::kSucceeded || phase == Phase::kFailed; }
  // The present attempt has failed, and the operator has yet to settle the cause and whether to restart.
  bool diagnosing_failure() const { return !finished() && last_failure && last_failure->attempt == attempt; }
  int restarts() const;

  void enter(Phase next, Reason why, std::string text);
  // Raises the attempt's number, and clears what belonged to the last one.
  void next_attempt();

  Phase phase = Phase::kPending;
  Reason reason = Reason::kNone;
  std::string message;  // for users; no decision reads it
  int world_size = 0;
  std::optional<Assignment> gpus;
  std::optional<Time> start_time;
  std::optional<Time> completion_time;
  std::map<std::string, int> restarts_by_cause;
  int failures = 0;  // those that count towards backoffLimit
  std::optional<LastFailure> last_failure;

  int attempt = 0;
  bool requeued = false;           // it has given back what it held, and waits for its turn
  std::optional<Time> retry_time;  // the earliest start of the attempt
  std::optional<Time> partly_scheduled_since;
  std::optional<render::PortRange> host_ports;
  std::string master_addr;
  int master_port = 0;
  std::vector<RankStatus> ranks;    // empty until every pod has been made
  std::set<int> succeeded_workers;  // their pods may be deleted while the others run

  int64_t observed_generation = 0;
  std::string suspended_spec_hash;    // while it is suspended, to tell whether it has been edited
  bool drops_unknown_fields = false;  // of the template, as the release that began the job did
  std::optional<PendingEnd> pending_end;

  std::optional<InPlaceStatus> in_place;
  BadNodes bad_nodes;
  QueueStatus queue;
  KueueStatus kueue;
  std::optional<ProgressStatus> progress;
  std::string requeue_cause;  // why it was last requeued, until it runs
  int secret_serial = 0;      // how often its Secret has been replaced
};

// Only whole, valid characters, and not too many: the API server would alter others, and the status would
// never settle.
std::string fit_to_store(std::string_view text);

Status read_status(const Json& status);

// Conditions that have not changed keep their times from `previous`, so equal states give equal JSON.
Json write_status(const Status& status, const Json& previous, const std::string& now);

}  // namespace gradkeel::control
