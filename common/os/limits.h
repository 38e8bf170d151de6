// Reads the limits that the machine and its cgroups put on this process.
//
// The client and the sidecar check large allocations against them, and the CPU backend decides by them how
// many threads compute at once. Each call reads the files again, so any thread may call. `root` is put before
// every path, so that tests can supply their own files.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace gradkeel {

// The CPUs that this process may run on.
int allowed_cpus();

// How many of its threads can compute at once, given those and its cgroups' quotas.
int usable_cpus(const std::string& root = "");

// The smaller of the machine's memory and the lowest memory limit of this process's cgroups, in bytes.
uint64_t memory_limit(const std::string& root = "");

// The bytes that the machine could still give to its processes: MemAvailable in /proc/meminfo.
uint64_t memory_available();

struct MemoryRoom {
  uint64_t limit = 0;
  uint64_t free = 0;  // counts cached files, which the kernel drops before it kills a process
};

// One for the machine, and one for each of this process's cgroups that has a limit.
std::vector<MemoryRoom> memory_rooms(const std::string& root = "");

}  // namespace gradkeel
