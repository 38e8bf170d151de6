// The sidecar's Prometheus series, as docs/monitoring.md lists them.
//
// The server's threads record into it, and the HTTP server's thread scrapes it. Any thread may call any
// method, and only a scrape can wait for the GPU driver. Gauges of memory are read afresh at each scrape.
// Counters last as long as the object, and those of a rank as long as the pod has the same ranks.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "common/gpu/device.h"
#include "common/ipc/call.h"
#include "common/ipc/region.h"
#include "common/os/clock.h"
#include "common/os/fd.h"

namespace gradkeel {

class ProgressMetrics;
class SnapshotMetrics;

struct WorkerGpus {
  std::vector<gpu::Device> devices;  // in rank order; none for CPU ranks
  int first_rank = 0;
  int launcher = 0;  // the process that the ranks descend from, if this one can see it
};

// The bytes that a rank's stores take.
struct StoreUsage {
  uint64_t owned = 0;    // values, and the state that it keeps itself
  uint64_t on_host = 0;  // allocated by the sidecar
  uint64_t on_gpu = 0;
};

class Metrics {
 public:
  // GPU ranks have series from the start. Construct it before this process has a CUDA context.
  Metrics(std::string training_job, std::string node, WorkerGpus gpus = {});
  ~Metrics();

  // For a job that restarts in place: the ranks are about to start. Nothing of the last attempt may be
  // recorded after this. If `first_rank` has changed, the series of the old rank numbers end.
  void start_attempt(int attempt, int first_rank, int world_size);

  // The attempt is over. Of several calls, the first counts.
  void end_attempt();

  // The whole job's restarts so far.
  void set_restarts(const std::map<std::string, int>& by_cause);

  void set_standby_memory(uint64_t bytes);

  // These last as long as this object, across attempts.
  SnapshotMetrics& snapshots();
  ProgressMetrics& progress();

  // `status_file` is the process's /proc/self/status, which is read at each scrape.
  void watch_rank(int rank, Fd status_file, uint64_t memory_limit, std::shared_ptr<const Region> region);

  // Gives a rank whose NCCL calls are watched its series of waiting and lateness.
  void add_rank(int rank);

  // Its use of memory is no longer reported. Its peak and its counters stay.
  void forget_rank(int rank);

  // The size of the device buffers that a GPU rank shares with the sidecar: 0 once they are freed.
  void set_device_buffers(int rank, uint64_t bytes);

  void set_store_usage(int rank, const StoreUsage& store_usage);

  // How NCCL says that it reaches `peer`: "P2P", "SHM" or "NET". Both are ranks in the world.
  void set_nccl_link(int rank, int peer, std::string_view transport);

  void record(int rank, Op op, uint64_t bytes, Clock::duration duration);

  void record_many(const CallTotals& added);

  // Records what the watched ranks have counted in their regions since the last time. A scrape does that too,
  // so this is for the time of training, which runs until the latest collective that has been recorded.
  void read_ranks_totals();

  void add_lateness(int rank, Clock::duration duration);

  // How long each rank's present wait for others has lasted. Those left out are not waiting.
  void set_waiting(std::map<int, Clock::duration> by_rank);

  // The text that names the ranks that keep others waiting, anywhere in the job. Empty if there are none.
  void set_warning(std::string text);
  std::string warning();

  // In Prometheus's text format.
  std::string scrape();

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace gradkeel
