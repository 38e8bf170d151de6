#pragma once

#include <memory>
#include <string>
#include <vector>

#include "common/gpu/device.h"

namespace gradkeel::gpu {

// The driver's management library. It makes no CUDA context, and ignores CUDA_VISIBLE_DEVICES.
// Any thread may call it. Every method throws Error if the driver fails.
class Nvml {
 public:
  // Throws InvalidInput on a machine without a working driver.
  Nvml();
  ~Nvml();

  std::string driver_version() const;

  // Those that this process may use, in nvidia-smi's order, which is by PCI address.
  std::vector<Device> devices() const;

  Memory memory(const Device& device) const;

  // Empty also where the driver does not tell.
  std::vector<Process> processes(const Device& device) const;

  Path path(const Device& from, const Device& to) const;

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

// In a container, some drivers report the host's process ids and some translate them. On the host all agree.
bool in_host_pid_namespace();

}  // namespace gradkeel::gpu
