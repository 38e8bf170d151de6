#include "common/gpu/holders.h"

#include <algorithm>

namespace gradkeel::gpu {

Holders split_by_holder(uint64_t used, uint64_t buffers, const std::vector<Process>& processes,
                        const std::function<Owner(int pid)>& owner_of) {
  uint64_t trainer = 0;
  uint64_t sidecar = 0;
  for (const Process& process : processes) {
    // An id that is listed twice stands for processes of different namespaces.
    if (!process.bytes || std::ranges::count(processes, process.pid, &Process::pid) > 1) continue;
    const Owner owner = owner_of(process.pid);
    if (owner == Owner::kTrainer) trainer += *process.bytes;
    if (owner == Owner::kSidecar) sidecar += *process.bytes;
  }
  // The figures were read at different moments, so the parts may exceed the whole.
  const auto take = [&](uint64_t bytes) {
    bytes = std::min(bytes, used);
    used -= bytes;
    return bytes;
  };
  Holders holders;
  holders.aggregation = take(buffers);
  holders.sidecar = take(sidecar - std::min(sidecar, buffers));
  holders.trainer = take(trainer);
  holders.other = used;
  return holders;
}

}  // namespace gradkeel::gpu
