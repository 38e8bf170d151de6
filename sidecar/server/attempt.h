// One attempt of a job, as one sidecar sees it: its clients, its connections to other pods, its groups and
// communicators, its monitor and its first error.
//
// The Server makes it and destroys it, and calls it from one thread at a time. Each client has a Session,
// whose thread uses the parts below. Destroying it ends every thread and frees all that it held, so nothing
// of one attempt reaches the next.
#pragma once

#include <atomic>
#include <list>
#include <mutex>

#include "sidecar/server/group_files.h"
#include "sidecar/server/groups.h"
#include "sidecar/server/monitor_thread.h"
#include "sidecar/server/session.h"
#include "sidecar/server/transfer_router.h"

namespace gradkeel {

struct ServerConfig {
  // How many of a launcher's pings may go unanswered.
  int pings_allowed() const;

  Membership membership;
  std::string socket_path;
  int metrics_port = 0;    // for the launcher to tell the ranks
  bool aggregates = true;  // else ranks are turned away
  placement::Rules placement;
  std::string node;
  std::function<void(int worker, const std::string& node)> on_peer_node;  // optional; on the reader thread
  Timeouts timeouts;
  bool restarts_in_place = false;  // then there is no attempt until Server::restart()

  // These are empty for CPU ranks.
  std::vector<std::string> gpus;           // UUIDs, in rank order
  std::map<int, uint64_t> gpu_capacities;  // by place in `gpus`
  std::function<std::unique_ptr<GpuBackend>(const Membership&, Failure&)> make_gpu_backend;
};

class Attempt {
 public:
  // `peer_listener` stays the caller's, and is -1 in a job of one worker, or if connections are adopted.
  Attempt(ServerConfig config, int peer_listener, Backend& backend, Metrics& metrics);
  ~Attempt();

  // Starts a session for a client that has just connected.
  void serve(Fd socket);

  void adopt(std::unique_ptr<ByteStream> stream, int worker) { transport_.adopt(std::move(stream), worker); }

  // Has every worker's launcher stop its ranks.
  void stop(const Cause& cause) { transport_.stop_job(cause); }

  // Says goodbye to the other pods, and disconnects the clients with this reason. Only the first call counts.
  void end(const std::string& reason);

 private:
  friend class Session;

  void announce_failure_once();
  void announce_failure();
  void announce_group_failure(const GroupFailMessage& message);

  // For an error that is the sidecar's and no rank's, such as a thread that cannot start.
  std::string describe_own_fault(const Error& error) const;
  void fail_by_own_fault(const Error& error);

  const ServerConfig config_;
  Metrics& metrics_;
  std::string end_reason_;  // written before `ending_` is set
  std::atomic<bool> ending_ = false;
  AttemptFailure failure_;
  ClientRegistry clients_;
  std::once_flag announced_;
  std::stop_callback<std::function<void()>> on_failure_;
  const std::unique_ptr<GpuBackend> gpu_backend_;  // null for CPU ranks
  GroupFiles group_files_;

  // These two come before the transport, whose thread calls them as soon as it exists.
  MonitorThread monitor_;
  TransferRouter transfers_;
  Transport transport_;

  GroupTable groups_;
  std::list<Session> sessions_;
};

}  // namespace gradkeel
