#include "sidecar/backend/nccl/gpu_thread.h"

#include <ranges>

#include "common/cuda/poll_backoff.h"
#include "common/gpu/nvml.h"
#include "common/os/thread.h"
#include "common/text/text.h"

namespace gradkeel::nccl {
namespace {

// The driver and NCCL say that memory has run out, but not how much there is.
std::string with_free_memory(const std::string& cause, const std::string& uuid) try {
  const auto says = [&](std::string_view words) { return cause.find(words) != std::string::npos; };
  if (!says("OUT_OF_MEMORY") && !says("'out of memory'") && !says("Failed to CUDA")) return cause;
  const gpu::Memory memory = gpu::Nvml().memory({.uuid = uuid});
  return cat(cause, "; ", (memory.total - memory.used) >> 20, " of ", memory.total >> 20,
             " MiB are free, and the sidecar needs room for a context and NCCL's buffers");
} catch (const Error&) {
  return cause;
}

}  // namespace

GpuThread::GpuThread(int rank, std::string uuid, GpuBufferLayout layout, int world_size, Failure& failure)
    : name(cat("rank ", rank, " on ", uuid)),
      uuid_(std::move(uuid)),
      layout_(layout),
      world_size_(world_size),
      failure_(failure),
      thread_(start_thread("for a GPU", [this](const std::stop_token& stop) {
        run(stop);
        ending_.set_value();
      })) {}

std::shared_ptr<RankBuffer> GpuThread::memory() const {
  buffer();
  std::shared_ptr<RankBuffer> memory = memory_.lock();
  if (!memory) throw Error(failure_.is_set() ? failure_.message() : "the gradkeel sidecar was stopped");
  return memory;
}

void GpuThread::submit(QueueKey key, std::unique_ptr<Task> task) {
  const std::scoped_lock lock(mutex_);
  incoming_.emplace_back(key, std::move(task));
  changed_.notify_one();
}

void GpuThread::run(const std::stop_token& stop) try {
  load_libraries();
  const auto memory = std::make_shared<RankBuffer>(uuid_, layout_.largest_bytes(world_size_));
  const cuda::Context& context = memory->context;
  const cuda::Context::Scope scope(context);
  SharedBlock first = memory->grow(0, layout_.bytes());
  GpuBufferLayout layout = layout_;
  layout.allocated_bytes = first.bytes;
  memory_ = memory;
  opened_.set_value({std::move(first.file), layout});
  // These end in the reverse order: the communicators stop their kernels, the pool waits for its streams, and
  // only then is the memory unmapped.
  Queues queues;
  StreamPool streams;
  CommunicatorTable communicators(context, failure_, [this] {
    const std::scoped_lock lock(mutex_);
    has_released_ = true;
    changed_.notify_one();
  });
  try {
    serve(stop, queues, communicators, streams, memory->address());
    if (!failure_.is_set() && std::ranges::all_of(queues | std::views::values, &TaskQueue::empty))
      communicators.close_all();
  } catch (const std::exception& error) {
    // The job fails here, before the aborts, which may take long.
    failure_.set(cat(name, ": ", with_free_memory(error.what(), uuid_)));
  }
} catch (const std::exception& error) {
  opened_.set_exception(std::make_exception_ptr(
      Error(cat("the sidecar cannot serve ", name, ": ", with_free_memory(error.what(), uuid_)))));
}

void GpuThread::serve(const std::stop_token& stop, Queues& queues, CommunicatorTable& communicators,
                      StreamPool& streams, CUdeviceptr buffer) {
  const std::stop_callback on_failure(failure_.token(), [this] {
    const std::scoped_lock lock(mutex_);
    changed_.notify_one();
  });
  for (cuda::PollBackoff backoff; !stop.stop_requested() && !failure_.is_set();) {
    std::unique_lock lock(mutex_);
    if (std::ranges::all_of(queues | std::views::values, &TaskQueue::empty))
      changed_.wait(lock, stop, [this] { return !incoming_.empty() || has_released_ || failure_.is_set(); });
    auto arrivals = std::exchange(incoming_, {});
    const bool has_released = std::exchange(has_released_, false);
    lock.unlock();

    if (has_released) communicators.close_released();
    bool moved = !arrivals.empty();
    for (auto& [key, task] : arrivals) queues.try_emplace(key, buffer).first->second.push(std::move(task));
    for (auto& [key, queue] : queues) moved |= queue.advance(communicators, streams);
    moved ? backoff.restart() : backoff.pause();
  }
}

}  // namespace gradkeel::nccl
