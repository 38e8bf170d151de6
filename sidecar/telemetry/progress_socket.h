// The Unix datagram socket on which rank 0 reports the job's progress, and the thread that reads it.
//
// It needs no session and no attempt, so it serves a job whoever carries out its collectives. A sender never
// waits: if this thread falls behind, a report is lost, and the next one says all that it did. An empty
// datagram is the launcher's, and is answered with the progress after all earlier reports.
#pragma once

#include <string>
#include <thread>

#include "common/os/fd.h"
#include "sidecar/telemetry/progress_metrics.h"

namespace gradkeel {

class ProgressSocket {
 public:
  ProgressSocket(const std::string& path, ProgressMetrics& metrics);

 private:
  void serve(const std::stop_token& stop) const;

  ProgressMetrics& metrics_;
  const Fd socket_;
  std::jthread thread_;
};

}  // namespace gradkeel
