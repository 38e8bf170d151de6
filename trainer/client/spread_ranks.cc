#include "trainer/client/spread_ranks.h"

#include <sched.h>

#include <algorithm>
#include <cstring>
#include <vector>

namespace gradkeel::client {

void move_to_cpu(int cpu) {
  cpu_set_t affinity{};
  cpu_set_t set{};
  CPU_SET(cpu, &set);
  if (::sched_getaffinity(0, sizeof affinity, &affinity) != 0 ||
      ::sched_setaffinity(0, sizeof set, &set) != 0)
    return;
  // The kernel remembers what was asked for. So a thread that only its cgroup limits asks for every CPU, and
  // will still get those that the cgroup gains.
  std::memset(&set, 0xff, sizeof set);
  ::sched_setaffinity(0, sizeof set, &set);
  ::sched_getaffinity(0, sizeof set, &set);
  if (!CPU_EQUAL(&set, &affinity)) ::sched_setaffinity(0, sizeof affinity, &affinity);
}

std::optional<int> emptier_cpu(std::span<const int> of_ranks, size_t own, std::span<const int> allowed) {
  if (allowed.empty() || of_ranks.size() <= allowed.size()) return std::nullopt;
  const auto share = static_cast<ptrdiff_t>((of_ranks.size() + allowed.size() - 1) / allowed.size());
  std::vector<int> planned(of_ranks.begin(), of_ranks.end());
  const auto load = [&](int cpu) { return std::ranges::count(planned, cpu); };
  for (size_t rank = 0; rank <= own; ++rank) {
    if (load(planned[rank]) > share) planned[rank] = std::ranges::min(allowed, {}, load);
  }
  return planned[own] == of_ranks[own] ? std::nullopt : std::optional(planned[own]);
}

void spread_ranks(std::span<const int> of_ranks, size_t own) {
  cpu_set_t affinity{};
  if (::sched_getaffinity(0, sizeof affinity, &affinity) != 0) return;
  std::vector<int> allowed(CPU_COUNT(&affinity));
  for (size_t cpu = 0, found = 0; found < allowed.size(); ++cpu) {
    if (CPU_ISSET(cpu, &affinity)) allowed[found++] = static_cast<int>(cpu);
  }
  if (const std::optional<int> cpu = emptier_cpu(of_ranks, own, allowed)) move_to_cpu(*cpu);
}

}  // namespace gradkeel::client
