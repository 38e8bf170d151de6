#include "sidecar/monitor/stack_collector.h"

namespace gradkeel {
namespace {

constexpr auto kStacksLifetime = 10s;
constexpr auto kPauseBeforeSignal = 1s;
constexpr const char* kNotConnected = "not connected to the sidecar";

}  // namespace

std::vector<int> StackCollector::start(const RankTracker& own, Clock::time_point now) {
  if (began_) return {};
  began_ = now;
  stacks_.clear();
  unconnected_.clear();
  signalled_.clear();
  for (const int rank : own.ranks()) {
    const RankReport& report = own.report(rank);
    if (report.presence == RankReport::Presence::kExited) {
      gathered_.push_back({{rank}, "", "exited"});
    } else if (!report.has_process()) {
      unconnected_.insert(rank);
    } else if (own.is_frozen(rank)) {
      gathered_.push_back({{rank}, "", "frozen by a signal or a debugger"});
    } else {
      awaited_.insert(rank);
    }
  }
  std::vector<int> to_ask(awaited_.begin(), awaited_.end());
  awaited_.insert(unconnected_.begin(), unconnected_.end());
  return to_ask;
}

std::vector<int> StackCollector::take_ranks_to_signal(Clock::time_point now) {
  std::vector<int> ranks;
  for (const int rank : awaited_) {
    if ((unconnected_.contains(rank) || now - *began_ >= kPauseBeforeSignal) &&
        signalled_.insert(rank).second)
      ranks.push_back(rank);
  }
  return ranks;
}

void StackCollector::take_signalled(int rank, std::string_view text) {
  if ((!text.empty() || unconnected_.contains(rank)) && awaited_.erase(rank) != 0)
    gathered_.push_back({{rank}, printable(text), kNotConnected});
}

void StackCollector::take(int rank, std::string_view text) {
  if (awaited_.erase(rank) != 0) gathered_.push_back({{rank}, printable(text), "the program gives none"});
}

bool StackCollector::advance(Clock::time_point now) {
  if (now - completed_ > kStacksLifetime) stacks_.clear();
  if (!began_ || (!awaited_.empty() && now - *began_ < kTimeout)) return false;
  for (const int rank : std::exchange(awaited_, {}))
    gathered_.push_back(
        {{rank},
         "",
         unconnected_.contains(rank) ? kNotConnected : "no answer; native code may hold the GIL"});
  for (RanksStack& one : merge_stacks(std::exchange(gathered_, {})))
    stacks_.push_back({RankSet(std::move(one.ranks)), std::move(one.stack), std::move(one.why_none)});
  began_.reset();
  completed_ = now;
  return true;
}

}  // namespace gradkeel
