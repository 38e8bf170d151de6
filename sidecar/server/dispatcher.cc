#include "sidecar/server/dispatcher.h"

#include "common/text/text.h"

namespace gradkeel {

Dispatcher::Dispatcher(int rank, std::shared_ptr<Region> region, GroupTable& groups, Failure& failure)
    : rank_(rank),
      region_(std::move(region)),
      groups_(groups),
      failure_(failure),
      thread_([this](const std::stop_token& stop) { run(stop); }) {}

void Dispatcher::run(const std::stop_token& stop) try {
  Control& control = region_->control();
  const auto wake = [&] { control.for_sidecar.notify(); };
  const std::stop_callback on_stop(stop, wake);
  const std::stop_callback on_failure(failure_.token(), wake);
  const auto ending = [&] { return stop.stop_requested() || failure_.is_set(); };

  std::vector<int> members;
  for (uint64_t calls_taken = 0;; ++calls_taken) {
    const auto has_call = [&] { return control.calls_posted.load() > calls_taken; };
    do {
      control.for_sidecar.wait([&] { return has_call() || has_releases_.load() || ending(); }, kNever);
      if (ending()) return;
      if (has_releases_.load()) drop_released_groups();
    } while (!has_call());
    Participant participant = read_call(members);
    const bool on_gpu = participant.call.signature.on_gpu != 0;
    if (on_gpu && !groups_.has_gpus()) throw InvalidInput("it has no GPU");
    control.calls_taken.store(calls_taken + 1);
    // Only after a call on a GPU does the rank wait for this, since it posts its next one straight away.
    if (on_gpu) control.for_rank.notify();
    const auto [collective, thread_index] = groups_.join(hold(members, calls_taken), std::move(participant));
    const Participant& own = collective->participant(rank_);
    own.executor->run(collective, own, thread_index);
  }
} catch (const InvalidInput& error) {
  failure_.set(cat("rank ", rank_, " made an impossible call: ", error.what()));
} catch (const std::exception& error) {
  failure_.set(error.what());
}

GroupTable::OpenGroup& Dispatcher::hold(const std::vector<int>& members, uint64_t call) {
  HeldGroup& held = held_[digest_of(members)];
  if (!held.handle) held.handle = groups_.open(members);
  if (held.handle->members != members) throw InvalidInput("its group has the digest of another");
  held.last_call = call;
  return *held.handle;
}

void Dispatcher::release(const GroupRelease& release) {
  {
    const std::scoped_lock lock(mutex_);
    releases_[release.group] = release.calls;
    has_releases_.store(true);
  }
  region_->control().for_sidecar.notify();
}

void Dispatcher::drop_released_groups() {
  std::unique_lock lock(mutex_);
  const std::map<uint64_t, uint64_t> releases = std::exchange(releases_, {});
  has_releases_.store(false);
  lock.unlock();
  for (const auto& [members, calls_posted] : releases) {
    const auto held = held_.find(members);
    if (held != held_.end() && held->second.last_call < calls_posted) held_.erase(held);
  }
}

// Copies first and checks the copy, since the rank can write to its region at any time.
Participant Dispatcher::read_call(std::vector<int>& members) const {
  Participant participant{
      .rank = rank_, .region = region_, .call = region_->control().call, .arrived = Clock::now()};
  const PostedCall& call = participant.call;
  if (call.group_size < 1 || std::cmp_greater(call.group_size, region_->members().size())) {
    throw InvalidInput(cat("a group of ", call.group_size, " ranks"));
  }
  validate(call.signature, call.group_size, call.factor);
  const auto copy = [&](auto table, auto& into) {
    into.assign(table.begin(), table.begin() + call.group_size);
  };
  copy(region_->members(), members);
  participant.position = static_cast<int>(std::ranges::find(members, rank_) - members.begin());
  if (participant.position == call.group_size) throw InvalidInput("it is not in the group");
  if (call.signature.op == Op::kAllToAll) {
    copy(region_->send_bytes(), participant.send_bytes);
    copy(region_->recv_bytes(), participant.recv_bytes);
  }
  return participant;
}

}  // namespace gradkeel
