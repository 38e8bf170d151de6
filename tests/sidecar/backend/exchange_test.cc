#include "sidecar/backend/exchange.h"

#include <bit>
#include <condition_variable>
#include <deque>
#include <map>
#include <set>
#include <thread>
#include <utility>

#include "common/error/error.h"
#include "support/errors.h"

namespace gradkeel {
namespace {

// Pods as threads, which count what they send.
class Pods : public testing::TestWithParam<int> {
 protected:
  struct Pod final : Exchange {
    Pod(Pods& all, int index) : Exchange(GetParam(), index), network(all) {}

    void send(int pod, std::span<const Bytes> parts) override {
      std::vector<std::byte> message;
      for (const Bytes part : parts) message.insert(message.end(), part.begin(), part.end());
      ++messages;
      bytes_sent += message.size();
      const std::scoped_lock lock(network.mutex_);
      network.queues_[{own, pod}].push_back(message);
      network.arrived_.notify_all();
    }

    Payload receive(int pod, size_t bytes) override {
      std::unique_lock lock(network.mutex_);
      auto& queue = network.queues_[{pod, own}];
      network.arrived_.wait(lock, [&] { return !queue.empty(); });
      EXPECT_EQ(queue.front().size(), bytes);
      Payload payload(bytes);
      std::ranges::copy(queue.front(), payload.data());
      queue.pop_front();
      return payload;
    }

    std::unique_ptr<Receive> post(int /*pod*/, size_t /*bytes*/, Parts /*parts*/,
                                  std::function<void()> /*on_over*/) override {
      throw Error("these pods wait for each message");
    }

    // Carries out rounds that combine.
    void add_up(const Rounds& all) {
      for (const auto& [sent, received] : all) {
        if (sent) send_parts(sent->pod, sent->parts);
        if (!received) continue;
        const Payload message = receive(received->pod, total_bytes(received->parts));
        const std::byte* next = message.data();
        for (const std::span<std::byte> part : received->parts)
          add(part.data(), std::exchange(next, next + part.size()), part.size());
      }
    }

    Pods& network;
    size_t messages = 0;
    size_t bytes_sent = 0;
  };

  void on_each(const std::function<void(Pod&)>& body) {
    {
      std::vector<std::jthread> threads;
      threads.reserve(GetParam());
      for (int index = 0; index < GetParam(); ++index) {
        threads.emplace_back([&, index] {
          Pod pod(*this, index);
          body(pod);
        });
      }
    }
    for (const auto& [ends, queue] : queues_) EXPECT_TRUE(queue.empty());
    EXPECT_LE(queues_.size(), 2 * rounds() * GetParam());
  }

  static size_t rounds() { return std::bit_width(static_cast<unsigned>(GetParam() - 1)); }

  static void add(std::byte* into, const std::byte* other, size_t bytes) {
    for (size_t i = 0; i < bytes; ++i)
      into[i] = static_cast<std::byte>(static_cast<int>(into[i]) + static_cast<int>(other[i]));
  }
  static std::byte value(size_t pod, size_t index) { return static_cast<std::byte>(pod * pod + index); }
  static std::byte sum(size_t index) {
    int total = 0;
    for (int pod = 0; pod < GetParam(); ++pod) total += static_cast<int>(value(pod, index));
    return static_cast<std::byte>(total);
  }

 private:
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::map<std::pair<int, int>, std::deque<std::vector<std::byte>>> queues_;
};
INSTANTIATE_TEST_SUITE_P(, Pods, testing::Values(1, 2, 3, 4, 5, 7, 8, 13, 64));

TEST_P(Pods, AllReduceSendsTheFewestBytesInLogarithmicRounds) {
  on_each([](Pod& pod) {
    constexpr size_t kBlock = 3;
    std::vector<size_t> bounds;
    for (int i = 0; i <= pod.pods; ++i) bounds.push_back(i * kBlock);
    std::vector<std::byte> data(bounds.back());
    for (size_t i = 0; i < data.size(); ++i) data[i] = value(pod.own, i);
    pod.add_up(reduce_scatter_rounds(pod, data.data(), bounds));
    all_gather(pod, data.data(), bounds);
    for (size_t i = 0; i < data.size(); ++i) EXPECT_EQ(data[i], sum(i));
    EXPECT_EQ(pod.bytes_sent, 2 * kBlock * (pod.pods - 1));
    EXPECT_EQ(pod.messages, 2 * rounds());
  });
}

TEST_P(Pods, BlocksMayBeUnequalOrEmpty) {
  on_each([](Pod& pod) {
    std::vector<size_t> bounds{0};
    for (int i = 0; i < pod.pods; ++i) bounds.push_back(bounds.back() + i % 3);
    std::vector<std::byte> data(bounds.back());
    for (size_t i = bounds[pod.own]; i < bounds[pod.own + 1]; ++i) data[i] = value(1, i);
    all_gather(pod, data.data(), bounds);
    for (size_t i = 0; i < data.size(); ++i) EXPECT_EQ(data[i], value(1, i));
  });
}

TEST_P(Pods, AnyPodMayBeTheRoot) {
  on_each([](Pod& pod) {
    for (int root = 0; root < pod.pods; root += 1 + pod.pods / 16) {
      std::array data{value(pod.own, root)};
      pod.add_up(reduce_rounds(pod, data, root));
      broadcast(pod, data, root);
      EXPECT_EQ(data[0], sum(root));
    }
  });
}

}  // namespace
}  // namespace gradkeel
