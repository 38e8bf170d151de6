#include "sidecar/backend/cpu/cpu_backend.h"

#include "sidecar/backend/cpu/step.h"
#include "sidecar/backend/cpu/usable_cpus.h"

namespace gradkeel::cpu {
namespace {

// The device is the calling thread. Steps are independent, so the local ranks' threads take them in
// turn, and one computes while another waits for the network. They are taken in ascending order, so
// every pod is always at work on the oldest open step, however many threads it has.
class CpuStream final : public Stream {
 public:
  explicit CpuStream(int cpus) : cpus_(cpus) {}

  void launch(const std::shared_ptr<Collective>& collective, int turn) override {
    // With no network to wait for, more threads than CPUs would only get in each other's way.
    if (turn >= cpus_ && collective->terms.group->pods.size() == 1) return;
    for (uint64_t step = collective->take_step(); step < collective->steps; step = collective->take_step()) {
      collective->await_inputs(step);
      if (!collective->is_fused) run_step(*collective, step, scratch_);
      collective->finish_step(step);
    }
  }

 private:
  const int cpus_;
  std::vector<std::byte> scratch_;
};

}  // namespace

std::unique_ptr<Stream> CpuBackend::open_stream(int /*rank*/) {
  return std::make_unique<CpuStream>(usable_cpus());
}

}  // namespace gradkeel::cpu
