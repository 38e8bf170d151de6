#include "sidecar/peer/messages/report.h"

#include <algorithm>

#include "common/error/error.h"

namespace gradkeel {
namespace {

bool is_within_world(const RankSet& ranks, int world_size) {
  int64_t last = -1;
  for (const auto& [first, count, stride] : ranks.runs) {
    if (first <= last || count < 1 || stride < 1) return false;
    last = first + int64_t{count - 1} * stride;
  }
  return last < world_size;
}

}  // namespace

RankSet::RankSet(std::vector<int> ranks) {
  std::ranges::sort(ranks);
  for (const int rank : ranks) {
    Run* run = runs.empty() ? nullptr : &runs.back();
    if (run != nullptr && run->count == 1) run->stride = rank - run->first;
    if (run != nullptr && rank == run->first + run->count * run->stride) {
      ++run->count;
    } else {
      runs.push_back({rank});
    }
  }
}

std::vector<int> RankSet::list() const {
  std::vector<int> ranks;
  for (const Run& run : runs) {
    for (int i = 0; i < run.count; ++i) ranks.push_back(run.first + i * run.stride);
  }
  return ranks;
}

bool RankReport::has_reached(const CollectiveId& collective) const {
  if (const auto watched = communicators.find(collective.group); watched != communicators.end())
    return watched->second.calls > collective.number;
  const auto found = calls.find(collective.group);
  return found != calls.end() && found->second > collective.number;
}

std::vector<const CallReport*> RankReport::unfinished_calls() const {
  std::vector<const CallReport*> all;
  all.reserve(1 + other_calls.size());
  if (in_call && last) all.push_back(&*last);
  for (const CallReport& call : other_calls) all.push_back(&call);
  return all;
}

void Report::validate(int rank_count, int world_size) const {
  if (std::ssize(ranks) != rank_count) throw Error("a report has the wrong ranks");
  const auto is_rank_or_none = [&](int rank) { return rank >= -1 && rank < world_size; };
  const auto is_valid = [&](const RankReport& rank) {
    const auto is_valid_call = [&](const CallReport& call) {
      return is_within_world(call.members, world_size);
    };
    return is_rank_or_none(rank.peer) && std::ranges::all_of(rank.other_calls, is_valid_call) &&
           (rank.last ? is_valid_call(*rank.last) : !rank.in_call);
  };
  const auto is_valid_answer = [&](const CallAnswer& answer) {
    return std::ranges::all_of(
        answer.calls, [&](const LoggedCall& call) { return call.rank >= 0 && call.rank < world_size; });
  };
  const auto is_valid_stack = [&](const StackReport& stack) {
    return is_within_world(stack.ranks, world_size);
  };
  if (!is_rank_or_none(suspect) || !std::ranges::all_of(ranks, is_valid) ||
      !std::ranges::all_of(answers, is_valid_answer) || !std::ranges::all_of(stacks, is_valid_stack))
    throw Error("a report is out of bounds");
}

}  // namespace gradkeel
