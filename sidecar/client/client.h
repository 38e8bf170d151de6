#pragma once

#include <sys/types.h>

#include <memory>
#include <string>
#include <thread>

#include "common/failure.h"
#include "sidecar/client/collectives.h"
#include "sidecar/client/transfers.h"

namespace gradkeel::client {

// One rank's connection to its sidecar.
class Client {
 public:
  Client(const std::string& socket_path, int rank);
  ~Client();

  int rank() const { return rank_; }
  int world_size() const { return admission_.welcome.world_size; }

  void submit(const std::shared_ptr<Work>& work, bool will_wait);

  // False if the timeout came first. Throws Error if the work has failed.
  bool wait(Work& work, Milliseconds timeout);

  void abort(const std::string& reason);
  void close();

  // In the child of a fork the threads are missing, and the connection is the parent's.
  bool forked() const;

 private:
  void listen();
  void fail(const std::string& reason);
  void refuse_if_forked() const;

  const int rank_;
  const pid_t process_;
  Admission admission_;
  const Region region_;
  Failure failure_;
  Collectives collectives_;
  Transfers transfers_;
  std::jthread listener_;
};

}  // namespace gradkeel::client
