// Shared buffers, which the sidecar reduces where they lie.

#include <unistd.h>

#include <numeric>
#include <random>

#include "support/job_in_process.h"

namespace gradkeel {
namespace {

// Enough for the ranks of one pod to leave it to the sidecar, with an odd end.
constexpr size_t kLargeCount = 17 * kSlotBytes / sizeof(int32_t) + 3;

template <typename T = int32_t>
std::span<T> shared_array(const TestRank& me, size_t count) {
  void* data = nullptr;
  EXPECT_EQ(result_of(gradkeel_alloc(me.client.get(), count * sizeof(T), &data)), "ok");
  return {static_cast<T*>(data), count};
}

template <typename T>
Pending start_in_place(const TestGroup& group, std::span<T> data,
                       gradkeel_call call = {.type = GRADKEEL_INT32}) {
  return group.start(call, {{data.data(), data.size_bytes()}}, {{data.data(), data.size_bytes()}});
}

uint64_t bytes_in_slots(JobInProcess& job, int rank) {
  const std::string text = job.metrics[job.ranks.worker_of(rank)].scrape();
  for (const std::string& line : split(text, '\n')) {
    if (line.find("holder=\"aggregation\"") != std::string::npos &&
        line.find(cat("rank=\"", rank, '"')) != std::string::npos) {
      return static_cast<uint64_t>(std::stod(line.substr(line.rfind(' '))));
    }
  }
  throw Error("no such series");
}

class SharedBuffer : public testing::TestWithParam<JobShape> {
 protected:
  JobInProcess job{GetParam().layout};
  const int size = job.ranks.world_size();
};
INSTANTIATE_TEST_SUITE_P(, SharedBuffer, testing::Values(JobShape{"1"}, JobShape{"3"}, JobShape{"2,1"}),
                         shape_name);

TEST_P(SharedBuffer, AnyPartOfOneIsReducedWhereItLies) {
  job.on_each_rank([&](const TestRank& me) {
    const std::span whole = shared_array(me, kLargeCount + 2);
    for (const size_t count : {size_t{1}, kLargeCount}) {
      std::iota(whole.begin(), whole.end(), me.rank);
      std::vector<int32_t> expected(whole.begin(), whole.end());
      for (size_t i = 1; i <= count; ++i)
        expected[i] = static_cast<int32_t>(size * i) + size * (size - 1) / 2;
      ASSERT_EQ(start_in_place(me.world, whole.subspan(1, count)).wait(), "ok");
      EXPECT_TRUE(std::ranges::equal(whole, expected)) << count;
    }
    EXPECT_LT(bytes_in_slots(job, me.rank), kSlotBytes);
    EXPECT_EQ(result_of(gradkeel_free(me.client.get(), whole.data())), "ok");
  });
}

// Shared on all ranks, on some, and on none; then a tensor so small that it is copied eagerly.
TEST_P(SharedBuffer, EveryPathGivesTheSameBits) {
  job.on_each_rank([&](const TestRank& me) {
    const std::span shared = shared_array<float>(me, kLargeCount);
    std::vector<float> start(kLargeCount);
    std::minstd_rand random(me.rank + 1);
    for (float& value : start) value = std::uniform_real_distribution<float>(-1e3, 1e3)(random);
    for (const int reduction : {GRADKEEL_SUM, GRADKEEL_PREMUL_SUM, GRADKEEL_AVERAGE}) {
      const gradkeel_call call{.type = GRADKEEL_FLOAT32, .reduction = reduction, .factor = 0.3 + me.rank};
      const auto reduced = [&](bool is_shared, size_t count) {
        std::vector<float> ordinary(count);
        const std::span data = is_shared ? shared : std::span(ordinary);
        std::copy_n(start.begin(), count, data.begin());
        EXPECT_EQ(start_in_place(me.world, data, call).wait(), "ok");
        return std::vector(data.begin(), data.end());
      };
      const std::vector<float> first = reduced(true, kLargeCount);
      EXPECT_TRUE(reduced(me.rank == 0, kLargeCount) == first);
      EXPECT_TRUE(reduced(false, kLargeCount) == first);
      if (job.ranks.workers() == 1) {
        EXPECT_TRUE(std::ranges::equal(reduced(false, 1000), std::span(first).first(1000)));
      }
    }
  });
}

TEST(Overlap, AnOutputMayLieAnywhereInTheInputs) {
  constexpr size_t kPart = 3 * kSlots * kSlotBytes / sizeof(int32_t);
  for (const char* layout : {"2", "1,1"}) {
    JobInProcess(layout).on_each_rank([&](const TestRank& me) {
      std::vector<int32_t> values(2 * kPart);
      std::vector<int32_t> expected(values.size());
      const gradkeel_buffer middle{&values[kPart / 2], kPart * sizeof(int32_t)};

      std::iota(values.begin(), values.end(), me.rank);
      ASSERT_EQ(me.world.run({.op = GRADKEEL_ALLGATHER}, {middle}, {buffer(values)}), "ok");
      for (size_t i = 0; i < values.size(); ++i)
        expected[i] = static_cast<int32_t>(kPart / 2 + i % kPart + i / kPart);
      EXPECT_TRUE(values == expected);

      std::iota(values.begin(), values.end(), me.rank);
      expected = values;
      const gradkeel_call scatter{.op = GRADKEEL_REDUCE_SCATTER, .type = GRADKEEL_INT32};
      ASSERT_EQ(me.world.run(scatter, {buffer(values)}, {middle}), "ok");
      for (size_t i = 0; i < kPart; ++i)
        expected[kPart / 2 + i] = static_cast<int32_t>(2 * (me.rank * kPart + i) + 1);
      EXPECT_TRUE(values == expected);
    });
  }
}

TEST(SharedAndOrdinaryData, AreUnchangedByADisagreement) {
  JobInProcess("2").on_each_rank([](const TestRank& me) {
    std::vector<int32_t> ordinary(kLargeCount + 1);
    const std::span data = me.rank == 0 ? shared_array(me, kLargeCount) : std::span(ordinary);
    std::ranges::fill(data, 1);
    EXPECT_THAT(start_in_place(me.world, data).wait(), HasSubstr("ranks disagree"));
    EXPECT_EQ(std::ranges::count(data, 1), std::ssize(data));
  });
}

TEST(Allocation, BadRequestsAreRefusedAndHarmNothing) {
  const JobInProcess job("1");
  const TestRank me = job.connect(0);
  void* data = nullptr;
  EXPECT_THAT(result_of(gradkeel_alloc(me.client.get(), UINT64_MAX, &data)), HasSubstr("out of memory"));
  const std::span array = shared_array(me, 2);
  EXPECT_THAT(result_of(gradkeel_free(me.client.get(), &array[1])), HasSubstr("not from gradkeel_alloc"));
  EXPECT_EQ(result_of(gradkeel_free(me.client.get(), array.data())), "ok");
  EXPECT_THAT(result_of(gradkeel_free(me.client.get(), array.data())), HasSubstr("freed already"));
  EXPECT_EQ(me.world.barrier(), "ok");
}

TEST(Allocation, TheSidecarHoldsOnlySoManyBuffersForARank) {
  BufferTable table;
  for (uint64_t buffer = 1; buffer <= BufferTable::kMaxBuffers; ++buffer) table.make(buffer, 1);
  EXPECT_THAT(error_of([&] { table.make(0, 1); }), HasSubstr("at most 4096 shared buffers"));
  table.free(1);
  EXPECT_TRUE(table.make(1, 1));
}

// Rank 1 of two writes to its shared memory by hand, as a rank whose memory is corrupt might.
class FaultyRank : public testing::Test {
 protected:
  static constexpr uint64_t kBytes = kLargeCount * sizeof(int32_t);

  Message send_request(const Request& request) const {
    connection->channel.send(MessageType::kRequest, bytes_of(request));
    return connection->channel.receive().value();
  }

  void post(const BufferPlace& place) const {
    const std::array members{0, 1};
    std::ranges::copy(members, region.members().begin());
    const Signature call{
        stable_hash("world") ^ digest_of(members), 0, kBytes, 0, Op::kAllReduce, DType::kInt32};
    control.call = {.signature = call, .group_size = 2, .place = place};
    ++control.in_flight;
    ++control.calls_posted;
    control.for_sidecar.notify();
  }

  JobInProcess job{"1,1"};
  std::vector<int32_t> ones = std::vector<int32_t>(kLargeCount, 1);
  const TestRank healthy = job.connect(0);
  std::optional<SidecarConnection> connection = join_sidecar(job.socket(1), {.rank = 1});
  const Region region{2, std::move(connection->region)};
  Control& control = region.control();
};

class BadPlace : public FaultyRank, public testing::WithParamInterface<BufferPlace> {};
INSTANTIATE_TEST_SUITE_P(, BadPlace,
                         testing::Values(BufferPlace{2, 0}, BufferPlace{1, 8}, BufferPlace{1, 1},
                                         BufferPlace{1, UINT64_MAX - 3}));

TEST_P(BadPlace, FailsTheJobBeforeAnyDataIsChanged) {
  send_request({Request::Kind::kMakeBuffer, 1, kBytes + 4});
  post(GetParam());
  const std::span data = shared_array(healthy, kLargeCount);
  std::ranges::fill(data, 1);
  EXPECT_THAT(start_in_place(healthy.world, data, {.type = GRADKEEL_INT32}).wait(),
              HasSubstr("rank 1 made an impossible call: allreduce #0"));
  EXPECT_TRUE(std::ranges::equal(data, ones));
}

TEST_F(FaultyRank, CannotShrinkSharedMemory) {
  EXPECT_NE(::ftruncate(send_request({Request::Kind::kMakeBuffer, 1, kBytes}).attachment.get(), 0), 0);
  EXPECT_NE(::ftruncate(send_request({Request::Kind::kHoldGroupMemory, 1, kBytes}).attachment.get(), 0), 0);
}

TEST(FreedDuringACollective, TheSidecarKeepsTheBufferUntilItIsDone) {
  const JobInProcess job("1,1");
  job.on_each_rank([](const TestRank& me) {
    const std::span data = shared_array(me, 4 * kLargeCount);
    std::ranges::fill(data, 1);
    const Pending sum = start_in_place(me.world, data);
    if (me.rank == 0) {
      while (std::atomic_ref(data[0]).load() == 1) std::this_thread::yield();
      EXPECT_EQ(result_of(gradkeel_free(me.client.get(), data.data())), "ok");
    }
    EXPECT_EQ(sum.wait(), "ok");
    if (me.rank == 1) {
      EXPECT_EQ(std::ranges::count(data, 2), std::ssize(data));
    }
  });
}

}  // namespace
}  // namespace gradkeel
