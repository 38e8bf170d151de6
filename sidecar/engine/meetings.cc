#include "sidecar/engine/meetings.h"

#include <numeric>

#include "common/text.h"
#include "sidecar/engine/agreement.h"

namespace gradkeel {
namespace {

constexpr uint64_t kAgreementStep = UINT64_MAX;

}  // namespace

Meetings::Meetings(const Membership& membership, const placement::Rules& rules, Transport& transport,
                   const Failure& failure, Metrics& metrics)
    : membership_(membership), rules_(rules), transport_(transport), failure_(failure), metrics_(metrics) {}

Meetings::Seat Meetings::attend(Participant participant, const std::vector<int>& members, int generation) {
  const Participant own{.rank = participant.rank, .region = participant.region, .call = participant.call};
  std::unique_lock lock(mutex_);
  auto known = groups_.find(members);
  if (known == groups_.end()) {
    known = groups_
                .emplace(members, GroupState{std::make_shared<Group>(members, membership_.ranks,
                                                                     membership_.worker, rules_)})
                .first;
  }
  GroupState& state = known->second;
  if (!state.open) state.open = std::make_shared<Meeting>();
  const std::shared_ptr<Meeting> meeting = state.open;
  meeting->arrived.push_back(std::move(participant));

  // The last to arrive is awake already, so it holds the agreement round and takes the first turn.
  const auto turn = static_cast<int>(state.group->own_pod().positions.size() - meeting->arrived.size());
  if (turn > 0) {
    lock.unlock();
    await(state, *meeting, own, generation);
  } else {
    Collective::Terms terms{state.group, state.collectives++, std::move(meeting->arrived),
                            Milliseconds(own.call.timeout_ms)};
    state.open.reset();
    lock.unlock();
    conclude(*meeting, std::move(terms));
  }
  return {meeting->collective, turn};
}

void Meetings::conclude(Meeting& meeting, Collective::Terms terms) {
  std::ranges::sort(terms.local, {}, &Participant::position);
  const uint64_t largest_part = agree(terms, *terms.exchange(transport_, kAgreementStep));
  meeting.collective = std::make_shared<Collective>(std::move(terms), largest_part, transport_, failure_,
                                                    [this](const Collective& finished) { record(finished); });
  meeting.agreed.store(true);
  for (const Participant& rank : meeting.collective->terms.local) rank.region->control().for_sidecar.ring();
}

void Meetings::await(const GroupState& state, const Meeting& meeting, const Participant& own,
                     int generation) {
  const Milliseconds timeout(own.call.timeout_ms);
  Deadline deadline = deadline_after(timeout);
  uint64_t departures_seen = 0;
  while (true) {
    const bool woken = own.region->control().for_sidecar.wait(
        [&] { return meeting.agreed.load() || failure_.tripped() || departures_.load() != departures_seen; },
        deadline);
    if (meeting.agreed.load()) return;
    failure_.throw_if_tripped();

    const std::scoped_lock lock(mutex_);
    departures_seen = departures_.load();
    const std::vector<int> missing = absent(state, meeting);
    for (const int rank : missing) {
      if (departed_generation_[rank] < generation) continue;
      throw Error(cat("rank ", rank, " has exited, but rank ", own.rank, " waits for it in ",
                      describe(own.call.signature)));
    }
    if (missing.empty()) {
      deadline = kNever;  // the agreement round has a deadline of its own, and knows whom it waits for
    } else if (!woken) {
      throw Error(cat(describe(own.call.signature), " timed out after ", describe(timeout), " waiting for ",
                      describe_ranks(missing)));
    }
  }
}

std::vector<int> Meetings::absent(const GroupState& state, const Meeting& meeting) {
  std::vector<int> ranks;
  if (state.open.get() != &meeting) return ranks;
  for (const int position : state.group->own_pod().positions) {
    if (std::ranges::count(meeting.arrived, position, &Participant::position) == 0) {
      ranks.push_back(state.group->members[position]);
    }
  }
  std::ranges::sort(ranks);
  return ranks;
}

void Meetings::depart(int rank, int generation) {
  const std::scoped_lock lock(mutex_);
  departed_generation_[rank] = generation;
  ++departures_;
  for (const auto& [members, state] : groups_) {
    if (!state.open) continue;
    for (const Participant& waiting : state.open->arrived) waiting.region->control().for_sidecar.ring();
  }
}

void Meetings::record(const Collective& collective) {
  const Signature& call = collective.terms.signature();
  const Clock::time_point now = Clock::now();
  for (const Participant& rank : collective.terms.local) {
    const uint64_t bytes = std::accumulate(rank.send_bytes.begin(), rank.send_bytes.end(), call.bytes);
    metrics_.record(rank.rank, call.op, bytes, now - rank.arrived);
  }
}

}  // namespace gradkeel
