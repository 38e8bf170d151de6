// What every backend must do, on every layout of ranks over pods.

#include <numeric>
#include <random>

#include "support/job_in_process.h"

namespace gradkeel {
namespace {

using Ints = std::vector<int32_t>;

// What a rank has for another, at each index. These loops use pointers, which need no optimiser to be fast.
Ints values(int from, int to, size_t count) {
  Ints all(count);
  std::iota(all.data(), all.data() + count, 1000 * from * from + 10 * to);
  return all;
}

Ints summed(int ranks, int to, size_t count) {
  Ints total(count);
  for (int from = 0; from < ranks; ++from) {
    const Ints part = values(from, to, count);
    const int32_t* next = part.data();
    for (int32_t *sum = total.data(), *end = sum + count; sum != end; ++sum) *sum += *next++;
  }
  return total;
}

Ints joined(int ranks, const std::function<Ints(int)>& part) {
  Ints all;
  for (int rank = 0; rank < ranks; ++rank) {
    const Ints next = part(rank);
    all.insert(all.end(), next.begin(), next.end());
  }
  return all;
}

class Contract : public testing::TestWithParam<JobShape> {
 protected:
  // Empty, tiny, and enough steps to reuse a slot. Between far pods that also passes flow-control barriers.
  void on_each_size(int parts, const std::function<void(const TestRank&, size_t)>& body) {
    const size_t piece = kSlotBytes / sizeof(int32_t) / parts;
    const size_t steps = GetParam().is_far ? kMaxSlots + 1 : 17;
    job.on_each_rank([&](const TestRank& me) {
      for (const size_t count : {size_t{0}, size_t{1}, piece, steps * piece + 3}) body(me, count);
    });
  }

  static gradkeel_call call(int op, int root = 0) { return {.op = op, .type = GRADKEEL_INT32, .peer = root}; }

  JobInProcess job{GetParam()};
  const int size = job.ranks.world_size();
  const int root = size / 2;
};
INSTANTIATE_TEST_SUITE_P(
    , Contract,
    testing::Values(JobShape{"1"}, JobShape{"2"}, JobShape{"3"}, JobShape{"1,2"}, JobShape{"2,1,1"},
                    JobShape{.layout = "2,1,1", .links = {.encryption = Encryption::kTls}},
                    JobShape{.layout = "1,1", .is_far = true},
                    JobShape{
                        .layout = "1,2,1", .links = {.compression = Compression::kBfloat16}, .is_far = true},
                    JobShape{"1", Ranks::kOnGpus}, JobShape{"3", Ranks::kOnGpus},
                    JobShape{"2,1,1", Ranks::kOnGpus}),
    shape_name);

TEST_P(Contract, AllReduceGivesEveryRankTheSum) {
  on_each_size(1, [&](const TestRank& me, size_t count) {
    Ints data = values(me.rank, 0, count);
    ASSERT_EQ(me.world.sum(data), "ok");
    EXPECT_TRUE(data == summed(size, 0, count)) << count;
  });
}

TEST_P(Contract, ReduceChangesOnlyTheRoot) {
  on_each_size(1, [&](const TestRank& me, size_t count) {
    Ints data = values(me.rank, 0, count);
    ASSERT_EQ(me.world.run(call(GRADKEEL_REDUCE, root), {buffer(data)}, {buffer(data)}), "ok");
    EXPECT_TRUE(data == (me.rank == root ? summed(size, 0, count) : values(me.rank, 0, count))) << count;
  });
}

TEST_P(Contract, BroadcastGivesEveryRankTheRootsValues) {
  on_each_size(1, [&](const TestRank& me, size_t count) {
    Ints data = values(me.rank, 0, count);
    ASSERT_EQ(me.world.run(call(GRADKEEL_BROADCAST, root), {buffer(data)}, {buffer(data)}), "ok");
    EXPECT_TRUE(data == values(root, 0, count)) << count;
  });
}

TEST_P(Contract, AllGatherAndGatherJoinThePartsInRankOrder) {
  on_each_size(size, [&](const TestRank& me, size_t count) {
    for (const int op : {GRADKEEL_ALLGATHER, GRADKEEL_GATHER}) {
      Ints own = values(me.rank, 0, count);
      Ints all(count * size);
      ASSERT_EQ(me.world.run(call(op, root), {buffer(own)}, {buffer(all)}), "ok");
      const bool receives = op == GRADKEEL_ALLGATHER || me.rank == root;
      EXPECT_TRUE(all ==
                  joined(size, [&](int from) { return receives ? values(from, 0, count) : Ints(count); }))
          << count;
    }
  });
}

TEST_P(Contract, ReduceScatterAndScatterGiveEachRankItsPart) {
  on_each_size(size, [&](const TestRank& me, size_t count) {
    Ints all = joined(size, [&](int to) { return values(me.rank, to, count); });
    Ints own(count);
    ASSERT_EQ(me.world.run(call(GRADKEEL_REDUCE_SCATTER), {buffer(all)}, {buffer(own)}), "ok");
    EXPECT_TRUE(own == summed(size, me.rank, count)) << count;
    ASSERT_EQ(me.world.run(call(GRADKEEL_SCATTER, root), {buffer(all)}, {buffer(own)}), "ok");
    EXPECT_TRUE(own == values(root, me.rank, count)) << count;
  });
}

TEST_P(Contract, AllToAllMovesUnequalParts) {
  on_each_size(size, [&](const TestRank& me, size_t count) {
    // Only one pair is large, so the other ranks cannot know how many steps it takes.
    const auto length = [&](int from, int to) {
      return from == 0 && to == size - 1 ? count : count % 7 * to;
    };
    std::deque<Ints> sent;
    std::deque<Ints> received;
    Buffers inputs;
    Buffers outputs;
    for (int other = 0; other < size; ++other) {
      inputs.push_back(buffer(sent.emplace_back(values(me.rank, other, length(me.rank, other)))));
      outputs.push_back(buffer(received.emplace_back(length(other, me.rank))));
    }
    ASSERT_EQ(me.world.run(call(GRADKEEL_ALLTOALL), inputs, outputs), "ok");
    for (int from = 0; from < size; ++from)
      EXPECT_TRUE(received[from] == values(from, me.rank, length(from, me.rank))) << count;
  });
}

TEST_P(Contract, NoRankPassesABarrierBeforeAllReachIt) {
  std::atomic<int> arrivals = 0;
  job.on_each_rank([&](const TestRank& me) {
    for (int round = 1; round <= 50; ++round) {
      ++arrivals;
      ASSERT_EQ(me.world.barrier(), "ok");
      EXPECT_GE(arrivals, round * size);
    }
  });
}

TEST_P(Contract, GroupsMayOverlapAndListTheirRanksInAnyOrder) {
  job.on_each_rank([&](const TestRank& me) {
    std::vector<int> same_parity;
    for (int rank = size - 1; rank >= 0; --rank) {
      if (rank % 2 == me.rank % 2) same_parity.push_back(rank);
    }
    Ints own{me.rank};
    Ints gathered(same_parity.size());
    const Pending first =
        me.group("parity", same_parity).start(call(GRADKEEL_ALLGATHER), {buffer(own)}, {buffer(gathered)});
    Ints ones{1};
    ASSERT_EQ(me.world.sum(ones), "ok");
    EXPECT_EQ(first.wait(0), "ok") << "it was issued first";
    EXPECT_EQ(gathered, same_parity);
    EXPECT_EQ(ones[0], size);
  });
}

// The parts then lie in the slots in another order than the pods have them.
TEST_P(Contract, AGroupInReverseOrderScattersAndGathersByPosition) {
  std::vector<int> members(size);
  std::iota(members.rbegin(), members.rend(), 0);
  const size_t count = 2 * kSlotBytes / sizeof(int32_t) / size + 1;
  job.on_each_rank([&](const TestRank& me) {
    const TestGroup reversed = me.group("reversed", members);
    Ints all = joined(size, [&](int to) { return values(me.rank, to, count); });
    Ints own(count);
    ASSERT_EQ(reversed.run(call(GRADKEEL_REDUCE_SCATTER), {buffer(all)}, {buffer(own)}), "ok");
    EXPECT_TRUE(own == summed(size, size - 1 - me.rank, count));
    ASSERT_EQ(reversed.run(call(GRADKEEL_ALLGATHER), {buffer(own)}, {buffer(all)}), "ok");
    EXPECT_TRUE(all == joined(size, [&](int position) { return summed(size, position, count); }));
  });
}

TEST_P(Contract, QueuedWorkRunsInOrderWithoutBeingWaitedFor) {
  job.on_each_rank([&](const TestRank& me) {
    Ints data(100'000, 1);
    std::deque<Pending> queued;
    for (int i = 0; i < 5; ++i)
      queued.push_back(me.world.start(call(GRADKEEL_ALLREDUCE), {buffer(data)}, {buffer(data)}));
    while (queued.back().wait(0) == "pending") std::this_thread::yield();
    EXPECT_TRUE(data == Ints(100'000, size * size * size * size * size));
  });
}

TEST_P(Contract, EveryRankAndEveryRunGetsTheSameBits) {
  std::vector<std::vector<float>> results(2 * size, std::vector<float>(200'001));
  for (int run = 0; run < 2; ++run) {
    job.on_each_rank([&](const TestRank& me) {
      std::vector<float>& data = results[run * size + me.rank];
      std::minstd_rand random(me.rank + 1);
      for (float& value : data) value = std::uniform_real_distribution<float>(-1e3, 1e3)(random);
      ASSERT_EQ(
          me.world.run({.op = GRADKEEL_ALLREDUCE, .type = GRADKEEL_FLOAT32}, {buffer(data)}, {buffer(data)}),
          "ok");
    });
  }
  // NCCL does not promise the same order of additions in two runs.
  for (int each = 0; each < 2 * size; ++each)
    EXPECT_TRUE(results[each] == results[GetParam().kind == Ranks::kOnGpus ? each / size * size : 0]);
}

}  // namespace
}  // namespace gradkeel
