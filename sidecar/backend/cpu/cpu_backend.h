#pragma once

#include "sidecar/backend/backend.h"

namespace gradkeel::cpu {

// Reduces in shared memory within a pod, then over TCP between pods.
class CpuBackend final : public Backend {
 public:
  std::unique_ptr<Stream> open_stream(int rank) override;
};

}  // namespace gradkeel::cpu
