#include "sidecar/backend/cpu/cpu_backend.h"

#include "common/os/limits.h"
#include "sidecar/backend/cpu/pipeline.h"

namespace gradkeel::cpu {
namespace {

void mark_agreed(const Participant& rank) {
  rank.region->control().last_agreed.store(rank.call.first_step + 1);
}

// Steps are counted from the start of the rank's call, here and below.
void mark_done(const Participant& rank, uint64_t step) {
  rank.region->control().steps_done[step % kSlots].store(rank.call.first_step + step + 1);
}

// Orders this thread after the one that last used the step's slot. The rank orders the two as well, but in
// another process, where a sanitizer cannot see it.
void follow_last_user(const Participant& rank, uint64_t step) {
  std::ignore = rank.region->control().steps_done[step % kSlots].load();
}

// The base of the two executors for which the sidecar does the arithmetic: slots and in place. One collective
// may have ranks on both paths, and a step covers all local ranks, so each rank's data is found through that
// rank's own executor.
class StepExecutor : public Executor, public RankData {
 public:
  // Steps are independent, so the local ranks' threads share them out. No thread waits for the network while
  // it has other work, so more threads than CPUs would only slow each other down.
  void run(const std::shared_ptr<Collective>& collective, const Participant& rank, int thread_index) final {
    const int threads = std::min(cpus_, static_cast<int>(collective->call.local.size()));
    if (thread_index < threads) run_pipeline(*collective, rank, threads, data_of);
  }

 private:
  static const RankData& data_of(const Participant& rank) {
    return static_cast<const StepExecutor&>(*rank.executor);
  }

  const int cpus_ = usable_cpus();
};

// The rank stages each step in a slot, and copies the result out.
class SlotExecutor final : public StepExecutor {
 public:
  void announce(const Collective& collective, const Participant& rank) override {
    Control& control = rank.region->control();
    control.agreed_steps.store(collective.steps);
    control.agreed_slots.store(collective.slots);
    mark_agreed(rank);
    if (collective.slots > kSlots) control.for_rank.notify();  // it may have filled the usual ones
  }

  bool has_input(const Participant& rank, uint64_t step) const override {
    if (rank.region->control().steps_staged.load() <= rank.call.first_step + step) return false;
    follow_last_user(rank, step);
    return true;
  }

  std::byte* input(const Collective& collective, const Participant& rank, uint64_t step) const override {
    return rank.region->input(step, collective.slots);
  }
  std::byte* output(const Collective& collective, const Participant& rank, uint64_t step) const override {
    return rank.region->output(rank.call.signature.op, step, collective.slots);
  }

  void publish_result(const Participant& rank, uint64_t step, bool /*is_last*/) const override {
    Control& control = rank.region->control();
    mark_done(rank, step);
    if (!control.next_step_will_notify(rank.call.first_step, step)) control.for_rank.notify();
  }
};

// The data is in a shared buffer from the start. To the rank the whole collective is one step, and it is
// woken only at the end.
class InPlaceExecutor final : public StepExecutor {
 public:
  void announce(const Collective& /*collective*/, const Participant& rank) override { mark_agreed(rank); }

  bool has_input(const Participant& rank, uint64_t /*step*/) const override {
    follow_last_user(rank, 0);
    return true;
  }

  std::byte* input(const Collective& collective, const Participant& rank, uint64_t step) const override {
    return rank.shared_data.get() + step * collective.plan.piece();
  }
  std::byte* output(const Collective& collective, const Participant& rank, uint64_t step) const override {
    return input(collective, rank, step);
  }

  void publish_result(const Participant& rank, uint64_t /*step*/, bool is_last) const override {
    Control& control = rank.region->control();
    if (is_last) {
      mark_done(rank, 0);
      control.for_rank.notify();
    } else {
      ++control.steps_elsewhere;
    }
  }
};

}  // namespace

CpuBackend::CpuBackend()
    : slots_(std::make_unique<SlotExecutor>()), in_place_(std::make_unique<InPlaceExecutor>()) {}

size_t CpuBackend::slots_for(Clock::duration round_trip, int pods) const {
  return slots_to_fill_link(round_trip, pods);
}

Executor* CpuBackend::executor(DataPath path) {
  switch (path) {
    case DataPath::kSlotCopy:
      return slots_.get();
    case DataPath::kInPlace:
      return in_place_.get();
    default:
      return nullptr;
  }
}

}  // namespace gradkeel::cpu
