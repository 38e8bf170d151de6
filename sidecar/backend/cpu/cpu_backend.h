// The backend for data in host memory. It reduces in shared memory within a pod, then over TCP between pods.
//
// It has no threads of its own: the work is done on the dispatcher threads that call its executors. It keeps
// nothing between collectives, so one object can serve any number of groups and attempts.
#pragma once

#include <memory>

#include "sidecar/backend/backend.h"

namespace gradkeel::cpu {

class CpuBackend : public Backend {
 public:
  CpuBackend();

  Executor* executor(DataPath path) override;
  size_t slots_for(Clock::duration round_trip, int pods) const override;

 private:
  const std::unique_ptr<Executor> slots_;
  const std::unique_ptr<Executor> in_place_;
};

}  // namespace gradkeel::cpu
