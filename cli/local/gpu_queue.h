// The queue of the runs on this machine that wait for GPUs, whoever's they are. `gradkeel run` uses it on its
// main thread. It joins, and acts on what it finds, only under lock_gpu_choice().
//
// Like a claim, a place in it is an abstract Unix socket, which ends with its process. There is one for each
// GPU that the run could use, and its name holds the run's ticket. The kernel lists them in /proc/net/unix.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/gpu/inventory.h"
#include "common/os/fd.h"

namespace gradkeel::cli {

struct QueueEntry {
  std::string uuid;
  int64_t ticket = 0;  // the lower goes first
  int pid = 0;
};

// The end of a socket's name, UUID/TICKET/PID. Any user can make one, so it may be anything.
std::optional<QueueEntry> parse_queue_entry(std::string_view name);

struct QueuePlace {
  int64_t ticket = INT64_MAX;  // without a place, a run comes after all that have one
  std::vector<Fd> sockets;
};

// Behind all that wait now. The place is held for as long as the result is.
QueuePlace join_gpu_queue(const std::vector<std::string>& uuids);

// Adds the runs that are ahead of `place` to the `runs` of the cards that they wait for, which makes those
// busy. A run that is suspended, as by Ctrl-Z, is passed over.
void add_runs_ahead(gpu::Inventory& inventory, const QueuePlace& place);

}  // namespace gradkeel::cli
