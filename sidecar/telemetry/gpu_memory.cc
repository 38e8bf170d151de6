#include "sidecar/telemetry/gpu_memory.h"

#include <unistd.h>

#include <filesystem>

#include "common/error/error.h"
#include "common/os/clock.h"
#include "common/os/fd.h"
#include "common/os/thread.h"
#include "common/text/text.h"

namespace gradkeel {
namespace {

constexpr auto kSamplePeriod = 100ms;
constexpr auto kLongestWaitForDriver = 2s;

// False in a process that has a PID namespace of its own but has kept its parent's /proc.
bool proc_matches_pid_namespace() {
  std::error_code ignored;
  return std::filesystem::read_symlink("/proc/self", ignored) == cat(::getpid());
}

int parent_of(int pid) {
  // "PID (NAME) STATE PARENT ...", where the name may hold anything.
  const std::string stat = try_read_file(cat("/proc/", pid, "/stat")).value_or("");
  const std::vector<std::string> fields = split(trim(stat.substr(stat.rfind(')') + 1)), ' ');
  return fields.size() > 1 ? static_cast<int>(parse_integer(fields[1]).value_or(0)) : 0;
}

bool is_a_sidecar(int pid) {
  std::error_code ignored;
  return std::filesystem::equivalent(cat("/proc/", pid, "/exe"), "/proc/self/exe", ignored);
}

bool lists_this_process(const std::vector<gpu::Process>& processes) {
  return std::ranges::count(processes, ::getpid(), &gpu::Process::pid) != 0;
}

}  // namespace

GpuMemorySampler::GpuMemorySampler(const std::vector<gpu::Device>& devices, int launcher)
    : launcher_(proc_matches_pid_namespace() ? launcher : 0), pids_are_local_(gpu::in_host_pid_namespace()) {
  for (const gpu::Device& device : devices) {
    GpuState& state = gpus_[device.uuid];
    state = {.device = device, .own_pid_was_absent = !lists_this_process(nvml_.processes(device))};
    sample(state);
  }
  sampler_ = start_thread("to sample the GPUs' memory", [this](const std::stop_token& stop) {
    while (sleep_for(stop, kSamplePeriod)) {
      const std::scoped_lock lock(mutex_);
      for (auto& [uuid, state] : gpus_) sample(state);
    }
  });
}

bool GpuMemorySampler::sample(GpuState& state) const {
  try {
    state.memory = nvml_.memory(state.device);
  } catch (const Error&) {
    return false;
  }
  state.peak = std::max(state.peak, state.memory.used);
  return true;
}

std::optional<GpuMemorySampler::Reading> GpuMemorySampler::read(const gpu::Device& device, uint64_t buffers) {
  const std::unique_lock lock(mutex_, kLongestWaitForDriver);
  if (!lock) return std::nullopt;
  GpuState& state = gpus_.at(device.uuid);
  if (!sample(state)) return Reading{.memory = state.memory, .peak = state.peak};
  std::vector<gpu::Process> processes;
  try {
    processes = nvml_.processes(device);
  } catch (const Error&) {
    processes.clear();  // nothing can be attributed
  }
  // A driver that lists this process's id once it has a context, and did not before, translates ids.
  if (buffers > 0 && state.own_pid_was_absent && lists_this_process(processes)) pids_are_local_ = true;
  return Reading{
      gpu::split_by_holder(state.memory.used, buffers, processes, [this](int pid) { return role_of(pid); }),
      state.memory, state.peak};
}

gpu::ProcessRole GpuMemorySampler::role_of(int pid) const {
  if (!pids_are_local_) return gpu::ProcessRole::kUnknown;
  if (pid == ::getpid()) return gpu::ProcessRole::kSidecar;
  if (launcher_ == 0 || is_a_sidecar(pid)) return gpu::ProcessRole::kUnknown;
  // The launcher adopts orphans, so all that its ranks ever started descends from it.
  constexpr int kMaxDepth = 64;
  for (int depth = 0; pid > 0 && depth < kMaxDepth; ++depth) {
    pid = parent_of(pid);
    if (pid == launcher_) return gpu::ProcessRole::kTrainer;
  }
  return gpu::ProcessRole::kUnknown;
}

}  // namespace gradkeel
