#include "sidecar/server/groups.h"

#include <numeric>

#include "sidecar/server/agreement.h"

namespace gradkeel {
namespace {

constexpr uint64_t kAgreementStep = UINT64_MAX;

}  // namespace

GroupTable::GroupTable(const Membership& membership, const placement::Rules& rules, const Backends& backends,
                       Transport& transport, const Failure& failure, Metrics& metrics)
    : membership_(membership),
      rules_(rules),
      backends_(backends),
      transport_(transport),
      failure_(failure),
      metrics_(metrics) {}

std::shared_ptr<const Group> GroupTable::make_group(const std::vector<int>& members) const {
  return std::make_shared<Group>(members, membership_.ranks, membership_.worker, rules_);
}

GroupTable::Handle GroupTable::open(uint64_t id, const std::vector<int>& members) {
  const uint64_t digest = digest_of(members);
  const std::scoped_lock lock(mutex_);
  if (groups_.size() >= sweep_at_) {
    std::erase_if(groups_, [](const auto& entry) { return entry.second.expired(); });
    sweep_at_ = 2 * groups_.size() + 1;
  }
  std::weak_ptr<OpenGroup>& known = groups_[{id, digest}];
  Handle handle = known.lock();
  if (!handle) known = handle = std::make_shared<OpenGroup>(members, open_set(digest, members));
  return handle;
}

std::shared_ptr<GroupTable::MemberSet> GroupTable::open_set(uint64_t digest,
                                                            const std::vector<int>& members) {
  MemberSetState& state = sets_[digest];
  std::shared_ptr<MemberSet> set = state.open.lock();
  if (set && set->for_host->members != members) throw InvalidInput("its group has the digest of another");
  if (set) return set;
  state.open = set = std::make_shared<MemberSet>(state, make_group(members));
  if (state.has_communicators.exchange(false)) state.lost_communicators = true;
  return set;
}

GroupTable::Joined GroupTable::join(OpenGroup& open, Participant participant) {
  FutexEvent& event = participant.region->control().for_sidecar;
  const uint64_t id = participant.call.signature.group;
  const GroupFailures& group_failures = transport_.group_failures();
  group_failures.throw_if_failed(id);
  std::unique_lock lock(mutex_);
  if (!open.pending) open.pending = std::make_shared<PendingCall>();
  const std::shared_ptr<PendingCall> pending = open.pending;
  if (std::ranges::count(pending->arrived, participant.rank, &Participant::rank) > 0)
    throw InvalidInput("it is in two collectives of one group at once");
  pending->arrived.push_back(std::move(participant));

  // The last to arrive is awake already, so it compares the calls and is the first to work.
  const std::shared_ptr<const Group>& group = open.set->for_host;
  const auto thread_index = static_cast<int>(group->own_pod().positions.size() - pending->arrived.size());
  if (thread_index > 0) {
    lock.unlock();
    // Nothing notifies of a group's failure. The rank does not wait for this thread then, and a sleep is
    // short.
    event.wait([&] { return pending->agreed.load() || failure_.is_set() || group_failures.has_failed(id); },
               kNever);
    if (!pending->agreed.load()) {
      failure_.throw_if_set();
      group_failures.throw_if_failed(id);
    }
  } else {
    GroupCall call{group, 0, std::move(pending->arrived), &group_failures, membership_.links.compression};
    open.pending.reset();
    lock.unlock();
    agree_and_start(open, *pending, std::move(call));
  }
  return {pending->collective, thread_index};
}

// All of a group's comparisons have one tag, so pods meet in them even if their ranks count calls
// differently.
void GroupTable::agree_and_start(OpenGroup& open, PendingCall& pending, GroupCall call) {
  std::ranges::sort(call.local, {}, &Participant::position);
  MemberSet& set = *open.set;
  const bool on_gpu = call.signature().on_gpu != 0;
  const Agreement agreement = agree(call, *call.exchange(transport_, kAgreementStep), open.last_wait.load(),
                                    on_gpu && set.state.lost_communicators.exchange(false));
  call.number = call.signature().sequence;
  if (on_gpu) {
    if (!set.for_gpus || agreement.needs_new_communicators) set.for_gpus = make_group(open.members);
    call.group = set.for_gpus;
    set.state.has_communicators = true;
  }
  record_lateness(open, call, agreement.longest_wait);
  const auto open_exchange = [this](const GroupCall& of, uint64_t step) {
    return of.exchange(transport_, step);
  };
  pending.collective =
      std::make_shared<Collective>(std::move(call), agreement.largest_part, backends_, open_exchange,
                                   failure_, [this](const Collective& finished) { record(finished); });
  pending.agreed.store(true);
  for (const Participant& rank : pending.collective->call.local) rank.region->control().for_sidecar.notify();
}

// A rank's lateness is how long after the group's first rank it arrived. Pods share no clock, but they finish
// comparing calls together, so a pod is as late as its wait was shorter than the longest. Pods exchange their
// waits with the next collective, which saves a round of messages.
void GroupTable::record_lateness(OpenGroup& open, const GroupCall& call, Clock::duration longest_last_wait) {
  const Clock::time_point first = std::ranges::min_element(call.local, {}, &Participant::arrived)->arrived;
  const Clock::duration of_pod = longest_last_wait - open.last_wait.exchange(Clock::now() - first);
  for (const Participant& rank : call.local)
    metrics_.add_lateness(rank.rank, of_pod + (rank.arrived - first));
}

void GroupTable::record(const Collective& collective) {
  const Signature& signature = collective.call.signature();
  const Clock::time_point now = Clock::now();
  for (const Participant& rank : collective.call.local) {
    const uint64_t bytes = std::accumulate(rank.send_bytes.begin(), rank.send_bytes.end(), signature.bytes);
    metrics_.record(rank.rank, signature.op, bytes, now - rank.arrived);
  }
}

}  // namespace gradkeel
