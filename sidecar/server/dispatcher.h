// The thread that serves the collectives that a rank posts in one of its regions.
//
// It reads each call, checks it, waits in the GroupTable for the other ranks, and runs the executor that was
// chosen for this rank. A region's calls are served in the order posted. If a call's group fails, the call is
// dropped. Any other error fails the job and ends the thread. The rank's session makes it, and stops it.
#pragma once

#include <atomic>
#include <memory>
#include <thread>

#include "sidecar/backend/backend.h"
#include "sidecar/server/held_groups.h"

namespace gradkeel {

class Dispatcher {
 public:
  // What all of a rank's dispatchers share.
  struct Context {
    int rank;
    GroupTable& groups;
    HeldGroups& held;
    Failure& failure;
  };

  // With `serves_gpu` the region is the one for the rank's calls on its GPU. Throws ThreadError.
  Dispatcher(const Context& context, std::shared_ptr<Region> region, bool serves_gpu);

  const Region& region() const { return *region_; }

  // The thread ends after its present call. Destroying the dispatcher waits for that.
  void stop() { thread_.request_stop(); }
  bool has_ended() const { return has_ended_.load(); }

 private:
  void run(const std::stop_token& stop);
  void serve_call(std::vector<int>& members) const;
  Participant read_call(std::vector<int>& members) const;

  const Context context_;
  const std::shared_ptr<Region> region_;
  const bool serves_gpu_;
  std::atomic<bool> has_ended_ = false;
  std::jthread thread_;
};

}  // namespace gradkeel
