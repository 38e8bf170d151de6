#include "sidecar/backend/cpu/cpu_backend.h"

#include "common/ipc/pod_memory.h"
#include "common/os/limits.h"
#include "sidecar/backend/cpu/step.h"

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

void await_staged(const Collective& collective, const Participant& rank, uint64_t step) {
  Control& control = rank.region->control();
  const auto staged = [&] { return control.steps_staged.load() > rank.call.first_step + step; };
  control.for_sidecar.wait([&] { return staged() || collective.has_failed(); }, kNever);
  collective.throw_if_failed();
  follow_last_user(rank, step);
}

// The base of the two executors for which the sidecar does the arithmetic: slots and in place. One collective
// may have ranks on both paths, and a step covers all local ranks, so each rank's data is found through that
// rank's own executor.
class StepExecutor : public Executor, public StepBuffers {
 public:
  // Steps are independent, so the local ranks' threads share them out, and one computes while another waits
  // for the network. They are taken in ascending order, so every pod is always at work on the oldest open
  // step, however many threads it has.
  void run(const std::shared_ptr<Collective>& collective, const Participant& /*rank*/,
           int thread_index) final {
    // With no network to wait for, more threads than CPUs would only slow each other down.
    if (thread_index >= cpus_ && collective->call.group->pods.size() == 1) return;
    const std::vector<Participant>& local = collective->call.local;
    for (uint64_t step = collective->take_step(); step < collective->steps; step = collective->take_step()) {
      for (const Participant& rank : local) executor_of(rank).await_input(*collective, rank, step);
      run_step(*collective, step, buffers_of);
      const bool is_last = collective->finish_part(collective->steps);
      for (const Participant& rank : local) executor_of(rank).publish_result(rank, step, is_last);
    }
  }

 private:
  // Returns once the step's input may be read and its output written. Throws Error after a failure.
  virtual void await_input(const Collective& collective, const Participant& rank, uint64_t step) const = 0;

  // Steps finish in any order. `is_last` says that all others have finished.
  virtual void publish_result(const Participant& rank, uint64_t step, bool is_last) const = 0;

  static const StepExecutor& executor_of(const Participant& rank) {
    return static_cast<const StepExecutor&>(*rank.executor);
  }
  static const StepBuffers& buffers_of(const Participant& rank) { return executor_of(rank); }

  const int cpus_ = usable_cpus();
};

// The rank stages each step in a slot, and copies the result out.
class SlotExecutor final : public StepExecutor {
 public:
  void announce(const Collective& collective, const Participant& rank) override {
    Control& control = rank.region->control();
    control.agreed_steps.store(collective.steps);
    control.agreed_slots.store(kSlots);
    mark_agreed(rank);
    // Such a rank stages nothing until it knows that the call is not a fused copy.
    if (may_fuse(rank.call.signature, rank.call.group_size)) control.for_rank.notify();
  }

  std::byte* input(const Participant& rank, const Plan& /*plan*/, uint64_t step) const override {
    return rank.region->input(step);
  }
  std::byte* output(const Participant& rank, const Plan& /*plan*/, uint64_t step) const override {
    return rank.region->output(rank.call.signature.op, step);
  }

 private:
  void await_input(const Collective& collective, const Participant& rank, uint64_t step) const override {
    await_staged(collective, rank, step);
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

  std::byte* input(const Participant& rank, const Plan& plan, uint64_t step) const override {
    return rank.shared_data.get() + step * plan.piece();
  }
  std::byte* output(const Participant& rank, const Plan& plan, uint64_t step) const override {
    return input(rank, plan, step);
  }

 private:
  void await_input(const Collective& collective, const Participant& rank, uint64_t /*step*/) const override {
    collective.throw_if_failed();
    follow_last_user(rank, 0);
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

// The ranks move the data among themselves. The sidecar starts them, and ends the collective when each has
// staged one empty step to say that it is done.
class FusedCopyExecutor final : public Executor {
 public:
  void announce(const Collective& /*collective*/, const Participant& rank) override {
    Control& control = rank.region->control();
    control.last_fused.store(rank.call.first_step + 1);
    mark_agreed(rank);
    control.for_rank.notify();
  }

  void run(const std::shared_ptr<Collective>& collective, const Participant& /*rank*/,
           int thread_index) override {
    if (thread_index != 0) return;
    for (const Participant& rank : collective->call.local) await_staged(*collective, rank, 0);
    collective->finish_part(1);
    for (const Participant& rank : collective->call.local) {
      mark_done(rank, 0);
      rank.region->control().for_rank.notify();
    }
  }
};

}  // namespace

CpuBackend::CpuBackend()
    : slots_(std::make_unique<SlotExecutor>()),
      in_place_(std::make_unique<InPlaceExecutor>()),
      fused_copy_(std::make_unique<FusedCopyExecutor>()) {}

Executor* CpuBackend::executor(DataPath path) {
  switch (path) {
    case DataPath::kSlotCopy:
      return slots_.get();
    case DataPath::kInPlace:
      return in_place_.get();
    case DataPath::kFusedCopy:
      return fused_copy_.get();
    default:
      return nullptr;
  }
}

}  // namespace gradkeel::cpu
