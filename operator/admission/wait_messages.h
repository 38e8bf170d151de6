// Says why a job lacks GPUs, as the last step of plan() and on its thread.
#pragma once

#include "operator/admission/gpu_pool.h"

namespace gradkeel::control {

class WaitMessages {
 public:
  explicit WaitMessages(const GpuPool& pool) : pool_(pool) {}

  // For a job whose `wait` is set. It names nothing outside the job's namespace.
  const std::string& of(const PlannedJob& job);

 private:
  const GpuPool& pool_;
  std::map<std::string, std::string> known_;  // a sweep's jobs share one
};

}  // namespace gradkeel::control
