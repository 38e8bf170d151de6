#include "common/ipc/call_totals.h"

namespace gradkeel {

std::vector<CallTotals> TotalsReader::read(int rank, const std::array<SharedTotals, kOpCount>& totals) {
  std::vector<CallTotals> risen;
  for (int op = 0; op < kOpCount; ++op) {
    const CallTotals nothing{rank, static_cast<Op>(op)};
    CallTotals added = nothing;
    added.bytes = rise_of(totals[op].bytes, before_[op].bytes);
    added.nanoseconds = rise_of(totals[op].nanoseconds, before_[op].nanoseconds);
    for (size_t bucket = 0; bucket < added.finished.size(); ++bucket)
      added.finished[bucket] = rise_of(totals[op].finished[bucket], before_[op].finished[bucket]);
    if (added != nothing) risen.push_back(added);
  }
  return risen;
}

}  // namespace gradkeel
