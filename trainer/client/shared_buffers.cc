#include "trainer/client/shared_buffers.h"

#include <algorithm>

#include "common/os/limits.h"
#include "common/text/text.h"

namespace gradkeel::client {

void* SharedBuffers::allocate(uint64_t bytes) {
  // Pages are claimed at once, so asking for too many would get the rank killed rather than refused.
  if (const uint64_t available = std::min(memory_limit(), memory_available()); bytes > available) {
    throw InvalidInput(
        cat("out of memory: a shared buffer needs ", bytes, " bytes, and there is room for ", available));
  }
  bytes = std::max<uint64_t>(bytes, 1);
  Buffer buffer{++buffers_made_};
  const Message answer = request_({Request::Kind::kMakeBuffer, buffer.number, bytes});
  try {
    buffer.pages = std::make_shared<SharedPages>(answer.attachment, bytes, true);
  } catch (const Error& error) {
    request_({Request::Kind::kFreeBuffer, buffer.number});
    throw InvalidInput(error.what());
  }
  std::byte* data = buffer.pages->data();
  const std::scoped_lock lock(buffers_mutex_);
  buffers_.emplace(reinterpret_cast<uintptr_t>(data), std::move(buffer));
  return data;
}

void SharedBuffers::free(const void* data) {
  std::unique_lock lock(buffers_mutex_);
  const auto buffer = buffers_.extract(reinterpret_cast<uintptr_t>(data));
  lock.unlock();
  if (buffer.empty())
    throw InvalidInput("that address is not from gradkeel_alloc, or has been freed already");
  request_({Request::Kind::kFreeBuffer, buffer.mapped().number});
}

void SharedBuffers::prepare(Work& work) {
  if (work.signature.op != Op::kAllReduce || buffers_made_.load() == 0) return;
  const uint64_t bytes = work.signature.bytes;
  const std::byte* data = work.inputs.front().as_one_run(0, bytes);
  if (data == nullptr || data != work.outputs.front().as_one_run(0, bytes)) return;
  const auto address = reinterpret_cast<uintptr_t>(data);
  const std::scoped_lock lock(buffers_mutex_);
  const auto below = buffers_.lower_bound(address);
  if (below == buffers_.end()) return;
  const auto& [start, buffer] = *below;
  if (!buffer.pages->holds(address - start, bytes) || address % item_bytes(work.signature.type) != 0) return;
  work.place = {buffer.number, address - start};
  work.buffer = buffer.pages;
}

}  // namespace gradkeel::client
