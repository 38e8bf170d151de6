#include "common/gpu/health.h"

#include <cerrno>
#include <csignal>
#include <future>
#include <thread>

#include "common/gpu/health_probe.h"
#include "common/gpu/signals_blocked.h"
#include "common/os/thread.h"
#include "common/text/text.h"

namespace gradkeel::gpu {
namespace {

constexpr auto kReleasePollPeriod = 10ms;

bool process_has_ended(int pid) { return pid > 0 && ::kill(pid, 0) != 0 && errno == ESRCH; }

void never_destroy(std::shared_ptr<void> object) {
  static auto* const kept = new std::vector<std::shared_ptr<void>>;
  kept->push_back(std::move(object));
}

}  // namespace

struct HealthCheck::Gpu {
  size_t place = 0;
  Device device;
  std::optional<HealthProbe> probe;
  HealthReading reading;  // the latest
  std::optional<HealthRules> rules;
};

HealthCheck::HealthCheck(std::vector<Device> devices, HealthOptions options) : options_(options) {
  for (size_t place = 0; place < devices.size(); ++place) {
    const auto is_same = [&](const auto& known) { return known->device.uuid == devices[place].uuid; };
    if (std::ranges::any_of(gpus_, is_same)) continue;
    const auto gpu = gpus_.emplace_back(std::make_shared<Gpu>());
    gpu->place = place;
    gpu->device = std::move(devices[place]);
    if (!ask_driver(*gpu, [gpu] { gpu->reading = gpu->probe.emplace(gpu->device).read_state(); })) return;
    gpu->rules.emplace(gpu->reading);
  }
}

HealthCheck::~HealthCheck() {
  for (const std::shared_ptr<Gpu>& gpu : gpus_) {
    // Closing NVML can hang too. Where it is not closed here, it stays open until the process exits.
    try {
      if (!driver_hangs_) ask_driver(*gpu, [gpu] { gpu->probe.reset(); });
    } catch (const ThreadError&) {
      driver_hangs_ = true;
    }
    if (driver_hangs_) never_destroy(gpu);
  }
}

std::optional<Unhealthy> HealthCheck::check() {
  for (const std::shared_ptr<Gpu>& gpu : gpus_) {
    if (!finding_) check_gpu(gpu);
  }
  return finding_;
}

void HealthCheck::check_gpu(const std::shared_ptr<Gpu>& gpu) {
  const auto has_ended = [this](int pid) { return options_.pids_are_local && process_has_ended(pid); };
  const Deadline deadline = deadline_after(options_.release_timeout);
  while (ask_driver(*gpu, [gpu] { gpu->reading = gpu->probe->read_state_and_events(); })) {
    if (const auto fault = gpu->rules->find_fault(gpu->reading)) return set_finding(*gpu, *fault);
    const auto unreleased = gpu->rules->find_unreleased(gpu->reading, has_ended);
    if (!unreleased) return;
    if (Clock::now() >= deadline)
      return set_finding(*gpu, cat(*unreleased, " after ", gradkeel::describe(options_.release_timeout)));
    std::this_thread::sleep_for(kReleasePollPeriod);
  }
}

bool HealthCheck::ask_driver(const Gpu& gpu, std::function<void()> call) {
  std::packaged_task<void()> task(std::move(call));
  std::future<void> result = task.get_future();
  std::jthread thread;
  {
    const SignalsBlocked blocked;
    thread = start_thread("to check the GPUs' health", std::move(task));
  }
  if (result.wait_for(options_.answer_timeout) == std::future_status::timeout) {
    thread.detach();
    driver_hangs_ = true;
    set_finding(gpu, cat("does not answer: NVML has hung for ", gradkeel::describe(options_.answer_timeout)));
    return false;
  }
  thread.join();
  try {
    result.get();
  } catch (const std::exception& error) {
    set_finding(gpu, cat("does not answer: ", error.what()));
    return false;
  }
  return true;
}

void HealthCheck::set_finding(const Gpu& gpu, const std::string& problem) {
  const Device& device = gpu.device;
  const std::string uuid = device.index == kUnknownIndex ? "" : cat(" (", device.uuid, ')');
  finding_ = Unhealthy{gpu.place, cat(describe(device), uuid, ' ', problem)};
}

}  // namespace gradkeel::gpu
