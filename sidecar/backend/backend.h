#pragma once

#include <memory>

#include "sidecar/backend/collective.h"

namespace gradkeel {

// One rank's ordered queue of work on its device. Only that rank's engine thread calls it.
class Stream {
 public:
  virtual ~Stream() = default;

  // Launches this rank's share of a collective, behind all that was launched before. It is called for
  // every local rank, each on its own thread, and `turn` numbers those calls from 0.
  //
  // It may return before any data has moved: nothing waits on the return. A step may start once
  // await_inputs() allows, and is over when the backend calls finish_step(), once per pod and from
  // any thread, as a device's completion callback would. Throwing fails the job.
  virtual void launch(const std::shared_ptr<Collective>& collective, int turn) = 0;
};

// Moves and reduces data for one kind of device. The engine has already ordered and compared the calls.
class Backend {
 public:
  virtual ~Backend() = default;

  // Called on the rank's engine thread, at its first collective, so that an unused device costs nothing.
  virtual std::unique_ptr<Stream> open_stream(int rank) = 0;
};

}  // namespace gradkeel
