// Properties of admission, over seeded random jobs and schedules.
#include <bit>

#include "operator/admission/simulated_line.h"

namespace gradkeel::control {
namespace {

int below(SimulatedLine& line, int bound) { return static_cast<int>(line.random() % bound); }

std::string random_workers(SimulatedLine& line, bool is_small) {
  const int gpus = is_small ? 1 : 1 + below(line, 4);
  const char node = static_cast<char>('a' + below(line, 3));
  if (line.allocation == GpuAllocation::kDirect ||
      (line.allocation == GpuAllocation::kDra && below(line, 3) == 0)) {
    std::vector<std::string> indices{"0", "1", "2", "3"};
    std::ranges::shuffle(indices, line.random);
    indices.resize(gpus);
    return cat("{node: ", node, ", gpus: [", join(indices, ", "), "]}");
  }
  switch (is_small ? 0 : below(line, 6)) {
    case 1:
      return cat("{gpuCount: ", gpus, ", node: ", node, '}');
    case 2:
      return cat("{gpuCount: ", gpus, ", minReplicas: 1, replicas: 3}");
    case 3:
      return "{gpuCount: 4}, {gpuCount: 2, replicas: 2}";
    default:
      return cat("{gpuCount: ", gpus, ", replicas: ", is_small ? 1 : 1 + below(line, 3), '}');
  }
}

// Small jobs keep coming, the scheduler is slow and places pods at random, and the operator keeps dying.
TEST(RandomLine, EveryAdmittedPodFindsItsGpusAndNoJobStarves) {
  for (int seed = 0; seed < 30; ++seed) {
    SCOPED_TRACE(seed);
    SimulatedLine line(static_cast<GpuAllocation>(seed % 3), 3, seed);
    const std::array<std::string, 5> classes{"", "", "", kHigh, "priorityClassName: polite"};
    int unfinished = 12;
    for (int step = 0; unfinished > 0; ++step) {
      ASSERT_LT(step, 1000) << "a job starves:\n" << line.describe();
      if (step < 24 && step % 2 == 0)
        line.submit(cat("job-", step), random_workers(line, false), classes.at(below(line, 5)));
      if (std::ssize(line.jobs) < unfinished + 8)
        line.submit(cat("small-", step), random_workers(line, true));
      if (below(line, 20) == 0) {
        ASSERT_EQ(line.schedule(), 0) << line.describe();
        line.restart_operator();
      }
      line.plan_once();
      if (below(line, 4) == 0) line.end_pods();  // before the scheduler, and unknown to the plan
      ASSERT_EQ(line.schedule(below(line, 4)), 0) << line.describe();
      if (below(line, 2) == 0) line.end_pods();
      for (auto next = line.jobs.begin(); next != line.jobs.end();) {
        const auto& [name, job] = *next++;
        if (job.report.job.placed.empty() || below(line, 6) > 0) continue;
        unfinished -= name.starts_with("job") ? 1 : 0;
        line.remove(std::string(name));
      }
    }
  }
}

TEST(RandomLine, NoFewerVictimsAndNoneOfLowerPriorityWouldDo) {
  int with_victims = 0;
  for (int seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    SimulatedLine line(GpuAllocation::kDevicePlugin, 3, seed);
    const std::array<std::string, 3> classes{kLow, "", kHigh};
    line.classes.push_back({"usual", 0, false, true});  // so that victims preempt nothing in their turn
    for (int i = 0; i < 8; ++i) {
      line.submit(cat("job-", i),
                  cat("{gpuCount: ", 1 + below(line, 2), ", replicas: ", 1 + below(line, 2), '}'),
                  classes.at(below(line, 5) / 2));
    }
    line.settle();
    std::vector<QueuedJob> lower;
    for (const auto& [name, job] : std::map(line.jobs)) {
      if (job.report.job.placed.empty()) {
        line.remove(name);
      } else if (job.admission.priority < 10) {
        lower.emplace_back(job.report.job).priority = job.admission.priority;
      }
    }
    const int gpus = 2 + below(line, 3);
    const int pods = 1 + below(line, 2);
    // The highest priority among the victims, and their number.
    std::optional<std::pair<int, int>> best;
    for (unsigned chosen = 0; chosen < 1U << lower.size(); ++chosen) {
      std::map<std::string, int> free{
          {"a", line.free_on("a")}, {"b", line.free_on("b")}, {"c", line.free_on("c")}};
      std::pair cost(INT_MIN, std::popcount(chosen));
      for (size_t i = 0; i < lower.size(); ++i) {
        if ((chosen >> i & 1U) == 0) continue;
        cost.first = std::max(cost.first, lower[i].priority);
        for (const PlacedPod& pod : lower[i].placed) free[pod.node] += lower[i].request->groups[0].gpus;
      }
      if (free["a"] / gpus + free["b"] / gpus + free["c"] / gpus >= pods)
        best = std::min(best.value_or(cost), cost);
    }
    line.submit("urgent", cat("{gpuCount: ", gpus, ", replicas: ", pods, '}'), kHigh);
    line.settle();
    std::pair cost(INT_MIN, static_cast<int>(line.preempted.size()));
    for (const std::string& name : line.preempted) cost.first = std::max(cost.first, line[name].priority);
    EXPECT_EQ(cost, best.value_or(std::pair(INT_MIN, 0)));
    line.end_pods();
    line.settle();
    EXPECT_EQ(line["urgent"].state, best ? Admission::State::kAdmitted : Admission::State::kWaiting);
    with_victims += cost.second > 1 ? 1 : 0;
  }
  EXPECT_GT(with_victims, 10);
}

}  // namespace
}  // namespace gradkeel::control
