// What the operator and the pods tell each other about a job that restarts in place.
//
// The operator decides which pods the job has, and gives the first of them a MemberList. That pod's sidecar,
// the coordinator, starts attempts and restarts them with no help from the API server. It serves a
// RestartStatus for the operator to record. A launcher leaves a PodExit in its termination message, so that
// nothing is lost if the operator was not looking.
//
// These are plain values and pure functions, for any thread. The operator may be of a later release than
// the pods, so readers ignore keys that they do not know.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/job/cause.h"
#include "common/os/clock.h"
#include "common/os/net.h"

namespace gradkeel {

// So that a MemberList fits in a pod's annotations.
inline constexpr int kMaxMembers = 2048;

// A pod that has heard nothing of the coordinator for this long stops its ranks, and the other way round.
inline constexpr std::chrono::seconds kLongestMemberSilence = 20s;

// How long a launcher waits for its exit program, unless a signal has asked it to stop.
inline constexpr std::chrono::seconds kLongestExitProgram = 30min;

// A restart is counted either by the sidecars or by the operator, never by both. The job's are the sum.
struct RestartCounts {
  int restarts() const;

  // Takes the larger of each number. Both must be the same party's counts.
  void merge(const RestartCounts& other);

  int failures = 0;                     // those that count towards backoffLimit
  std::map<std::string, int> by_cause;  // restarts, by a word such as "RankFailed"

  // Only the sidecars have these. They are about the latest attempt in which a Checkpointer has made a whole
  // save, and are 0 until there is one.
  int saved_version = 0;         // of that attempt's list
  int failures_before_save = 0;  // the whole job's. The back-off leaves them out

  bool operator==(const RestartCounts&) const = default;
};

struct Member {
  std::string name;  // as in that worker's WorkerConfig::member. A pod that replaces another has a new one
  std::string host;  // best a numeric address, which needs no DNS
  int port = 0;      // its sidecar's, for other sidecars
  int ranks = 0;

  bool operator==(const Member&) const = default;
};

// An attempt begins only once every member is ready for it. So of two lists that share a member, at most one
// is training.
struct MemberList {
  int version = 0;              // from 1. A list with a higher one ends the attempt, at no cost in failures
  std::vector<Member> members;  // in the order of their ranks. The first is the coordinator and the master
  int master_port = 0;
  int next_attempt = 0;       // the least number that an attempt of this list may have
  RestartCounts by_sidecars;  // as the operator last heard, in case no member remembers
  RestartCounts by_operator;  // for pods that it has replaced, and changes of size
  // The operator has given up on a member, and counted that. No attempt of this version may go on or begin.
  bool is_withdrawn = false;

  bool operator==(const MemberList&) const = default;
};

// How a job has ended. The names are the reasons in its status.
enum class JobEnd : uint8_t { kSucceeded, kBackoffLimitExceeded, kFatalExitCode, kInvalid };

struct FailedAttempt {
  int attempt = 0;
  Cause cause;
  std::string member;  // the one that is blamed; empty if none is
  // Every member had the same error, so it is the script's and says nothing about a node.
  bool alike_everywhere = false;

  bool operator==(const FailedAttempt&) const = default;
};

// The coordinator serves it at kRestartStatusPath, on its metrics port. Another sidecar answers
// kFollowingStatus while it is in touch with a coordinator, and otherwise 404.
struct RestartStatus {
  enum class Phase : uint8_t {
    kWaiting,     // for the members in `missing`. If one of them is gone for good, it takes a new list
    kRunning,     // the attempt
    kStopping,    // the attempt is over, and not all its ranks have ended
    kBackingOff,  // before the next attempt
    kEnded,       // the job
  };
  static constexpr size_t kFailuresKept = 4;
  static constexpr size_t kMissingListed = 256;

  Phase phase = Phase::kWaiting;
  int version = 0;          // of the list that the coordinator has
  int attempt = -1;         // the latest that has begun
  int attempt_version = 0;  // of the list that it began with
  RestartCounts counts;     // the sidecars'
  // The first members that cannot be reached, have no launcher, or whose launcher is leaving.
  std::vector<std::string> missing;
  // Why the latest attempt is over, as far as is known, until the next begins.
  std::optional<Cause> stop_cause;
  // The latest that this coordinator has counted, the oldest first. An attempt that ended because a pod went
  // away is not among them: the operator knows better why, and counts it.
  std::vector<FailedAttempt> failures;
  int missing_count = 0;  // with those that are not listed
  // Why the first few missing members have left, by their own account. A container may be unable to end.
  std::map<std::string, Cause> departures;

  bool operator==(const RestartStatus&) const = default;
};

inline constexpr const char* kRestartStatusPath = "/restarts";
inline constexpr int kFollowingStatus = 421;  // Misdirected Request
inline constexpr size_t kLongestRestartStatus = size_t{128} << 10;

struct PodExit {
  // Set if the whole job has ended, and then every pod exits. Otherwise this pod alone has to be replaced.
  std::optional<JobEnd> end;
  int attempt = -1;      // the latest that has begun
  RestartCounts counts;  // the sidecars'
  // The ranks had a Checkpointer. So the other pods may still be writing their parts of its last save.
  bool has_exit_program = false;

  bool operator==(const PodExit&) const = default;
};

// Compact JSON.
std::string to_document(const RestartCounts& counts);
std::string to_document(const MemberList& list);
std::string to_document(const RestartStatus& status);

// These throw InvalidInput, and name the cause.
RestartCounts read_restart_counts(std::string_view json);
MemberList read_member_list(std::string_view json);
RestartStatus read_restart_status(std::string_view json);

// Cause::parse() reads the cause back from it, and it is no longer than Cause::kMaxBytes. A job that has
// succeeded gives the cause of its last failure, if it had one.
// The cause is cut to leave room for `suffix`.
std::string termination_message(const Cause& cause, const PodExit& exit, std::string_view suffix = "");

// Empty if the message has none, as when the launcher was killed.
std::optional<PodExit> read_pod_exit(std::string_view termination_message);

}  // namespace gradkeel
