#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "operator/layout/assignment.h"

namespace gradkeel::control {

enum class Phase : uint8_t { kPending, kStarting, kRunning, kSucceeded, kFailed };

inline constexpr int kMostRanksListed = 256;

struct RankStatus {
  int rank = 0;
  std::string pod;
  std::string node;
  Gpu gpu;
};

struct Status {
  Phase phase = Phase::kPending;
  std::string reason;  // one word, for the conditions and the event
  std::string message;
  int world_size = 0;
  std::string master_addr;
  int master_port = 0;
  std::vector<RankStatus> ranks;  // empty until every pod has been made
  std::optional<Assignment> gpus;
  std::set<int> succeeded_workers;  // whose pods may be cleared away while the others run

  bool has_gpus() const { return gpus && gpus->reserved; }
  bool finished() const { return phase == Phase::kSucceeded || phase == Phase::kFailed; }
};

Status read_status(const Json& status);

// Conditions that have not changed keep their times from `previous`, so equal states give equal JSON.
Json write_status(const Status& status, const Json& previous, const std::string& now);

}  // namespace gradkeel::control
