// How runs on one machine avoid each other's GPUs before their ranks have touched one. A claim is an abstract
// Unix socket: every user sees it, it needs no shared folder, and it ends with its process. `gradkeel run`
// and `gradkeel gpus` call these, on the main thread.
#pragma once

#include <sys/types.h>

#include <set>
#include <string>
#include <vector>

#include "common/gpu/inventory.h"
#include "common/os/fd.h"

namespace gradkeel::cli {

// While the result is open, no other run chooses GPUs. Throws Error if the lock is not free within seconds.
Fd lock_gpu_choice();

// Marks the GPU as in use for as long as the result is open. Runs that name one GPU may all claim it.
Fd claim(const std::string& uuid);

std::vector<gpu::Run> runs_on(const std::string& uuid);

// The UUIDs of the GPUs that have a claim, for a run that looks again and again. Unlike runs_on(), it leaves
// no connection in the holder's queue.
std::set<std::string> claimed_uuids();

// The names of the abstract sockets that start so, without that start.
std::vector<std::string> names_held(std::string_view prefix);

// Any other abstract socket's name, for as long as the result is open. Empty if another process has it.
Fd hold_name(std::string_view name);

// The number, for a user without a name.
std::string user_name(uid_t user);

}  // namespace gradkeel::cli
