#pragma once

#include <string>

#include "sidecar/backend/nccl/library.h"

namespace gradkeel::nccl {

// What one rank needs to join a communicator.
struct Invitation {
  std::string id;  // the bytes of an ncclUniqueId
  int rank = 0;
  int size = 0;
};

std::string new_id();

// A non-blocking communicator on the current context's GPU. One thread makes, uses and destroys it, so
// none is inside NCCL when it is aborted.
class Communicator {
 public:
  explicit Communicator(const Invitation& invitation);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  // Aborts it, unless it has been closed. That also ends its kernels.
  ~Communicator();

  // Whether the last call on it is over, so that another may be made. Throws Error if it has failed.
  bool ready() const;

  // A kernel ends when its data is queued for the network. This sends it, and is over once ready().
  void flush() const;
  void close();

  ncclComm_t get() const { return handle_; }

 private:
  ncclComm_t handle_ = nullptr;
};

}  // namespace gradkeel::nccl
