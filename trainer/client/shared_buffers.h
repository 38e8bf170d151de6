// The shared memory that lets a rank's collectives bypass the slots: the buffers from gradkeel_alloc.
//
// Any thread may call it. A buffer stays mapped while work uses it, even if the program has freed it.
#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "common/ipc/messages.h"
#include "trainer/client/work.h"

namespace gradkeel::client {

class SharedBuffers {
 public:
  explicit SharedBuffers(std::function<Message(const Request&)> request) : request_(std::move(request)) {}

  // Throws InvalidInput if memory has run out.
  void* allocate(uint64_t bytes);

  // Throws InvalidInput unless allocate() returned that address.
  void free(const void* data);

  // For a collective in host memory: sets its `place` if it can be reduced in a shared buffer.
  void prepare(Work& work);

 private:
  struct Buffer {
    uint64_t number;
    std::shared_ptr<SharedPages> pages;
  };

  const std::function<Message(const Request&)> request_;
  std::atomic<uint64_t> buffers_made_ = 0;
  std::mutex buffers_mutex_;
  std::map<uintptr_t, Buffer, std::greater<>> buffers_;  // by address
};

}  // namespace gradkeel::client
