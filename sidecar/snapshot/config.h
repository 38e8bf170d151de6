// What the snapshot service is told about its sidecar. A plain value, for any thread.
#pragma once

#include <string>

#include "common/job/link_settings.h"
#include "sidecar/snapshot/buffer.h"

namespace gradkeel::snapshot {

// After the path of the sidecar's usual socket.
inline constexpr const char* kSocketSuffix = ".snapshots";

struct Config {
  std::string socket_path;
  std::string job_id;
  std::string secret;
  LinkSettings links;
  std::string node;
  int worker = 0;  // in a job that restarts in place, each attempt replaces these two
  int workers = 1;
  bool in_place = false;
  bool on_cluster = false;
  bool own_container = false;        // the sidecar is on a cluster, and not in the trainer's container
  Milliseconds longest_stall = 20s;  // of a copy
  Milliseconds longest_hand_over_stall = 5s;  // shorter, since the pod's grace period is running
  size_t most_clients = 1024;
  ReadRooms read_rooms = [] { return memory_rooms(); };
};

}  // namespace gradkeel::snapshot
