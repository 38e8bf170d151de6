#include "sidecar/backend/cpu/cpu_backend.h"

#include "sidecar/backend/cpu/step.h"

namespace gradkeel::cpu {
namespace {

// The device is the calling thread. Steps are independent, so the local ranks' threads take them in
// turn, and one computes while another waits for the network. Each thread goes in ascending order, so
// every pod is always at work on the oldest open step, however many threads it has.
class CpuStream final : public Stream {
 public:
  void launch(const std::shared_ptr<Collective>& collective, int turn) override {
    for (uint64_t step = turn; step < collective->steps; step += collective->terms.local.size()) {
      collective->await_inputs(step);
      run_step(*collective, step, scratch_);
      collective->finish_step(step);
    }
  }

 private:
  std::vector<std::byte> scratch_;
};

}  // namespace

std::unique_ptr<Stream> CpuBackend::open_stream(int /*rank*/) { return std::make_unique<CpuStream>(); }

}  // namespace gradkeel::cpu
