#include "trainer/client/gpu_collectives.h"

#include <algorithm>

#include "common/cuda/poll_backoff.h"
#include "common/os/thread.h"

namespace gradkeel::client {

void copy_in(CUdeviceptr place, const View& from, uint64_t offset, uint64_t length,
             const cuda::Stream& stream) {
  from.visit_runs(offset, length, [&](std::byte* run, size_t done, size_t bytes) {
    GRADKEEL_CUDA(cuMemcpyDtoDAsync, place + done, reinterpret_cast<CUdeviceptr>(run), bytes, stream.get());
  });
}

void copy_out(CUdeviceptr place, const View& to, uint64_t offset, uint64_t length,
              const cuda::Stream& stream) {
  to.visit_runs(offset, length, [&](std::byte* run, size_t done, size_t bytes) {
    GRADKEEL_CUDA(cuMemcpyDtoDAsync, reinterpret_cast<CUdeviceptr>(run), place + done, bytes, stream.get());
  });
}

GpuCollectives::GpuCollectives(const cuda::Context& context, CUdeviceptr buffer, Control& control,
                               const Failure& failure, FailJob fail_job)
    : context_(context),
      buffer_(buffer),
      control_(control),
      failure_(failure),
      fail_job_(std::move(fail_job)),
      counters_(&control, Region::kPage) {}

void GpuCollectives::unblock() {
  thread_ = {};
  if (!awaits_sidecar()) return;
  for (auto& done : control_.gpu_slots_done) done.store(steps_added_);
  control_.gpu_steps_done.store(steps_added_);
}

GpuCollectives::~GpuCollectives() {
  unblock();
  for (const cuda::Stream& stream : streams_) cuda::driver().cuStreamSynchronize(stream.get());
}

GpuCollectives::Span GpuCollectives::span_of(const Work& work) {
  Span span;
  for (const auto* side : {&work.inputs, &work.outputs}) {
    for (const View& part : *side) {
      part.visit_runs(0, part.bytes(), [&](std::byte* run, size_t, size_t bytes) {
        const auto address = reinterpret_cast<uintptr_t>(run);
        span = {std::min(span.begin, address), std::max(span.end, address + bytes)};
      });
    }
  }
  return span;
}

void GpuCollectives::add(std::shared_ptr<Work> work, GpuPlan plan, bool streams_may_wait,
                         const std::function<void()>& post) {
  const Span span = span_of(*work);
  const std::scoped_lock lock(mutex_);
  work->first_gpu_step = steps_added_;
  work->gpu_steps = plan.steps();
  work->gpu_event->has_unqueued_copies = true;
  steps_added_ += plan.steps();
  // The driver blocks once a stream's queue is full, and only the sidecar can empty it.
  post();
  calls_.push_back({std::move(work), std::move(plan), span});
  queue_copies(streams_may_wait ? steps_added_ : 0);
  if (calls_.empty()) return;
  if (!thread_.joinable())
    thread_ =
        start_thread("for copies on the GPU", [this](const std::stop_token& stop) { follow_sidecar(stop); });
  added_.notify_one();
}

void GpuCollectives::queue_all_of(const Work& work) {
  if (!work.gpu_event->has_unqueued_copies) return;
  const std::scoped_lock lock(mutex_);
  queue_copies(work.first_gpu_step + work.gpu_steps);
}

// Streams may wait for the steps with numbers below the given one. True if anything was queued.
bool GpuCollectives::queue_copies(uint64_t may_wait_below) {
  bool moved = false;
  try {
    const cuda::Context::Scope scope(context_);
    while (!calls_.empty() && !failure_.is_set()) {
      Call& call = calls_.front();
      if (!advance(call, call.work->first_gpu_step < may_wait_below)) break;
      moved = true;
      if (call.drained < call.plan.steps()) continue;
      call.work->gpu_event->event.record(call.stream->get());
      call.work->gpu_event->has_unqueued_copies = false;
      calls_.pop_front();
    }
  } catch (const Error& error) {
    fail_job_(error.what());
  }
  if (failure_.is_set()) calls_.clear();
  return moved;
}

// Queues one step's copy in or out, if it can. Staging runs ahead as far as the slots allow, so that these
// copies overlap the sidecar's work on other steps.
bool GpuCollectives::advance(Call& call, bool may_wait) {
  if (call.stream == nullptr) begin(call);
  const uint64_t oldest = call.work->first_gpu_step + call.drained;
  if (call.staged < std::min(call.plan.steps(), call.drained + call.plan.steps_at_once())) {
    stage(call);
  } else if (may_wait || control_.gpu_slots_done[call.plan.first_slot(oldest)].load() > oldest) {
    drain(call);
  } else {
    return false;
  }
  return true;
}

// A group that is no slot's latest user has finished before the latest input was staged, so it can change
// streams. One is free, unless it belongs to the user of the first slot, whom this call must wait for anyway.
const cuda::Stream& GpuCollectives::stream_for(const Call& call) const {
  for (const Slot& slot : slots_) {
    if (slot.stream != nullptr && slot.group == call.work->group->id) return *slot.stream;
  }
  for (const cuda::Stream& stream : streams_) {
    if (std::ranges::count(slots_, &stream, &Slot::stream) == 0) return stream;
  }
  return *slots_[call.plan.first_slot(call.work->first_gpu_step)].stream;
}

void GpuCollectives::begin(Call& call) {
  call.stream = &stream_for(call);
  const auto wait_for = [&](const cuda::Event& event) {
    GRADKEEL_CUDA(cuStreamWaitEvent, call.stream->get(), event.get(), 0);
  };
  wait_for(call.work->gpu_event->event);
  wait_for(last_staged_);
  // Collectives that may touch the same memory run one after the other, whatever their groups.
  for (const Slot& slot : slots_) {
    const bool overlaps = slot.span.begin < call.span.end && call.span.begin < slot.span.end;
    if (overlaps && slot.stream != call.stream) wait_for(slot.freed);
  }
}

std::span<GpuCollectives::Slot> GpuCollectives::slots_of(const Call& call, uint64_t step) {
  return std::span(slots_).subspan(call.plan.first_slot(call.work->first_gpu_step + step),
                                   call.plan.slots_per_step());
}

void GpuCollectives::stage(Call& call) {
  const uint64_t step = call.staged++;
  const uint64_t number = call.work->first_gpu_step + step;
  const GpuPlan& plan = call.plan;
  const cuda::Stream& stream = *call.stream;
  for (Slot& slot : slots_of(call, step)) {
    if (slot.stream != nullptr && slot.stream != &stream)
      GRADKEEL_CUDA(cuStreamWaitEvent, stream.get(), slot.freed.get(), 0);
    slot.stream = &stream;
    slot.group = call.work->group->id;
    slot.span = call.span;
  }
  for (size_t part = 0; const View& input : call.work->inputs) {
    copy_in(buffer_ + plan.start(number) + plan.input(step, part++), input, step * plan.piece(),
            plan.length(input.bytes(), step), stream);
  }
  GRADKEEL_CUDA(cuStreamWriteValue64, stream.get(), counters_.address_of(&control_.gpu_steps_staged),
                number + 1, CU_STREAM_WRITE_VALUE_DEFAULT);
  if (call.staged == plan.steps()) last_staged_.record(stream.get());
}

void GpuCollectives::drain(Call& call) {
  const uint64_t step = call.drained++;
  const uint64_t number = call.work->first_gpu_step + step;
  const GpuPlan& plan = call.plan;
  const cuda::Stream& stream = *call.stream;
  steps_awaited_.store(number + 1);
  GRADKEEL_CUDA(cuStreamWaitValue64, stream.get(),
                counters_.address_of(&control_.gpu_slots_done[plan.first_slot(number)]), number + 1,
                CU_STREAM_WAIT_VALUE_GEQ);
  for (size_t part = 0; const View& output : call.work->outputs) {
    copy_out(buffer_ + plan.start(number) + plan.output(step, part++), output, step * plan.piece(),
             plan.length(output.bytes(), step), stream);
  }
  if (step + plan.steps_at_once() < plan.steps()) return;  // the call uses these slots again
  for (const Slot& slot : slots_of(call, step)) slot.freed.record(stream.get());
}

void GpuCollectives::follow_sidecar(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (added_.wait(lock, stop, [this] { return !calls_.empty(); }) && !stop.stop_requested()) {
    for (const cuda::PollBackoff backoff; !calls_.empty() && !queue_copies(0) && !stop.stop_requested();) {
      lock.unlock();
      backoff.pause();
      lock.lock();
    }
  }
}

}  // namespace gradkeel::client
