#pragma once

#include <cstdint>

#include "common/fd.h"
#include "sidecar/cuda/context.h"

// All of this needs a current context, when it is made and when it is destroyed.
namespace gradkeel::cuda {

// Device memory that two processes map. It travels as a descriptor, since CUDA's older IPC handles do not
// cross between containers.
class SharedMemory {
 public:
  // Allocates at least so many bytes. Throws Error, with the room that is left, if they do not fit.
  SharedMemory(const Context& context, uint64_t least_bytes);

  // Maps another process's, whose bytes() is given.
  SharedMemory(const Context& context, const Fd& file, uint64_t bytes);

  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;
  ~SharedMemory() { release(); }

  CUdeviceptr address() const { return address_; }
  uint64_t bytes() const { return bytes_; }
  Fd share() const;

 private:
  void map(const Context& context);
  void release();

  uint64_t bytes_ = 0;
  CUmemGenericAllocationHandle handle_ = 0;
  CUdeviceptr address_ = 0;
  bool mapped_ = false;
};

// Whole pages of host memory, which streams can wait on and write to.
class HostMapping {
 public:
  HostMapping(void* pages, size_t bytes);
  HostMapping(const HostMapping&) = delete;
  HostMapping& operator=(const HostMapping&) = delete;
  ~HostMapping();

  CUdeviceptr address_of(const void* value) const;

 private:
  void* pages_;
  CUdeviceptr address_ = 0;
};

}  // namespace gradkeel::cuda
