#include "trainer/client/group_memory.h"

namespace gradkeel::client {

// A rank spins only if there is a CPU for each. Otherwise it yields, which lets the awaited rank run. Under a
// quota a yield may find the CPU free and return at once, which spends the quota, so there it soon sleeps.
WaitPolicy WaitPolicy::choose(int ranks_in_pod, int allowed, int usable) {
  if (ranks_in_pod <= usable) return {200, 100us};
  return {0, usable < allowed ? 10us : 100us, allowed > 1 && ranks_in_pod > allowed};
}

}  // namespace gradkeel::client
