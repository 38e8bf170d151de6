// Sums that cross between pods as bfloat16: their error, their bits, and all that must stay exact.

#include <bit>
#include <cmath>
#include <random>

#include "support/job_in_process.h"

namespace gradkeel {
namespace {

using Floats = std::vector<float>;

constexpr LinkSettings kCompressed{.compression = Compression::kBfloat16};
constexpr double kRoundingError = 1.0 / 256;

// A rank's values, of both signs and over forty binary orders of magnitude.
Floats random_floats(int rank, size_t count) {
  std::minstd_rand random(rank + 1);
  Floats all(count);
  for (size_t i = 0; i < count; ++i)
    all[i] = std::ldexp(std::uniform_real_distribution<float>(-1, 1)(random), static_cast<int>(i % 40) - 20);
  return all;
}

bool have_same_bits(const Floats& a, const Floats& b) {
  return std::ranges::equal(std::as_bytes(std::span(a)), std::as_bytes(std::span(b)));
}

gradkeel_call float_call(int op, int reduction = GRADKEEL_SUM) {
  return {.op = op, .type = GRADKEEL_FLOAT32, .reduction = reduction};
}

class Compressed : public testing::TestWithParam<JobShape> {
 protected:
  Compressed() {
    for (int rank = 0; rank < size; ++rank) inputs.push_back(random_floats(rank, count));
  }

  // The result is that of the items from `first` on. It must be within the bound of docs/collectives.md, and
  // too far off for float32 alone.
  void expect_within_bound(const Floats& result, size_t first, int roundings, double factor = 1) const {
    double worst = 0;
    for (size_t i = 0; i < result.size(); ++i) {
      double exact = 0;
      double magnitudes = 0;
      for (const Floats& input : inputs) {
        exact += factor * input[first + i];
        magnitudes += std::abs(factor * input[first + i]);
      }
      const double error = std::abs(result[i] - exact) / magnitudes;
      ASSERT_FALSE(std::isnan(error));
      worst = std::max(worst, error);
    }
    EXPECT_LE(worst, std::pow(1 + kRoundingError, roundings) * std::pow(1 + 0x1p-24, size + 1) - 1);
    EXPECT_GT(worst, kRoundingError / 4);
  }

  JobInProcess job{GetParam()};
  const int size = job.ranks.world_size();
  const int rounds = round_count(job.ranks.workers());
  const size_t part = kSlotBytes / sizeof(float) / size + 7;  // so there is a whole step, and an odd one
  const size_t count = part * size;
  std::vector<Floats> inputs;
};
INSTANTIATE_TEST_SUITE_P(, Compressed,
                         testing::Values(JobShape{.layout = "1,1", .links = kCompressed},
                                         JobShape{.layout = "2,3", .links = kCompressed},
                                         JobShape{.layout = "1,2,1", .links = kCompressed},
                                         JobShape{.layout = "1,1,1,1,1", .links = kCompressed}),
                         shape_name);

TEST_P(Compressed, AnAllReduceIsWithinTheBoundAndGivesEveryRankTheSameBits) {
  const std::array<std::pair<int, double>, 3> factors{
      {{GRADKEEL_SUM, 1.0}, {GRADKEEL_AVERAGE, 1.0 / size}, {GRADKEEL_PREMUL_SUM, 0.375}}};
  for (const auto& [reduction, factor] : factors) {
    gradkeel_call call = float_call(GRADKEEL_ALLREDUCE, reduction);
    if (reduction == GRADKEEL_PREMUL_SUM) call.factor = factor;
    std::vector<Floats> results = inputs;
    job.on_each_rank([&](const TestRank& me) {
      EXPECT_EQ(me.world.run(call, {buffer(results[me.rank])}, {buffer(results[me.rank])}), "ok");
    });
    expect_within_bound(results[0], 0, job.ranks.workers() == 2 ? 1 : rounds + 1, factor);
    for (const Floats& result : results) EXPECT_TRUE(have_same_bits(result, results[0]));
  }
}

TEST_P(Compressed, SoIsOneOfASharedBufferThatOnePodFinishes) {
  JobInProcess pinned(GetParam().layout, Ranks::kOnCpus, {}, placement::from_word("pinned;1", size), {},
                      kCompressed);
  std::vector<Floats> results(size);
  pinned.on_each_rank([&](const TestRank& me) {
    void* memory = nullptr;
    ASSERT_EQ(gradkeel_alloc(me.client.get(), count * sizeof(float), &memory), GRADKEEL_OK);
    const std::span values(static_cast<float*>(memory), count);
    std::ranges::copy(inputs[me.rank], values.begin());
    const gradkeel_buffer shared{.data = memory, .bytes = values.size_bytes()};
    EXPECT_EQ(me.world.run(float_call(GRADKEEL_ALLREDUCE), {shared}, {shared}), "ok");
    results[me.rank].assign(values.begin(), values.end());
    gradkeel_free(me.client.get(), memory);
  });
  expect_within_bound(results[0], 0, rounds + 1);
  for (const Floats& result : results) EXPECT_TRUE(have_same_bits(result, results[0]));
}

TEST_P(Compressed, AReduceAndAReduceScatterAreWithinTheBound) {
  job.on_each_rank([&](const TestRank& me) {
    Floats all = inputs[me.rank];
    Floats own(part);
    ASSERT_EQ(me.world.run(float_call(GRADKEEL_REDUCE_SCATTER), {buffer(all)}, {buffer(own)}), "ok");
    expect_within_bound(own, me.rank * part, rounds);
    ASSERT_EQ(me.world.run(float_call(GRADKEEL_REDUCE), {buffer(all)}, {buffer(all)}), "ok");
    if (me.rank == 0) expect_within_bound(all, 0, rounds);
  });
}

TEST_P(Compressed, TiesRoundToEvenAndInfinitiesAndNaNsAreKept) {
  // Its upper half alone would be an infinity.
  const auto nan = std::bit_cast<float>(0x7f800001U);
  job.on_each_rank([&](const TestRank& me) {
    Floats data{257, 259, 257.5, INFINITY, -INFINITY, 0x1p-130F, nan, 0x1.fep127F, 0x1.ffp127F};
    if (me.rank != size - 1) std::ranges::fill(data, 0.0F);
    ASSERT_EQ(me.world.run(float_call(GRADKEEL_ALLREDUCE), {buffer(data)}, {buffer(data)}), "ok");
    EXPECT_THAT(data, testing::ElementsAre(256.0F, 260.0F, 258.0F, INFINITY, -INFINITY, 0x1p-130F,
                                           testing::IsNan(), 0x1.fep127F, INFINITY));
  });
}

TEST_P(Compressed, OtherTypesReductionsAndOperationsStayExact) {
  constexpr float kOdd = 1001;  // bfloat16 has only 1000 and 1004
  job.on_each_rank([&](const TestRank& me) {
    std::vector<double> doubles{1001};
    const gradkeel_call wide{.op = GRADKEEL_ALLREDUCE, .type = GRADKEEL_FLOAT64};
    ASSERT_EQ(me.world.run(wide, {buffer(doubles)}, {buffer(doubles)}), "ok");
    EXPECT_EQ(doubles[0], 1001.0 * size);

    Floats one{me.rank == 0 ? kOdd : 0};
    ASSERT_EQ(me.world.run(float_call(GRADKEEL_ALLREDUCE, GRADKEEL_MAX), {buffer(one)}, {buffer(one)}), "ok");
    ASSERT_EQ(me.world.run(float_call(GRADKEEL_BROADCAST), {buffer(one)}, {buffer(one)}), "ok");
    Floats gathered(size);
    ASSERT_EQ(me.world.run(float_call(GRADKEEL_ALLGATHER), {buffer(one)}, {buffer(gathered)}), "ok");
    Floats swapped(size);
    ASSERT_EQ(me.world.run(float_call(GRADKEEL_ALLTOALL), {buffer(gathered)}, {buffer(swapped)}), "ok");
    EXPECT_EQ(swapped, Floats(size, kOdd));
  });
}

TEST(CompressedJob, AGroupWithinOnePodStaysExact) {
  JobInProcess(JobShape{.layout = "2,1", .links = kCompressed}).on_each_rank([](const TestRank& me) {
    if (me.rank == 2) return;
    Floats data{1001};
    EXPECT_EQ(me.group("pod", {0, 1}).run(float_call(GRADKEEL_ALLREDUCE), {buffer(data)}, {buffer(data)}),
              "ok");
    EXPECT_EQ(data[0], 2002);
  });
}

}  // namespace
}  // namespace gradkeel
