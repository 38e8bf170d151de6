// The monitors of a job whose workers have one rank each, with a clock that only the test moves. It does what
// MonitorThread does, with no thread, socket or backend, so an hour takes a moment.
//
// Each test runs twice: as an attempt that stands alone, and as one that a coordinator has started.
#pragma once

#include <gtest/gtest.h>

#include <deque>

#include "common/text/text.h"
#include "sidecar/monitor/monitor.h"

namespace gradkeel {

class VirtualJob : public testing::TestWithParam<bool> {
 protected:
  struct Worker {
    Monitor monitor;
    bool is_frozen = false;                              // its rank
    bool is_cut_off = false;                             // its sidecar
    bool has_ended = false;                              // likewise
    std::optional<std::string> stack = "in load_batch";  // with none, its rank does not answer
    std::string warning;
    std::vector<std::string> other_warnings;
    std::string stall_in_full;
    int reports = 0;
    Clock::duration waiting{};
    Clock::duration lateness{};
    std::vector<CallTotals> totals;
    std::optional<std::string> exit_checked;
    int all_launched = 0;
  };

  static bool is_coordinated() { return GetParam(); }

  void make(const Timeouts& timeouts = {}, int size = 3) {
    for (int worker = 0; worker < size; ++worker)
      workers.emplace_back(
          Monitor({RankMap::parse(cat("1x", size)), worker, "", {}, timeouts, is_coordinated()}));
  }

  // The worker's rank has exited. Its sidecar ends too, unless a coordinator may yet restart it.
  void finish(int number) {
    Worker& worker = workers[number];
    worker.monitor.ranks().disconnect(number);
    worker.monitor.ranks().exit(number);
    if (is_coordinated()) return;
    worker.has_ended = true;
    carry_out(number, {.publish = worker.monitor.final_report(now)});
  }

  void tick() {
    now += Monitor::kTickPeriod;
    for (int number = 0; number < std::ssize(workers); ++number) {
      Worker& worker = workers[number];
      if (!worker.is_cut_off && !worker.has_ended)
        carry_out(number, worker.monitor.tick(now, failure.has_value()));
    }
  }
  void run_for(Clock::duration length) {
    for (const Clock::time_point end = now + length; now < end;) tick();
  }

  // Checks that the attempt fails between these times from now, and returns why.
  Cause expect_failure(Clock::duration earliest, Clock::duration latest) {
    const Clock::time_point start = now;
    while (!failure && now - start < latest) tick();
    EXPECT_TRUE(failure);
    EXPECT_GE(now - start, earliest);
    return failure.value_or(Cause{});
  }

  std::deque<Worker> workers;
  Clock::time_point now;
  std::optional<Cause> failure;
  std::vector<GroupFailMessage> failed_groups;
  bool is_stopped = false;
  int reports = 0;

 private:
  void carry_out(int number, Monitor::Actions actions) {
    Worker& worker = workers[number];
    if (!failure) failure = actions.fail;
    is_stopped |= actions.stop_job;
    for (const GroupFailMessage& failed : actions.fail_groups) {
      failed_groups.push_back(failed);
      for (Worker& each : workers) each.monitor.take_group_failure(failed);
    }
    worker.all_launched += actions.all_launched ? 1 : 0;
    worker.warning = actions.late_warning.value_or(worker.warning);
    if (actions.waiting) worker.waiting = (*actions.waiting)[number];
    worker.lateness += actions.lateness[number];
    std::ranges::move(actions.totals, std::back_inserter(worker.totals));
    if (actions.exit_checked) worker.exit_checked = actions.exit_checked;
    for (const int rank : actions.ask_for_stack) {
      if (worker.stack) worker.monitor.take_stack(rank, *worker.stack);
    }
    if (actions.warning) worker.other_warnings.push_back(*actions.warning);
    worker.stall_in_full += actions.stall_in_full.value_or("");
    for (const int rank : actions.ask_for_output) worker.monitor.take_output(rank, "epoch 3");
    if (!actions.publish) return;
    ++reports;
    ++worker.reports;
    for (Worker& other : workers) {
      if (&other != &worker) other.monitor.take_report(number, from_wire<Report>(to_wire(*actions.publish)));
    }
  }
};

#define GRADKEEL_IN_BOTH_KINDS_OF_ATTEMPT(Suite)     \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Bool(), \
                           [](const auto& of) { return of.param ? "Coordinated" : "Alone"; })

}  // namespace gradkeel
