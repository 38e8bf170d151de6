#include "trainer/client/store.h"

#include <algorithm>
#include <set>

#include "common/text/text.h"

namespace gradkeel::client {
namespace {

std::atomic<uint64_t> stores_made = 0;

}  // namespace

Store::Store(Client& client, std::shared_ptr<Group> group, std::string name,
             const placement::Settings& settings)
    : client_(client),
      group_(std::move(group)),
      rules_(placement::resolve(settings, client.world_size(), "", client.job_placement().rules)),
      name_(std::move(name)),
      identity_(identity_of(name_, group_->stores++, rules_)),
      id_(stores_made++),
      states_{DeviceState{{client, id_, false}, {name_, rules_, false}},
              DeviceState{{client, id_, true}, {name_, rules_, true}}} {
  for (int position = 0; const int rank : group_->members) positions_[rank] = position++;
}

Store::~Store() {
  try {
    log_plans();
    for (DeviceState& state : states_) {
      try {
        if (state.last_work) client_.wait(*state.last_work, Milliseconds(GRADKEEL_FOREVER));
      } catch (const Error&) {
        // After a failure on the host nothing touches the memory any more, and the job may be going on.
        if (state.last_work->on_gpu()) throw;
      }
      state.memory.unmap();
    }
    client_.request({Request::Kind::kClose, id_});
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    // The job has failed, and the sidecar frees the memory when the connection ends.
  }
}

std::shared_ptr<Work> Store::submit(const gradkeel_store_call& given) {
  const std::scoped_lock lock(mutex_);
  std::vector<uint64_t> capacities;
  const StoreCall call = check_on_all_ranks(given, capacities);
  DeviceState& state = states_[call.on_gpu ? 1 : 0];
  const bool is_first = state.keys.is_empty();
  if (call.adds_keys()) add_keys(call, capacities);
  // After the first keys, the plan is logged only once they are used, so that a script that adds them one by
  // one does not get a table for each.
  if (is_first || !call.adds_keys()) log_plans();

  const WorkList works = collectives_for(call);
  try {
    for (const auto& work : works) {
      client_.submit(work, false, call.stream);
      state.last_work = work;
    }
  } catch (const InvalidInput& error) {
    client_.abort(cat("rank ", client_.rank(), ": ", error.what()));  // the others have gone ahead
    throw Error(error.what());
  }
  if (!works.empty()) return works.back();
  auto nothing = std::make_shared<Work>(group_, Signature{.on_gpu = call.on_gpu ? uint8_t{1} : uint8_t{0}},
                                        std::vector<View>(), std::vector<View>());
  nothing->state = Work::State::kDone;
  return nothing;
}

StoreCall Store::check_on_all_ranks(const gradkeel_store_call& given, std::vector<uint64_t>& capacities) {
  std::optional<StoreCall> call;
  CallSummary summary;
  try {
    check(call.emplace(given));
    summary.capacity = call->on_gpu ? client_.job_placement().capacity : 0;
    summary.lines = lines_of(*call, identity_);
  } catch (const InvalidInput& error) {
    summary.problem = error.what();
  }
  capacities = compare(summary);
  return std::move(call).value();
}

std::vector<uint64_t> Store::compare(const CallSummary& summary) {
  const auto all_gather = [&](const void* own, void* all, uint64_t bytes) {
    std::vector<View> places;
    places.reserve(group_->size());
    for (int position = 0; position < group_->size(); ++position)
      places.emplace_back(static_cast<std::byte*>(all) + position * bytes, bytes);
    const auto work =
        std::make_shared<Work>(group_, Signature{.bytes = bytes, .op = Op::kAllGather},
                               std::vector{View(const_cast<void*>(own), bytes)}, std::move(places));
    client_.submit(work, true, nullptr);
    client_.wait(*work, Milliseconds(GRADKEEL_FOREVER));
  };
  return compare_across_ranks(group_->members, all_gather, summary);
}

void Store::check(const StoreCall& call) {
  for (const Entry& entry : call.entries) {
    const std::string name = describe_key(entry.key);
    if (call.on_gpu) client_.open_gpu().check_memory({entry.input, entry.output});
    if (call.adds_keys()) {
      if (records_.contains(entry.key))
        throw InvalidInput(cat(name, " is in the store already; push to change it"));
      continue;
    }
    const Record& record = record_of(entry.key);
    if (record.spec != entry.spec) {
      throw InvalidInput(
          cat(name_of(call.op), ": ", name, " is ", describe(record.spec), ", not ", describe(entry.spec)));
    }
    if (record.has_value == (call.op == StoreOp::kShare)) {
      throw InvalidInput(cat(
          name_of(call.op), ": ", name,
          record.has_value ? " has a value in the store; pull it" : " was only placed, and has no value"));
    }
  }
}

const Store::Record& Store::record_of(const std::string& key) const {
  const auto found = records_.find(key);
  if (found == records_.end()) throw InvalidInput(cat(describe_key(key), " is unknown; init it first"));
  return found->second;
}

const std::vector<gradkeel_shard>& Store::owners(const std::string& key) const {
  const std::scoped_lock lock(mutex_);
  return record_of(key).shards;
}

void Store::add_keys(const StoreCall& call, const std::vector<uint64_t>& capacities) {
  DeviceState& state = states_[call.on_gpu ? 1 : 0];
  const placement::Plan plan = state.keys.propose(call, group_->members, capacities);
  const bool has_values = call.op == StoreOp::kInit;
  if (has_values)
    reserve(state, plan.devices[group_->position].owned - state.keys.owned_by(group_->position));

  for (size_t index = 0; const Entry& entry : call.entries) {
    Record& record = records_[entry.key] = {.spec = entry.spec, .has_value = has_values};
    for (const placement::Shard& shard : plan.shards[index++]) {
      record.shards.push_back({shard.rank, shard.offset, shard.count});
      if (has_values && shard.rank == client_.rank())
        record.own = state.memory.take(shard.count * entry.cost);
    }
  }
  state.keys.accept(call, plan);
  report_owned_bytes();
}

// The memory is reserved on every rank, or on none.
void Store::reserve(DeviceState& state, uint64_t bytes) {
  CallSummary summary{.lines = {"init"}};
  try {
    state.memory.reserve(bytes);
  } catch (const InvalidInput& error) {
    summary.problem = error.what();
  }
  try {
    compare(summary);
  } catch (const InvalidInput&) {
    state.memory.undo();
    throw;
  }
}

OwnerParts Store::parts_by_owner(const StoreCall& call, View Entry::* tensor,
                                 std::optional<DType> only) const {
  std::vector<std::vector<View>> parts(group_->size());
  std::vector<View> own;
  for (const Entry& entry : call.entries) {
    if (only && entry.spec.type != only) continue;
    const Record& record = records_.at(entry.key);
    for (const gradkeel_shard& shard : record.shards) {
      const View part =
          (entry.*tensor).slice(shard.offset * entry.spec.item_bytes, shard.count * entry.spec.item_bytes);
      parts[positions_.at(shard.rank)].push_back(part);
      if (shard.rank == client_.rank()) own.push_back(record.has_value ? record.own : part);
    }
  }
  OwnerParts data{group_, call.on_gpu, {}, View::joined(std::move(own))};
  for (std::vector<View>& part : parts) data.parts.push_back(View::joined(std::move(part)));
  return data;
}

WorkList Store::collectives_for(const StoreCall& call) const {
  if (call.op == StoreOp::kInit) return scatter_to_owners(parts_by_owner(call, &Entry::input));
  WorkList works;
  const auto add = [&](WorkList more) { std::ranges::move(more, std::back_inserter(works)); };
  if (call.sums()) {
    const bool all_may_own =
        std::ranges::all_of(group_->members, [&](int rank) { return rules_.may_own(rank); });
    std::set<DType> types;
    for (const Entry& entry : call.entries) types.insert(entry.spec.type);
    for (const DType type : types)
      add(reduce_to_owners(parts_by_owner(call, &Entry::input, type), type, all_may_own));
  }
  if (call.writes()) add(gather_from_owners(parts_by_owner(call, &Entry::output)));
  return works;
}

void Store::log_plans() {
  if (group_->position != 0) return;
  for (DeviceState& state : states_) state.keys.log_if_changed();
}

void Store::report(uint64_t bytes) {
  const std::scoped_lock lock(mutex_);
  if (std::exchange(reported_, bytes) != bytes) report_owned_bytes();
}

void Store::report_owned_bytes() {
  client_.request(
      {Request::Kind::kSetOwned, id_, states_[0].memory.used() + states_[1].memory.used() + reported_});
}

}  // namespace gradkeel::client
