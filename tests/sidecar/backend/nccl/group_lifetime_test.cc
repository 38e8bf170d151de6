// What the NCCL backend frees when a group is destroyed, and when it is itself. The tests stand in for the
// server, so that they decide when each pod drops its Group.

#include <array>

#include "common/cuda/memory.h"
#include "common/gpu/nvml.h"
#include "sidecar/backend/nccl/nccl_backend.h"
#include "support/errors.h"
#include "support/eventually.h"
#include "support/test_gpu.h"

namespace gradkeel {
namespace {

constexpr uint64_t kCommunicatorBytes = uint64_t{64} << 20;  // as simulator() describes the machine

// Between two pods. All that the backend sends is a communicator's id, from the first pod to the second.
class IdExchange final : public Exchange {
 public:
  IdExchange(const Group& group, std::vector<std::byte>& in_transit)
      : Exchange(static_cast<int>(group.pods.size()), group.own), in_transit_(in_transit) {}

  void send(int /*pod*/, std::span<const Bytes> parts) override {
    in_transit_.assign(parts.front().begin(), parts.front().end());
  }
  Payload receive(int /*pod*/, size_t bytes) override {
    if (in_transit_.size() != bytes) throw Error("no id was sent");
    Payload payload(bytes);
    std::ranges::copy(std::exchange(in_transit_, {}), payload.data());
    return payload;
  }
  std::unique_ptr<Receive> post(int /*pod*/, size_t /*bytes*/, Parts /*parts*/,
                                std::function<void()> /*on_over*/) override {
    throw Error("the backend waits for the id");
  }

 private:
  std::vector<std::byte>& in_transit_;
};

// The backends of two pods, with ranks 0 and 1 in the first and rank 2 in the second.
class TwoPods {
 public:
  static constexpr int kRanks = 3;
  using Groups = std::array<std::shared_ptr<const Group>, 2>;  // by pod

  static void fail_test(const std::string& cause) { ADD_FAILURE() << cause; }

  explicit TwoPods(Milliseconds abort_timeout = 120s,
                   const std::function<void(const std::string&)>& on_stuck = fail_test) {
    for (const int pod : {0, 1}) {
      nccl::Setting setting{
          .first_rank = ranks_.first_rank(pod), .world_size = kRanks, .layout = {.slot_bytes = kSlotBytes}};
      for (int local = 0; local < ranks_.ranks_of(pod); ++local)
        setting.uuids.push_back(gpu_of_rank(setting.first_rank + local));
      setting.abort_timeout = abort_timeout;
      setting.on_stuck = on_stuck;
      setting.on_buffer = [this](int rank, uint64_t bytes) { buffer_bytes.at(rank) = bytes; };
      backends[pod] = nccl::make_backend(setting, failure);
    }
    for (int rank = 0; rank < kRanks; ++rank) {
      regions_.push_back(std::make_shared<Region>(kRanks));
      buffers_.push_back(&backends[ranks_.worker_of(rank)]->open_buffer(rank));
    }
  }

  Groups new_group() const {
    const std::vector members{0, 1, 2};
    return {std::make_shared<Group>(members, ranks_, 0), std::make_shared<Group>(members, ranks_, 1)};
  }

  // Every rank gives its number plus 1 to an all-reduce.
  void start_sum(const Groups& groups) {
    for (const int pod : {0, 1}) {
      GroupCall call{groups[pod]};
      for (const int rank : groups[pod]->own_pod().positions) {
        const int32_t value = rank + 1;
        at_slot_of(steps_, rank, [&](CUdeviceptr slot, TestGpu& gpu) {
          int32_t input = value;
          copy(reinterpret_cast<CUdeviceptr>(gpu.upload({&input, sizeof input}).data), slot);
        });
        regions_[rank]->control().gpu_steps_staged = steps_ + 1;
        const Signature sum{.bytes = sizeof value, .op = Op::kAllReduce, .type = DType::kInt32, .on_gpu = 1};
        call.local.push_back(
            {rank, rank, regions_[rank], {.signature = sum, .first_step = steps_, .group_size = kRanks}});
      }
      const auto collective = std::make_shared<Collective>(
          std::move(call), sizeof(int32_t), Backends{*backends[pod], backends[pod].get()},
          [this](const GroupCall& of, uint64_t) { return std::make_unique<IdExchange>(*of.group, id_); },
          failure, [](const Collective&) {});
      for (int index = 0; const Participant& rank : collective->call.local)
        rank.executor->run(collective, rank, index++);
    }
    ++steps_;
  }

  void expect_sum() {
    for (int rank = 0; rank < kRanks; ++rank) {
      const Control& control = regions_[rank]->control();
      ASSERT_TRUE(eventually([&] { return control.gpu_steps_done == steps_ || failure.is_set(); }));
      ASSERT_EQ(failure.message(), "");
      at_slot_of(steps_ - 1, rank, [](CUdeviceptr slot, TestGpu& gpu) {
        int32_t sum = 0;
        gpu.download({reinterpret_cast<void*>(slot), sizeof sum}, &sum);  // NOLINT(performance-no-int-to-ptr)
        EXPECT_EQ(sum, 6);
      });
    }
  }

  // A new group, after a collective on it.
  Groups used_group() {
    Groups groups = new_group();
    start_sum(groups);
    expect_sum();
    return groups;
  }

  Failure failure;
  std::array<uint64_t, kRanks> buffer_bytes{};
  std::array<std::unique_ptr<GpuBackend>, 2> backends;

 private:
  void at_slot_of(uint64_t step, int rank, const std::function<void(CUdeviceptr, TestGpu&)>& body) const {
    TestGpu gpu(gpu_of_rank(rank));
    const cuda::Context::Scope scope(gpu.context);
    const cuda::SharedMemory memory(gpu.context, buffers_[rank]->file,
                                    buffers_[rank]->layout.allocated_bytes);
    body(memory.address() + buffers_[rank]->layout.slot(step % kGpuSlots), gpu);
  }

  static void copy(CUdeviceptr from, CUdeviceptr to) {
    GRADKEEL_CUDA(cuMemcpyDtoDAsync, to, from, sizeof(int32_t), nullptr);
    GRADKEEL_CUDA(cuStreamSynchronize, nullptr);
  }

  const RankMap ranks_ = RankMap::parse("2,1");
  std::vector<std::shared_ptr<Region>> regions_;
  std::vector<const SharedGpuBuffer*> buffers_;
  std::vector<std::byte> id_;
  uint64_t steps_ = 0;
};

class GroupLifetime : public testing::Test {
 protected:
  void SetUp() override {
    if (simulator() == nullptr) GTEST_SKIP() << "only the simulator counts communicators";
    ASSERT_EQ(live(), 0);
  }
  void TearDown() override {
    if (simulator() != nullptr) simulator()->set_faults("");
  }

  static int live() { return simulator()->live_communicators(); }
  static bool live_falls_to(int count) {
    return eventually([&] { return live() == count; });
  }
  static uint64_t used_bytes() {
    uint64_t total = 0;
    for (int rank = 0; rank < TwoPods::kRanks; ++rank)
      total += gpu::Nvml().memory({.uuid = gpu_of_rank(rank)}).used;
    return total;
  }
  static size_t faults_fired() { return simulator()->records("fault").size(); }
};

TEST_F(GroupLifetime, ManyGroupsLeaveNoCommunicatorAndNoDeviceMemory) {
  TwoPods pods;
  const uint64_t idle = used_bytes();
  for (int round = 0; round < 25; ++round) {
    {
      const TwoPods::Groups groups = pods.used_group();
      pods.start_sum(groups);
      pods.expect_sum();
      ASSERT_EQ(live(), 3);
      ASSERT_EQ(used_bytes(), idle + 3 * kCommunicatorBytes);
    }
    ASSERT_TRUE(live_falls_to(0));
    ASSERT_EQ(used_bytes(), idle);
  }
}

TEST_F(GroupLifetime, AGroupThatIsDroppedDuringACollectiveLastsUntilThatEnds) {
  TwoPods pods;
  simulator()->set_faults("ncclAllReduce:stall");
  const size_t before = faults_fired();
  pods.start_sum(pods.new_group());
  ASSERT_TRUE(eventually([&] { return faults_fired() == before + 3; }));
  EXPECT_EQ(live(), 3);
  simulator()->set_faults("");
  pods.expect_sum();
  EXPECT_TRUE(live_falls_to(0));
}

TEST_F(GroupLifetime, APodFreesItsEndWhetherTheOtherKeepsItsGroupOrIsGone) {
  TwoPods pods;
  TwoPods::Groups first = pods.used_group();
  TwoPods::Groups second = pods.used_group();
  first[0].reset();
  EXPECT_TRUE(live_falls_to(4));
  pods.backends[1].reset();
  EXPECT_EQ(live(), 2);
  second[0].reset();
  EXPECT_TRUE(live_falls_to(0));
  EXPECT_EQ(pods.failure.message(), "");
}

TEST_F(GroupLifetime, ACommunicatorThatBlocksAsItEndsHoldsUpNoOtherGroup) {
  for (const char* fault : {"ncclCommFinalize:stall,times=3", "ncclCommDestroy:hang,times=3"}) {
    TwoPods pods;
    const size_t before = faults_fired();
    simulator()->set_faults(fault);
    pods.used_group();
    EXPECT_TRUE(eventually([&] { return faults_fired() == before + 3; })) << fault;
    pods.used_group();
    EXPECT_TRUE(live_falls_to(3)) << fault;
    simulator()->set_faults("");
    EXPECT_TRUE(live_falls_to(0)) << fault;
  }
}

TEST_F(GroupLifetime, ACommunicatorThatFailsAsItEndsIsAbortedAndTheJobGoesOn) {
  TwoPods pods;
  simulator()->set_faults("ncclCommFinalize:async=6");
  pods.used_group();
  EXPECT_TRUE(live_falls_to(0));
  simulator()->set_faults("");
  pods.used_group();
}

TEST_F(GroupLifetime, AFailureOfTheJobAbortsACommunicatorThatCannotFinalize) {
  TwoPods pods;
  const size_t before = faults_fired();
  simulator()->set_faults("ncclCommFinalize:stall");
  pods.used_group();
  ASSERT_TRUE(eventually([&] { return faults_fired() == before + 3; }));
  pods.failure.set("a pod is gone");
  EXPECT_TRUE(live_falls_to(0));
}

TEST_F(GroupLifetime, TheBufferStaysMappedWhileAKernelOutlivesItsAbort) {
  std::atomic<bool> has_waited = false;
  TwoPods pods(200ms, [&](const std::string&) {
    has_waited = true;
    simulator()->set_faults("");
  });
  const TwoPods::Groups groups = pods.used_group();
  const size_t faults = faults_fired();
  const std::vector<std::string> misuses = simulator()->records("misuse");
  simulator()->set_faults("ncclAllReduce:stall;ncclCommAbort:stall;cuEventRecord:stall");
  pods.start_sum(groups);
  // Each rank launches its kernel, and records an event once the kernel is on the stream.
  ASSERT_TRUE(eventually([&] { return faults_fired() == faults + 6; }));
  pods.failure.set("a rank is gone");
  pods.backends = {};
  EXPECT_TRUE(has_waited);
  EXPECT_EQ(simulator()->records("misuse"), misuses);
}

// The groups outlive their backends here, and are destroyed last.
TEST_F(GroupLifetime, DestroyingTheBackendFreesEverythingAndAnotherCanBeMade) {
  const uint64_t unused = used_bytes();
  for (const bool fails : {true, false, true}) {
    TwoPods pods;
    const TwoPods::Groups groups = pods.used_group();
    if (fails) {
      simulator()->set_faults("ncclAllReduce:stall,gpu=4");
      pods.start_sum(groups);
      pods.failure.set("a rank is gone");
    }
    EXPECT_THAT(pods.buffer_bytes, testing::Each(testing::Gt(0)));
    pods.backends = {};
    EXPECT_EQ(live(), 0);
    EXPECT_EQ(used_bytes(), unused);
    EXPECT_THAT(pods.buffer_bytes, testing::Each(0));
    simulator()->set_faults("");
  }
}

}  // namespace
}  // namespace gradkeel
