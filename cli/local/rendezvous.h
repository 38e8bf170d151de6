// How the workers of a `gradkeel run` job learn each other's addresses before any rank starts.
//
// The command's main thread calls these, and blocks in them. Across machines, every worker connects to
// worker 0 at the --master address and proves that it holds the shared secret. Every port that comes back is
// still held by a socket, so no other program can take it first.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "cli/local/local_job.h"
#include "common/os/net.h"

namespace gradkeel::cli {

// How the workers of one attempt find and recognise each other.
struct Endpoints {
  std::string job_id;
  std::string secret;
  Address master;
  Fd master_reservation;
  std::vector<Address> sidecars;  // by worker
  std::map<int, Fd> listeners;    // of the workers on this machine
};

// For a job whose workers are all on this machine, on loopback.
Endpoints local_endpoints(const LocalJob& job);

// For one worker of a job that spans machines. Worker 0 listens at `rendezvous` until all the others
// have told it their ports, and then tells them everybody's. After an exit program the others may be late,
// since theirs may take longer.
Endpoints exchange_endpoints(const LocalJob& job, int worker, const Address& rendezvous, int attempt,
                             bool follows_exit_program);

struct RankCounts {
  RankMap ranks{{1}};
  Address rendezvous;  // for exchange_endpoints
  Fd reservation;      // of its port, on worker 0
};

// An exchange before that one, for workers that each know only how many ranks they have themselves.
RankCounts exchange_rank_counts(int workers, int worker, int own_ranks, const Address& rendezvous,
                                const WorkerConfig& config);

}  // namespace gradkeel::cli
