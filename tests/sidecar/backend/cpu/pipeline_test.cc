// How many steps a pod keeps under way.

#include "sidecar/backend/cpu/pipeline.h"

#include "sidecar/peer/transport.h"
#include "support/job_in_process.h"

namespace gradkeel {
namespace {

TEST(SlotsToFillLink, GrowWithTheRoundTripAndTheRoundsUpToTheLimit) {
  EXPECT_EQ(cpu::slots_to_fill_link(0us, 2), kSlots);
  EXPECT_EQ(cpu::slots_to_fill_link(200us, 64), kSlots);
  EXPECT_EQ(cpu::slots_to_fill_link(2ms, 2), 2 * kSlots);
  EXPECT_EQ(cpu::slots_to_fill_link(2ms, 8), 4 * kSlots);
  EXPECT_EQ(cpu::slots_to_fill_link(20ms, 2), kMaxSlots);
  EXPECT_EQ(cpu::slots_to_fill_link(1h, 1024), kMaxSlots);
}

// The second pod is the test, which agrees to the call and then answers only when it chooses.
TEST(StepsUnderWay, APodOfOneRankSendsEverySlotUnansweredAndNoMore) {
  constexpr uint64_t kSteps = kMaxSlots + 1;
  constexpr size_t kPerStep = kSlotBytes / sizeof(int32_t);
  const JobInProcess job("1,1", Ranks::kOnCpus, {}, {}, {1}, {}, /*is_far=*/true);
  AttemptFailure failure;
  Transport far_pod(job.membership(1), Fd(), failure);
  far_pod.connect(0, kNever);

  const TestRank me = job.connect(0);
  std::vector<int32_t> data(kSteps * kPerStep, 1);
  const Pending sum =
      me.world.start({.op = GRADKEEL_ALLREDUCE, .type = GRADKEEL_INT32}, {buffer(data)}, {buffer(data)});
  const uint64_t world = stable_hash("world") ^ digest_of(std::array{0, 1});
  const auto tag = [&](uint64_t step) { return Tag{world, 0, step}; };
  const auto receive = [&](uint64_t step) {
    return far_pod.receive(0, tag(step), Clock::now() + 60s).value();
  };
  const auto send_back = [&](uint64_t step, const Payload& message) {
    far_pod.send(0, tag(step), std::array{as_bytes(message.text())}, kNever);
  };
  send_back(UINT64_MAX, receive(UINT64_MAX));  // the comparison of the calls

  std::vector<Payload> unanswered;
  unanswered.reserve(kMaxSlots);
  for (uint64_t step = 0; step < kMaxSlots; ++step) unanswered.push_back(receive(step));
  for (uint64_t step = kMaxSlots - 1; step > 0; --step) send_back(step, unanswered[step]);
  EXPECT_FALSE(far_pod.receive(0, tag(kMaxSlots), Clock::now() + 50ms)) << "its slot is still in use";
  send_back(0, unanswered[0]);
  send_back(kMaxSlots, receive(kMaxSlots));
  ASSERT_EQ(sum.wait(), "ok");
  EXPECT_TRUE(data == std::vector<int32_t>(data.size(), 2));
}

}  // namespace
}  // namespace gradkeel
