// The client's two searches, each against the slow and obvious way, on seeded random inputs.

#include <gtest/gtest.h>

#include <deque>
#include <random>

#include "trainer/client/transfer_matcher.h"

namespace gradkeel::client {
namespace {

std::shared_ptr<Work> receive_on(const std::shared_ptr<Group>& group, int peer, int tag) {
  auto work =
      std::make_shared<Work>(group, Signature{.op = Op::kRecv}, std::vector<View>(), std::vector<View>());
  work->peer = peer;
  work->tag = tag;
  return work;
}

TEST(TransferMatcherTest, PairsTheEarliestThatFit) {
  const std::array groups{std::make_shared<Group>("a", std::vector{0, 1, 2}, 0, 3, 1s),
                          std::make_shared<Group>("b", std::vector{2, 1, 0}, 0, 3, 1s)};
  const auto fits = [](const Work& receive, const TransferMessage& offer) {
    return offer.group == receive.group->id && offer.tag == receive.tag &&
           (receive.peer == GRADKEEL_ANY_SOURCE || receive.group->members[receive.peer] == offer.from);
  };
  std::mt19937 random(1);  // NOLINT(*-random-generator-seed): a test must repeat
  TransferMatcher matcher;
  std::deque<std::shared_ptr<Work>> receives;
  std::deque<TransferMessage> offers;
  for (uint64_t step = 1; step < 5000; ++step) {
    const std::shared_ptr<Group>& group = groups[random() % 2];
    const int tag = static_cast<int>(random() % 3) - 1;
    if (random() % 2 == 0) {
      const auto receive = receive_on(group, static_cast<int>(random() % 4) - 1, tag);
      const auto found =
          std::ranges::find_if(offers, [&](const auto& offer) { return fits(*receive, offer); });
      ASSERT_EQ(matcher.add_receive(receive).value_or(TransferMessage{}).send_id,
                found == offers.end() ? 0 : found->send_id);
      found == offers.end() ? receives.push_back(receive) : static_cast<void>(offers.erase(found));
    } else {
      const TransferMessage offer{
          .group = group->id, .send_id = step, .from = static_cast<int>(random() % 3), .tag = tag};
      const auto found =
          std::ranges::find_if(receives, [&](const auto& receive) { return fits(*receive, offer); });
      ASSERT_EQ(matcher.add_offer(offer), found == receives.end() ? nullptr : *found);
      found == receives.end() ? offers.push_back(offer) : static_cast<void>(receives.erase(found));
    }
  }
}

// A search from the front would take 5 billion steps.
TEST(TransferMatcherTest, FindsEachOfVeryManyReceivesInReverse) {
  constexpr int kCount = 100'000;
  const auto group = std::make_shared<Group>("a", std::vector{0, 1}, 0, 2, 1s);
  TransferMatcher matcher;
  for (int tag = 0; tag < kCount; ++tag) matcher.add_receive(receive_on(group, 1, tag));
  for (int tag = kCount; tag-- > 0;)
    ASSERT_EQ(matcher.add_offer({.group = group->id, .from = 1, .tag = tag})->tag, tag);
}

TEST(FootprintTest, ConflictsExactlyWhereOneWritesWhatTheOtherUses) {
  std::array<std::byte, 64> memory{};
  std::mt19937 random(2);  // NOLINT(*-random-generator-seed): a test must repeat
  // Each mask has a bit for each byte.
  const auto draw = [&](uint64_t& mask) {
    std::vector<View> views;
    for (auto left = random() % 3; left > 0; --left) {
      const size_t start = random() % 56;
      const size_t bytes = random() % 8;
      views.emplace_back(&memory[start], bytes);
      mask |= ((uint64_t{1} << bytes) - 1) << start;
    }
    return views;
  };
  for (int round = 0; round < 5000; ++round) {
    std::array<uint64_t, 2> read{};
    std::array<uint64_t, 2> written{};
    const Footprint first{draw(read[0]), draw(written[0])};
    const Footprint second{draw(read[1]), draw(written[1])};
    const bool conflicts = ((written[0] & (read[1] | written[1])) | (written[1] & read[0])) != 0;
    ASSERT_EQ(first.conflicts_with(second), conflicts) << round;
  }
}

}  // namespace
}  // namespace gradkeel::client
