#include "trainer/client/gradkeel.h"

#include <numeric>

#include "common/arithmetic/kernels.h"
#include "common/job/rank_map.h"
#include "common/os/process.h"
#include "common/text/text.h"
#include "trainer/client/client.h"
#include "trainer/client/plan.h"
#include "trainer/client/store.h"

using gradkeel::cat;
using gradkeel::InvalidInput;
using gradkeel::Milliseconds;
using gradkeel::client::Client;
using gradkeel::client::Group;
using gradkeel::client::Work;

// Each handle keeps the client alive, so they may be released in any order.
struct gradkeel_client {
  std::shared_ptr<Client> client;
};
struct gradkeel_group {
  std::shared_ptr<Client> client;
  std::shared_ptr<Group> group;
};
struct gradkeel_work {
  std::shared_ptr<Client> client;
  std::shared_ptr<Work> work;
};
struct gradkeel_store {
  std::shared_ptr<Client> client;
  std::unique_ptr<gradkeel::client::Store> store;
};
struct gradkeel_plan {
  gradkeel::client::Plan plan;
};

namespace {

thread_local std::string last_error;

gradkeel_status guarded(const auto& body) noexcept {
  try {
    return body();
  } catch (const std::exception& error) {
    last_error = error.what();
    return dynamic_cast<const InvalidInput*>(&error) != nullptr ? GRADKEEL_INVALID : GRADKEEL_FAILED;
  }
}

void require(const auto*... arguments) {
  if (((arguments == nullptr) || ...)) throw InvalidInput("an argument is null");
}

std::string from_launcher(const char* variable) {
  if (auto value = gradkeel::get_env(variable)) return *value;
  throw InvalidInput(cat(variable,
                         " is not set, so this process was not started by gradkeel; run it in a "
                         "TrainingJob, or with: gradkeel run --cpu-ranks N -- COMMAND"));
}

int rank_from_launcher() {
  const std::string text = from_launcher("RANK");
  const int64_t rank = gradkeel::parse_integer(text).value_or(-1);
  if (rank < 0 || rank >= gradkeel::kMaxWorldSize)
    throw InvalidInput(cat("RANK is \"", text, "\", which is no rank"));
  return static_cast<int>(rank);
}

// A program that was built with an earlier header passes a shorter call.
gradkeel_call complete(const gradkeel_call* call) {
  gradkeel_call whole{};
  std::memcpy(&whole, call, sizeof whole.size);
  if (whole.size != sizeof whole && whole.size != offsetof(gradkeel_call, stream)) {
    throw InvalidInput(cat("the call's size is ", whole.size, "; set it to sizeof(gradkeel_call), which is ",
                           sizeof whole, " in this library"));
  }
  std::memcpy(&whole, call, whole.size);
  if ((whole.flags & ~uint32_t{GRADKEEL_WILL_WAIT | GRADKEEL_ON_GPU | GRADKEEL_KEEP_TIMEOUT}) != 0)
    throw InvalidInput("the call has an unknown flag");
  return whole;
}

// In the child of a fork the last handle must not try to join the parent's threads.
void release(auto* handle) {
  if (handle != nullptr && !handle->client->forked()) delete handle;
}

}  // namespace

const char* gradkeel_last_error(void) { return last_error.c_str(); }

gradkeel_status gradkeel_connect(const char* socket_path, int rank, gradkeel_client** client) {
  return guarded([&] {
    require(client);
    const std::string path = socket_path != nullptr ? socket_path : from_launcher(gradkeel::kSocketVariable);
    *client = new gradkeel_client{std::make_shared<Client>(path, rank >= 0 ? rank : rank_from_launcher())};
    return GRADKEEL_OK;
  });
}

int gradkeel_rank(const gradkeel_client* client) { return client->client->rank(); }

int gradkeel_world_size(const gradkeel_client* client) { return client->client->world_size(); }

const char* gradkeel_gpu(const gradkeel_client* client) { return client->client->gpu_uuid(); }

void gradkeel_abort(gradkeel_client* client, const char* reason) {
  guarded([&] {
    require(client, reason);
    if (!client->client->forked())
      client->client->abort(cat("rank ", gradkeel_rank(client), " aborted the job: ", reason));
    return GRADKEEL_OK;
  });
}

gradkeel_status gradkeel_await_inquiry(gradkeel_client* client) {
  return guarded([&] {
    require(client);
    const std::shared_ptr<Client> held = client->client;  // another thread may disconnect meanwhile
    held->stack_requests().await();
    return GRADKEEL_OK;
  });
}

gradkeel_status gradkeel_answer_inquiry(gradkeel_client* client, const char* text) {
  return guarded([&] {
    require(client, text);
    client->client->stack_requests().answer(text);
    return GRADKEEL_OK;
  });
}

void gradkeel_disconnect(gradkeel_client* client) {
  if (client != nullptr && !client->client->forked()) client->client->close();
  release(client);
}

gradkeel_status gradkeel_group_create(gradkeel_client* client, const char* name, const int* ranks,
                                      size_t rank_count, int64_t timeout_ms, gradkeel_group** group) {
  return guarded([&] {
    require(client, name, group);
    const int world_size = gradkeel_world_size(client);
    std::vector<int> members(world_size);
    std::iota(members.begin(), members.end(), 0);
    if (ranks != nullptr) members.assign(ranks, ranks + rank_count);
    *group = new gradkeel_group{
        client->client, client->client->groups().create(name, std::move(members), Milliseconds(timeout_ms))};
    return GRADKEEL_OK;
  });
}

void gradkeel_group_set_timeout(gradkeel_group* group, int64_t timeout_ms) {
  group->group->timeout.store(Milliseconds(timeout_ms));
}

void gradkeel_group_set_independent(gradkeel_group* group) { group->group->is_independent.store(true); }

void gradkeel_group_free_resources(gradkeel_group* group) {
  if (group != nullptr && !group->client->forked()) group->client->groups().end_use(*group->group);
}

void gradkeel_group_release(gradkeel_group* group) { release(group); }

gradkeel_status gradkeel_submit(gradkeel_group* group, const gradkeel_call* call, gradkeel_work** work) {
  return guarded([&] {
    require(group, call, work);
    const gradkeel_call whole = complete(call);
    auto handle = std::make_unique<gradkeel_work>(group->client, std::make_shared<Work>(group->group, whole));
    group->client->submit(handle->work, (whole.flags & GRADKEEL_WILL_WAIT) != 0, whole.stream);
    *work = handle.release();
    return GRADKEEL_OK;
  });
}

gradkeel_status gradkeel_wait(gradkeel_work* work, int64_t timeout_ms) {
  return guarded([&] {
    require(work);
    return work->client->wait(*work->work, Milliseconds(timeout_ms)) ? GRADKEEL_OK : GRADKEEL_PENDING;
  });
}

gradkeel_status gradkeel_run_for(gradkeel_group* group, const gradkeel_call* call, int64_t timeout_ms,
                                 gradkeel_work** work) {
  return guarded([&] {
    require(group, call, work);
    const gradkeel_call whole = complete(call);
    auto made = std::make_shared<Work>(group->group, whole);
    group->client->submit(made, true, whole.stream);
    if (group->client->wait(*made, Milliseconds(timeout_ms))) return GRADKEEL_OK;
    *work = new gradkeel_work{group->client, std::move(made)};
    return GRADKEEL_PENDING;
  });
}

gradkeel_status gradkeel_run(gradkeel_group* group, const gradkeel_call* call) {
  gradkeel_work* never_made = nullptr;
  return gradkeel_run_for(group, call, GRADKEEL_FOREVER, &never_made);
}

gradkeel_status gradkeel_set_blocked(gradkeel_client* client, gradkeel_work* const* works, size_t count) {
  return guarded([&] {
    require(client);
    if (count > 0) require(works);
    std::vector<const Work*> awaited;
    awaited.reserve(count);
    for (const gradkeel_work* work : std::span(works, count)) {
      require(work);
      if (work->client != client->client) throw InvalidInput("the work belongs to another client");
      awaited.push_back(work->work.get());
    }
    client->client->set_blocked(awaited);
    return GRADKEEL_OK;
  });
}

gradkeel_status gradkeel_stream_wait(gradkeel_work* work, void* stream) {
  return guarded([&] {
    require(work);
    work->client->order_before(*work->work, stream);
    return GRADKEEL_OK;
  });
}

int gradkeel_work_source(const gradkeel_work* work) {
  return work->work->pending() ? GRADKEEL_ANY_SOURCE : work->work->peer;
}

void gradkeel_work_release(gradkeel_work* work) { release(work); }

gradkeel_status gradkeel_alloc(gradkeel_client* client, uint64_t bytes, void** data) {
  return guarded([&] {
    require(client, data);
    *data = client->client->shared_buffers().allocate(bytes);
    return GRADKEEL_OK;
  });
}

void gradkeel_copy(void* to, const void* from, uint64_t bytes) {
  gradkeel::cpu::instruction_sets().front().stream(static_cast<std::byte*>(to),
                                                   static_cast<const std::byte*>(from), bytes);
}

gradkeel_status gradkeel_free(gradkeel_client* client, void* data) {
  return guarded([&] {
    require(client);
    if (data != nullptr && !client->client->forked()) client->client->shared_buffers().free(data);
    return GRADKEEL_OK;
  });
}

gradkeel_status gradkeel_store_create(gradkeel_group* group, const char* name,
                                      const gradkeel_placement* placement, gradkeel_store** store) {
  return guarded([&] {
    require(group, name, store);
    const auto settings =
        gradkeel::client::settings_from(placement != nullptr ? *placement : gradkeel_placement{});
    auto made = std::make_unique<gradkeel::client::Store>(*group->client, group->group, name, settings);
    *store = new gradkeel_store{group->client, std::move(made)};
    return GRADKEEL_OK;
  });
}

gradkeel_status gradkeel_store_submit(gradkeel_store* store, const gradkeel_store_call* call,
                                      gradkeel_work** work) {
  return guarded([&] {
    require(store, call, work);
    auto started = store->store->submit(*call);
    *work = new gradkeel_work{store->client, std::move(started)};
    return GRADKEEL_OK;
  });
}

gradkeel_status gradkeel_store_owners(gradkeel_store* store, gradkeel_key key, const gradkeel_shard** shards,
                                      size_t* count) {
  return guarded([&] {
    require(store, shards, count);
    const std::vector<gradkeel_shard>& found = store->store->owners(gradkeel::client::key_from(key));
    *shards = found.data();
    *count = found.size();
    return GRADKEEL_OK;
  });
}

gradkeel_status gradkeel_store_report(gradkeel_store* store, uint64_t bytes) {
  return guarded([&] {
    require(store);
    store->store->report(bytes);
    return GRADKEEL_OK;
  });
}

void gradkeel_store_release(gradkeel_store* store) { release(store); }

gradkeel_status gradkeel_reserved(gradkeel_client* client, int rank, uint64_t* bytes) {
  return guarded([&] {
    require(client, bytes);
    *bytes = client->client->job_placement().rules.reserved_on(rank);
    return GRADKEEL_OK;
  });
}

gradkeel_status gradkeel_plan_create(const gradkeel_plan_options* options, gradkeel_plan** plan) {
  return guarded([&] {
    require(options, plan);
    *plan = new gradkeel_plan{gradkeel::client::Plan(*options)};
    return GRADKEEL_OK;
  });
}

gradkeel_status gradkeel_plan_submit(gradkeel_plan* plan, const gradkeel_store_call* call,
                                     uint64_t gpu_capacity) {
  return guarded([&] {
    require(plan, call);
    plan->plan.submit(*call, gpu_capacity);
    return GRADKEEL_OK;
  });
}

gradkeel_status gradkeel_plan_owners(gradkeel_plan* plan, gradkeel_key key, const gradkeel_shard** shards,
                                     size_t* count) {
  return guarded([&] {
    require(plan, shards, count);
    const std::vector<gradkeel_shard>& found = plan->plan.owners(gradkeel::client::key_from(key));
    *shards = found.data();
    *count = found.size();
    return GRADKEEL_OK;
  });
}

gradkeel_status gradkeel_plan_report(gradkeel_plan* plan, uint64_t bytes) {
  return guarded([&] {
    require(plan);
    plan->plan.report(bytes);
    return GRADKEEL_OK;
  });
}

gradkeel_status gradkeel_plan_reserved(gradkeel_plan* plan, int rank, uint64_t* bytes) {
  return guarded([&] {
    require(plan, bytes);
    *bytes = plan->plan.rules().reserved_on(rank);
    return GRADKEEL_OK;
  });
}

void gradkeel_plan_release(gradkeel_plan* plan) {
  if (plan != nullptr && !plan->plan.forked()) delete plan;
}
