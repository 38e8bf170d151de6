#pragma once

#include <memory>
#include <string>

#include "common/clock.h"
#include "common/fd.h"
#include "sidecar/protocol/call.h"
#include "sidecar/protocol/region.h"

namespace gradkeel {

// The sidecar's Prometheus series, as docs/metrics.md lists them. Any thread may call it.
class Metrics {
 public:
  Metrics(std::string training_job, std::string node);
  ~Metrics();

  // `status_file` is the process's /proc/self/status, which is read at each scrape.
  void watch_rank(int rank, Fd status_file, uint64_t memory_limit, std::shared_ptr<const Region> region);

  // Its use of memory is no longer reported. Its peak and its counters stay.
  void forget_rank(int rank);

  void record(int rank, Op op, uint64_t bytes, Clock::duration duration);

  // In Prometheus's text format.
  std::string scrape();

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace gradkeel
