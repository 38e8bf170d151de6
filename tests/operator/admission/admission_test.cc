#include "common/os/clock.h"
#include "operator/admission/host_ports.h"
#include "operator/admission/retry_order.h"
#include "support/errors.h"
#include "support/inventory.h"

namespace gradkeel::control {
namespace {

TEST(RetryOrderTest, TheYoungestRequeuesFirstAndTheOldestRetriesFirst) {
  RetryOrder order;
  const Time start;
  const auto old = [&](const Status& status, Seconds now) {
    return order.update("z", start, 60s, status, start + now);
  };
  const auto young = [&](const Status& status, Seconds now) {
    return order.update("a", start + 1s, 60s, status, start + now);
  };
  const Status holding{.partly_scheduled_since = start};
  const auto requeued = [&](Seconds until) { return Status{.requeued = true, .retry_time = start + until}; };
  young(holding, 1s);
  EXPECT_TRUE(old(holding, 60s).younger_requeues_first);
  EXPECT_FALSE(young(holding, 60s).younger_requeues_first);
  EXPECT_FALSE(old(holding, 90s).younger_requeues_first) << "it waits only so long";
  young(requeued(70s), 61s);
  EXPECT_TRUE(old(holding, 69s).younger_requeues_first) << "the scheduler may yet give it what came free";
  EXPECT_FALSE(old(holding, 70s).younger_requeues_first);

  old(requeued(80s), 70s);
  EXPECT_TRUE(young(requeued(70s), 75s).older_retries_first);
  EXPECT_FALSE(old(requeued(80s), 80s).older_retries_first);
  EXPECT_FALSE(young(requeued(70s), 190s).older_retries_first) << "it waits only so long";
  old({}, 80s);
  EXPECT_TRUE(young(requeued(70s), 89s).older_retries_first);
  old({.phase = Phase::kStarting}, 82s);
  EXPECT_FALSE(young(requeued(70s), 83s).older_retries_first);
}

TEST(HostPortsTest, GivesJobsAndAttemptsDifferentPortsWhileThereAreAny) {
  using render::PortRange;
  HostPorts ports({100, 111});
  ports.record("stored", {103, 105});
  EXPECT_EQ(ports.offer("a", 3), (PortRange{106, 108}));
  EXPECT_EQ(ports.offer("a", 3), (PortRange{106, 108}));
  ports.record("a", {106, 108});
  EXPECT_EQ(ports.offer("a", 3), (PortRange{109, 111}));
  EXPECT_EQ(ports.offer("b", 3), (PortRange{100, 102}));
  EXPECT_EQ(ports.offer("c", 3), (PortRange{106, 108}));
  EXPECT_EQ(ports.offer("shares", 3), (PortRange{109, 111}));
  ports.release("stored");
  EXPECT_EQ(ports.offer("d", 3), (PortRange{103, 105}));
  EXPECT_THAT(error_of([&] { ports.offer("large", 13); }), HasSubstr("hostPorts are only 100-111"));
}

}  // namespace
}  // namespace gradkeel::control
