// Collectives that the ranks of one pod compare and carry out among themselves. The random tests are seeded
// by their parameters.

#include <cfenv>
#include <fstream>
#include <numeric>
#include <random>

#include "sidecar/server/group_files.h"
#include "support/eventually.h"
#include "support/job_in_process.h"
#include "trainer/client/group_memory.h"

namespace gradkeel {
namespace {

using client::Announcement;
using client::GroupMemory;
using client::MemberState;
using client::WaitPolicy;
using Ints = std::vector<int32_t>;

// More steps than there are staging buffers, and an odd end.
constexpr size_t kFusedCount = 9 * GroupMemory::kStagingBytes / sizeof(int32_t) + 3;

// Of the series that has this name and these labels.
double metric(JobInProcess& job, const std::string& name, const std::vector<std::string>& labels) {
  for (const std::string& line : split(job.metrics[0].scrape(), '\n')) {
    const auto has = [&](const std::string& label) { return line.find(label) != std::string::npos; };
    if (line.starts_with(name + '{') && std::ranges::all_of(labels, has))
      return std::stod(line.substr(line.rfind(' ')));
  }
  throw Error("no such series");
}

double bytes_in_slots(JobInProcess& job, int rank) {
  return metric(job, "gradkeel_device_memory_bytes", {"holder=\"aggregation\"", cat("rank=\"", rank, '"')});
}

// One call of a random program, drawn alike on all ranks. Every part differs by its call, sender and
// receiver.
class RandomCall {
 public:
  RandomCall(std::mt19937& random, int ranks, int own)
      : ranks_(ranks),
        own_(own),
        op_(static_cast<int>(random() % GRADKEEL_SEND)),
        root_(static_cast<int>(random() % ranks)),
        salt_(static_cast<int>(random() % 1000)) {
    const size_t edge = GroupMemory::kEagerBytes / sizeof(int32_t) / ranks / (size_t{1} << random() % 4);
    count_ = std::array<size_t, 5>{random() % 3, random() % 2000, edge - 20 + random() % 40, edge,
                                   random() % 300'000}[random() % 5];
    const bool has_input_for_each =
        op_ == GRADKEEL_REDUCE_SCATTER || op_ == GRADKEEL_SCATTER || op_ == GRADKEEL_ALLTOALL;
    const bool has_output_for_each =
        op_ == GRADKEEL_ALLGATHER || op_ == GRADKEEL_GATHER || op_ == GRADKEEL_ALLTOALL;
    for (int to = 0; to < (has_input_for_each ? ranks : 1); ++to) inputs_.push_back(part(own, to));
    for (int from = 0; from < (has_output_for_each ? ranks : 1); ++from)
      outputs_.emplace_back(length(from, own));
  }

  Pending start(const TestGroup& group, uint32_t flags) {
    Buffers inputs;
    Buffers outputs;
    for (Ints& each : inputs_) inputs.push_back(buffer(each));
    for (Ints& each : outputs_) outputs.push_back(buffer(each));
    return group.start({.flags = flags, .op = op_, .type = GRADKEEL_INT32, .peer = root_}, inputs, outputs);
  }

  bool is_right() const {
    for (int index = 0; std::cmp_less(index, outputs_.size()); ++index) {
      if (outputs_[index] != expected(index)) return false;
    }
    return true;
  }
  std::string describe() const { return cat("operation ", op_, " of ", count_, " from ", root_); }

 private:
  size_t length(int from, int to) const {
    return op_ == GRADKEEL_ALLTOALL ? count_ >> (from + 2 * to + salt_) % 3 * 4 : count_;
  }
  Ints part(int from, int to) const {
    Ints values(length(from, to));
    std::iota(values.begin(), values.end(), 1 + salt_ + 1000 * from * from + 10 * to);
    return values;
  }
  Ints sum(int to) const {
    Ints total(count_);
    for (int from = 0; from < ranks_; ++from)
      std::ranges::transform(total, part(from, to), total.begin(), std::plus());
    return total;
  }
  Ints expected(int index) const {
    const bool is_root = own_ == root_;
    if (op_ == GRADKEEL_ALLREDUCE || (op_ == GRADKEEL_REDUCE && is_root)) return sum(0);
    if (op_ == GRADKEEL_ALLGATHER || (op_ == GRADKEEL_GATHER && is_root)) return part(index, 0);
    if (op_ == GRADKEEL_BROADCAST && !is_root) return part(root_, 0);
    if (op_ == GRADKEEL_REDUCE_SCATTER) return sum(own_);
    if (op_ == GRADKEEL_SCATTER) return part(root_, own_);
    return op_ == GRADKEEL_ALLTOALL ? part(index, own_) : Ints(count_);
  }

  const int ranks_;
  const int own_;
  const int op_;
  const int root_;
  const int salt_;
  size_t count_ = 0;
  std::vector<Ints> inputs_;
  std::vector<Ints> outputs_;
};

class WithinAPod : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, WithinAPod, testing::Values(1, 2, 3, 5));

// The calls of a batch follow each other with no pause, so a fast rank writes while a slow one still reads.
TEST_P(WithinAPod, RandomCallsOfEveryKindAndSizeGiveTheRightResultsWithoutTheSlots) {
  JobInProcess job(cat(GetParam()));
  job.on_each_rank([&](const TestRank& me) {
    std::mt19937 shared(GetParam());
    std::mt19937 own(100 + me.rank);
    for (int batch = 0; batch < 12; ++batch) {
      std::deque<RandomCall> calls;
      for (int call = 0; call < 15; ++call) calls.emplace_back(shared, me.size, me.rank);
      std::deque<Pending> started;
      for (RandomCall& call : calls) {
        const bool waits = own() % 2 == 0;
        const Pending& work = started.emplace_back(call.start(me.world, waits ? GRADKEEL_WILL_WAIT : 0));
        if (waits) work.wait();
        if (own() % 8 == 0) gradkeel_group_free_resources(me.world.handle.get());
      }
      for (const Pending& work : started) ASSERT_EQ(work.wait(), "ok");
      for (const RandomCall& call : calls) EXPECT_TRUE(call.is_right()) << call.describe();
    }
    EXPECT_LT(bytes_in_slots(job, me.rank), kSlotBytes);
  });
}

TEST(EagerCopy, GivesTheSameBitsThoughOneRankRoundsOtherwise) {
  std::vector<std::vector<float>> sums(3, std::vector<float>(100));
  JobInProcess("3").on_each_rank([&](const TestRank& me) {
    std::vector<float>& values = sums[me.rank];
    std::minstd_rand random(me.rank + 1);
    for (float& value : values) value = std::uniform_real_distribution<float>(-1e3, 1e3)(random);
    const int rounding = me.rank == 1 ? FE_UPWARD : FE_TONEAREST;
    std::fesetround(rounding);
    const gradkeel_buffer data = buffer(values);
    const gradkeel_call call{.size = sizeof call,
                             .type = GRADKEEL_FLOAT32,
                             .input_count = 1,
                             .output_count = 1,
                             .inputs = &data,
                             .outputs = &data};
    EXPECT_EQ(result_of(gradkeel_run(me.world.handle.get(), &call)), "ok");
    const volatile float tiny = 1e-20F;
    EXPECT_EQ(1.0F + tiny > 1.0F, rounding == FE_UPWARD) << "the rank keeps its own mode";
  });
  EXPECT_EQ(sums[1], sums[0]);
  EXPECT_EQ(sums[2], sums[0]);
}

TEST(BothCopies, TakeStridedAndUnalignedData) {
  JobInProcess("3").on_each_rank([&](const TestRank& me) {
    for (const size_t count : {size_t{101}, kFusedCount}) {
      const std::array<int64_t, 1> shape{static_cast<int64_t>(count)};
      const std::array<int64_t, 1> strides{2 * sizeof(int32_t)};
      Ints spaced(2 * count);
      std::iota(spaced.begin(), spaced.end(), me.rank);
      std::vector<char> odd(count * sizeof(int32_t) + 1);
      const gradkeel_buffer strided{spaced.data(), odd.size() - 1, 1, shape.data(), strides.data()};
      const gradkeel_buffer unaligned{odd.data() + 1, odd.size() - 1};
      const gradkeel_call average{.type = GRADKEEL_INT32, .reduction = GRADKEEL_AVERAGE};
      ASSERT_EQ(me.world.run(average, {strided}, {unaligned}), "ok");
      ASSERT_EQ(me.world.run({.type = GRADKEEL_INT32}, {unaligned}, {strided}), "ok");
      Ints expected(spaced.size());
      for (int i = 0; i < std::ssize(expected); ++i) expected[i] = i % 2 == 0 ? 3 * (i + 1) : i + me.rank;
      EXPECT_TRUE(spaced == expected) << count;
    }
  });
}

// The larger is enough to go past the caches.
TEST(BothCopies, GatherInPlaceAndFromStridedData) {
  JobInProcess("3").on_each_rank([&](const TestRank& me) {
    for (const size_t part : {size_t{101}, 3 * kFusedCount}) {
      Ints expected(3 * part);
      std::iota(expected.begin(), expected.end(), 1);
      Ints all(expected.size());
      const std::span own = std::span(all).subspan(me.rank * part, part);
      std::iota(own.begin(), own.end(), me.rank * part + 1);
      ASSERT_EQ(me.world.run({.op = GRADKEEL_ALLGATHER}, {{own.data(), own.size_bytes()}}, {buffer(all)}),
                "ok");
      EXPECT_TRUE(all == expected) << part;

      Ints spaced(2 * part);
      for (size_t i = 0; i < part; ++i) spaced[2 * i] = own[i];
      const std::array<int64_t, 1> shape{static_cast<int64_t>(part)};
      const std::array<int64_t, 1> strides{2 * sizeof(int32_t)};
      const gradkeel_buffer strided{spaced.data(), own.size_bytes(), 1, shape.data(), strides.data()};
      std::ranges::fill(all, 0);
      ASSERT_EQ(me.world.run({.op = GRADKEEL_ALLGATHER}, {strided}, {buffer(all)}), "ok");
      EXPECT_TRUE(all == expected) << part;
    }
  });
}

TEST(BothCopies, LeaveEveryOutputAloneIfOneRankWouldTakeTheOther) {
  for (const int op : {GRADKEEL_ALLREDUCE, GRADKEEL_BROADCAST, GRADKEEL_ALLGATHER, GRADKEEL_ALLTOALL}) {
    JobInProcess("2").on_each_rank([&](const TestRank& me) {
      Ints input(me.rank == 0 ? 2 : 2 * kFusedCount, 1);
      Ints output((op == GRADKEEL_ALLGATHER ? 2 : 1) * input.size());
      EXPECT_THAT(me.world.run({.op = op, .type = GRADKEEL_INT32}, {buffer(input)}, {buffer(output)}),
                  HasSubstr("ranks disagree"));
      EXPECT_TRUE(output == Ints(output.size())) << op;
    });
  }
}

TEST(APlacementWithOwners, LeavesAnAllReducesSumsToTheSidecar) {
  JobInProcess job("2", Ranks::kOnCpus, {}, placement::from_word("pinned;1", 2));
  job.on_each_rank([&](const TestRank& me) {
    Ints values(kFusedCount, 1);
    EXPECT_EQ(me.world.sum(values), "ok");
    EXPECT_TRUE(values == Ints(kFusedCount, 2));
    EXPECT_GT(bytes_in_slots(job, me.rank), kSlotBytes);
  });
}

TEST(ACallOnTheHost, IsToldFromOneOnTheGpu) {
  const JobInProcess job("2", Ranks::kOnGpus);
  const std::array ranks{job.connect(0), job.connect(1)};
  Ints on_host{1};
  Ints on_gpu{1};
  const Pending unmet = ranks[1].world.start({.type = GRADKEEL_INT32}, {buffer(on_gpu)}, {buffer(on_gpu)});
  EXPECT_EQ(
      ranks[0].world.as_given().sum(on_host),
      "ranks disagree: rank 0 called allreduce #0 (1 x int32, sum); rank 1 called allreduce #0 (1 x int32, "
      "sum, on the GPU)");
}

TEST(TheMetrics, CountEveryCallOnceAndBlameTheLateRank) {
  JobInProcess job("2");
  {
    const std::array ranks{job.connect(0), job.connect(1)};
    const Pending early = ranks[0].world.start({.flags = GRADKEEL_WILL_WAIT, .op = GRADKEEL_BARRIER});
    ASSERT_EQ(early.wait(300), "pending");
    ASSERT_EQ(ranks[1].world.barrier(), "ok");
    ASSERT_EQ(early.wait(), "ok");
    EXPECT_EQ(metric(job, "gradkeel_rank_late_seconds_total", {"rank=\"0\""}), 0);
    EXPECT_GT(metric(job, "gradkeel_rank_late_seconds_total", {"rank=\"1\""}), 0);
  }
  // By the ranks' next processes, and more than the call log holds.
  job.on_each_rank([](const TestRank& me) {
    Ints zeros(3);
    for (size_t call = 0; call < 2 * CallLog::kCalls; ++call) ASSERT_EQ(me.world.sum(zeros), "ok");
  });
  const std::vector<std::string> labels{"op=\"allreduce\"", "rank=\"1\""};
  EXPECT_EQ(metric(job, "gradkeel_collective_duration_seconds_count", labels), 2 * CallLog::kCalls);
  EXPECT_EQ(metric(job, "gradkeel_collective_bytes_total", labels), 2 * CallLog::kCalls * 12);
}

TEST(TheMetrics, CountTheWaitBeforeACallGoesToTheSidecar) {
  JobInProcess job("2", Ranks::kOnCpus, {}, placement::from_word("pinned;1", 2));
  const std::array ranks{job.connect(0), job.connect(1)};
  std::array values{Ints{1}, Ints{2}};
  const Pending early = ranks[0].world.start({.flags = GRADKEEL_WILL_WAIT, .type = GRADKEEL_INT32},
                                             {buffer(values[0])}, {buffer(values[0])});
  ASSERT_EQ(early.wait(1), "pending");
  ASSERT_EQ(early.wait(200), "pending");
  ASSERT_EQ(ranks[1].world.sum(values[1]), "ok");
  ASSERT_EQ(early.wait(), "ok");
  EXPECT_GE(metric(job, "gradkeel_collective_duration_seconds_sum", {"op=\"allreduce\"", "rank=\"0\""}), 0.2);
}

TEST(ARankThatWaitsForAnother, FailsWhenItsSidecarEnds) {
  JobInProcess job("2");
  const std::array ranks{job.connect(0), job.connect(1)};
  const Pending barrier = ranks[0].world.start({.op = GRADKEEL_BARRIER});
  ASSERT_EQ(barrier.wait(20), "pending");
  job.servers[0].reset();
  EXPECT_THAT(barrier.wait(), HasSubstr("sidecar"));
}

TEST(RunningACall, MakesAHandleOnlyIfItIsUnfinished) {
  const JobInProcess job("2");
  const std::array ranks{job.connect(0), job.connect(1)};
  const gradkeel_call barrier{.size = sizeof barrier, .op = GRADKEEL_BARRIER};
  std::array<gradkeel_work*, 2> works{};
  EXPECT_EQ(gradkeel_run_for(ranks[0].world.handle.get(), &barrier, 1, &works.front()), GRADKEEL_PENDING);
  EXPECT_EQ(gradkeel_run_for(ranks[1].world.handle.get(), &barrier, 60'000, &works.back()), GRADKEEL_OK);
  EXPECT_EQ(works.back(), nullptr);
  EXPECT_EQ(result_of(gradkeel_wait(works.front(), GRADKEEL_FOREVER)), "ok");
  gradkeel_work_release(works.front());
}

size_t shared_mappings() {
  std::ifstream maps("/proc/self/maps");
  size_t count = 0;
  for (std::string line; std::getline(maps, line);)
    count += line.find("memfd:gradkeel") != std::string::npos ? 1 : 0;
  return count;
}

TEST(MoreGroupsThanGetMemory, GoThroughTheSidecarUntilOthersAreReleased) {
  const JobInProcess job("2");
  const std::array ranks{job.connect(0), job.connect(1)};
  const size_t before = shared_mappings();
  for (const char* round : {"first", "second"}) {
    std::deque<TestGroup> kept;
    for (size_t number = 0; number < GroupFiles::kMostFiles + 3; ++number) {
      std::array values{Ints{1}, Ints{2}};
      const std::string name = cat(round, number);
      const Pending first = kept.emplace_back(ranks[0].group(name.c_str(), {}))
                                .start({.type = GRADKEEL_INT32}, {buffer(values[0])}, {buffer(values[0])});
      ASSERT_EQ(kept.emplace_back(ranks[1].group(name.c_str(), {})).sum(values[1]), "ok");
      ASSERT_EQ(first.wait(), "ok");
      ASSERT_THAT(values, testing::Each(Ints{3}));
    }
    EXPECT_EQ(shared_mappings(), before + 2 * GroupFiles::kMostFiles);
    kept.clear();
    EXPECT_TRUE(eventually([&] { return shared_mappings() == before; }));
    // The sidecar answers each rank in order, so it has then taken all their releases.
    void* unused = nullptr;
    for (const TestRank& rank : ranks) {
      ASSERT_EQ(gradkeel_alloc(rank.client.get(), 1, &unused), GRADKEEL_OK);
      ASSERT_EQ(gradkeel_free(rank.client.get(), unused), GRADKEEL_OK);
    }
  }
}

TEST(WaitPolicy, SpinsOnlyWithACpuForEachRankAndSleepsSoonestUnderAQuota) {
  EXPECT_GT(WaitPolicy::choose(8, 64, 8).spins, 0);
  const WaitPolicy crowded = WaitPolicy::choose(8, 2, 2);
  const WaitPolicy limited = WaitPolicy::choose(8, 64, 2);
  EXPECT_EQ(crowded.spins, 0);
  EXPECT_EQ(limited.spins, 0);
  EXPECT_LT(limited.yield_for, crowded.yield_for);
  EXPECT_TRUE(crowded.is_crowded);
  EXPECT_FALSE(limited.is_crowded);
}

// Rank 1 of two announces a large sum by hand, and then does what a rank whose memory is corrupt might.
class RankByHand : public testing::Test {
 protected:
  RankByHand() {
    const Request request{Request::Kind::kHoldGroupMemory, id, GroupMemory::size_for(2)};
    connection->channel.send(MessageType::kRequest, bytes_of(request));
    memory.emplace(connection->channel.receive().value().attachment, 2, WaitPolicy());
    ++region.control().in_flight;
    Announcement& call = memory->members()[1].announcements[1];
    call.signature = {id, 0, kFusedCount * sizeof(int32_t), 0, Op::kAllReduce, DType::kInt32};
    call.number = 1;
  }

  void expect_sum_to_fail_when_it_ends(std::atomic<uint64_t> MemberState::* first_sign) {
    const Pending sum = healthy.world.start({.type = GRADKEEL_INT32}, {buffer(ones)}, {buffer(ones)});
    EXPECT_TRUE(eventually([&] { return (memory->members()[0].*first_sign).load() != 0; }));
    EXPECT_EQ(sum.wait(50), "pending");
    connection.reset();
    EXPECT_THAT(sum.wait(), HasSubstr("rank 1"));
    EXPECT_EQ(memory->members()[0].announcements[1].number.load(), 0U) << "a late rank could still finish it";
  }

  const uint64_t id = stable_hash("world") ^ digest_of(std::array{0, 1});
  JobInProcess job{"2"};
  Ints ones = Ints(kFusedCount, 1);
  const TestRank healthy = job.connect(0);
  std::optional<SidecarConnection> connection = join_sidecar(job.socket(0), {.rank = 1});
  const Region region{2, std::move(connection->region)};
  std::optional<GroupMemory> memory;
};

TEST_F(RankByHand, ThatEndsInAFusedCopyFailsTheOthers) {
  memory->members()[1].staged = 1;
  expect_sum_to_fail_when_it_ends(&MemberState::taken);
}

TEST_F(RankByHand, WithCorruptCountersNeitherCrashesAnotherNorLooksFinished) {
  memory->members()[1].staged = memory->members()[1].taken = UINT64_MAX;
  memory->members()[1].announcements[1].has_staged = 1;
  expect_sum_to_fail_when_it_ends(&MemberState::staged);
}

}  // namespace
}  // namespace gradkeel
