// A whole job in the test's own process, and its ranks as the C interface sees them.
//
// The test's thread makes the job. Each rank may be used from a thread of its own.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <set>
#include <thread>
#include <vector>

#include "common/text/text.h"
#include "sidecar/backend/cpu/cpu_backend.h"
#include "sidecar/backend/nccl/nccl_backend.h"
#include "sidecar/server/server.h"
#include "support/errors.h"
#include "support/folder.h"
#include "support/test_gpu.h"
#include "trainer/client/gradkeel.h"

namespace gradkeel {

using Buffers = std::vector<gradkeel_buffer>;

template <typename T>
gradkeel_buffer buffer(std::vector<T>& values) {
  return {values.data(), values.size() * sizeof(T)};
}

// Results are "ok", "pending" or an error's message.
inline std::string result_of(gradkeel_status status) {
  return status == GRADKEEL_OK ? "ok" : status == GRADKEEL_PENDING ? "pending" : gradkeel_last_error();
}

// With a GPU, the host buffers are copied to it, and the outputs back once a wait sees the work finished.
class Pending {
 public:
  Pending(gradkeel_group* group, std::shared_ptr<TestGpu> gpu, gradkeel_call call, Buffers inputs,
          Buffers outputs)
      : gpu_(std::move(gpu)) {
    if (gpu_) {
      call.flags |= GRADKEEL_ON_GPU;
      for (gradkeel_buffer& input : inputs)
        input = *mirrors_->emplace_back(gpu_->mirror(input), nullptr).first;
      for (gradkeel_buffer& output : outputs)
        output = *mirrors_->emplace_back(gpu_->mirror(output), output.data).first;
    }
    call.size = sizeof call;
    call.inputs = inputs.data();
    call.input_count = static_cast<uint32_t>(inputs.size());
    call.outputs = outputs.data();
    call.output_count = static_cast<uint32_t>(outputs.size());
    gradkeel_work* work = nullptr;
    refusal_ = result_of(gradkeel_submit(group, &call, &work));
    work_.reset(work, gradkeel_work_release);
  }

  std::string wait(int64_t timeout_ms = GRADKEEL_FOREVER) const {
    std::string result = work_ ? result_of(gradkeel_wait(work_.get(), timeout_ms)) : refusal_;
    if (result != "ok") return result;
    for (const auto& [device, host] : std::exchange(*mirrors_, {})) {
      if (host != nullptr) gpu_->download(*device, host);
    }
    return result;
  }
  std::string order_before(void* stream) const {
    return work_ ? result_of(gradkeel_stream_wait(work_.get(), stream)) : refusal_;
  }
  int source() const { return gradkeel_work_source(work_.get()); }

 private:
  using Mirrors = std::vector<std::pair<std::shared_ptr<gradkeel_buffer>, void*>>;

  std::shared_ptr<TestGpu> gpu_;
  std::shared_ptr<Mirrors> mirrors_ = std::make_shared<Mirrors>();
  std::shared_ptr<gradkeel_work> work_;
  std::string refusal_;
};

struct TestGroup {
  // The same group, but it passes buffers on as they are.
  TestGroup as_given() const { return {nullptr, handle}; }

  Pending start(const gradkeel_call& call, const Buffers& inputs = {}, const Buffers& outputs = {}) const {
    return {handle.get(), gpu, call, inputs, outputs};
  }
  std::string run(gradkeel_call call, const Buffers& inputs = {}, const Buffers& outputs = {}) const {
    call.flags |= GRADKEEL_WILL_WAIT;
    return start(call, inputs, outputs).wait();
  }
  std::string sum(std::vector<int32_t>& values) const {
    return run({.op = GRADKEEL_ALLREDUCE, .type = GRADKEEL_INT32}, {buffer(values)}, {buffer(values)});
  }
  std::string barrier() const { return run({.op = GRADKEEL_BARRIER}); }

  std::shared_ptr<TestGpu> gpu;
  std::shared_ptr<gradkeel_group> handle;
};

// A rank, as the C interface sees it.
struct TestRank {
  TestRank(const std::string& socket, int number) : rank(number) {
    gradkeel_client* made = nullptr;
    if (gradkeel_connect(socket.c_str(), rank, &made) != GRADKEEL_OK) throw Error(gradkeel_last_error());
    client.reset(made, gradkeel_disconnect);
    size = gradkeel_world_size(made);
    if (*gradkeel_gpu(made) != '\0') gpu = std::make_shared<TestGpu>(gradkeel_gpu(made));
    world = group("world", {});
  }

  TestGroup group(const char* name, const std::vector<int>& ranks, int64_t timeout_ms = 120'000) const {
    gradkeel_group* made = nullptr;
    if (gradkeel_group_create(client.get(), name, ranks.empty() ? nullptr : ranks.data(), ranks.size(),
                              timeout_ms, &made) != GRADKEEL_OK) {
      throw Error(gradkeel_last_error());
    }
    return {gpu, {made, gradkeel_group_release}};
  }

  int rank;
  int size = 0;
  std::shared_ptr<TestGpu> gpu;
  std::shared_ptr<gradkeel_client> client;
  TestGroup world;
};

enum class Ranks : uint8_t { kOnCpus, kOnGpus };

// Between pods that are far apart, each long call in each pod takes another number of slots, whatever the
// real round trip.
class TestCpuBackend final : public cpu::CpuBackend {
 public:
  explicit TestCpuBackend(bool is_far) : is_far_(is_far) {}

  size_t slots_for(Clock::duration round_trip, int pods) const override {
    constexpr std::array kChoices{kMaxSlots, 3 * kSlots, 2 * kSlots, kMaxSlots, kSlots};
    return is_far_ ? kChoices[calls_++ % kChoices.size()] : CpuBackend::slots_for(round_trip, pods);
  }

 private:
  const bool is_far_;
  mutable std::atomic<size_t> calls_ = 0;
};

// A suite's parameter.
struct JobShape {
  const char* layout = "";
  Ranks kind = Ranks::kOnCpus;
  LinkSettings links;
  bool is_far = false;
};

inline std::string shape_name(const testing::TestParamInfo<JobShape>& shape) {
  return cat(shape.param.kind == Ranks::kOnGpus ? "nccl_" : "cpu_", join(split(shape.param.layout, ','), "_"),
             shape.param.links.compression == Compression::kBfloat16 ? "_bfloat16" : "",
             shape.param.links.encryption == Encryption::kTls ? "_tls" : "",
             shape.param.is_far ? "_far" : "");
}

// Real servers on loopback with threads for ranks, so that the sanitizers see all of it.
class JobInProcess {
 public:
  explicit JobInProcess(const std::string& layout, Ranks kind = Ranks::kOnCpus, nccl::Setting setting = {},
                        const placement::Rules& rules = {}, const std::set<int>& absent_workers = {},
                        LinkSettings link_settings = {}, bool is_far = false)
      : ranks(RankMap::parse(layout)), links(link_settings), backend_(is_far) {
    // Small slots, so that a test's tensors take many steps.
    setting.layout.slot_bytes = kSlotBytes;
    setting.world_size = ranks.world_size();
    if (!setting.on_stuck) setting.on_stuck = [](const std::string& cause) { ADD_FAILURE() << cause; };
    std::vector<Fd> listeners;
    for (int worker = 0; worker < ranks.workers(); ++worker) {
      addresses.push_back(local_address(listeners.emplace_back(listen_tcp({kLoopback})).get()));
    }
    for (int worker = 0; worker < ranks.workers(); ++worker) {
      if (absent_workers.contains(worker)) {
        listeners[worker] = Fd();
        continue;
      }
      Server::Config config{membership(worker), socket(worker)};
      config.placement = rules;
      if (kind == Ranks::kOnGpus) {
        setting.first_rank = ranks.first_rank(worker);
        for (int local = 0; local < ranks.ranks_of(worker); ++local)
          config.gpus.push_back(gpu_of_rank(setting.first_rank + local));
        setting.uuids = config.gpus;
        config.make_gpu_backend = [setting](const Membership&, Failure& failure) {
          return nccl::make_backend(setting, failure);
        };
      }
      servers.push_back(std::make_unique<Server>(config, std::move(listeners[worker]), backend_,
                                                 metrics.emplace_back("job", "node")));
    }
  }

  explicit JobInProcess(const JobShape& shape)
      : JobInProcess(shape.layout, shape.kind, {}, {}, {}, shape.links, shape.is_far) {}

  Membership membership(int worker) const {
    return {"job-id", 0,      "the job's secret",
            ranks,    worker, [all = addresses](int other) { return all.at(other); },
            "",       links};
  }
  std::string socket(int worker) const { return cat(folder_.path, '/', worker); }
  TestRank connect(int rank) const { return {socket(ranks.worker_of(rank)), rank}; }

  // Ranks stay connected until all have returned.
  void on_each_rank(const std::function<void(const TestRank&)>& body) const {
    std::deque<TestRank> all;
    std::deque<std::jthread> threads;
    for (int rank = 0; rank < ranks.world_size(); ++rank)
      threads.emplace_back(body, std::cref(all.emplace_back(connect(rank))));
  }

  const RankMap ranks;
  const LinkSettings links;
  std::vector<Address> addresses;

 private:
  TemporaryFolder folder_;
  TestCpuBackend backend_;

 public:
  std::deque<Metrics> metrics;
  std::vector<std::unique_ptr<Server>> servers;
};

}  // namespace gradkeel
