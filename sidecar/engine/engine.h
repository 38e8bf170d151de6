#pragma once

#include <atomic>
#include <list>
#include <thread>

#include "sidecar/backend/backend.h"
#include "sidecar/engine/meetings.h"
#include "sidecar/engine/roster.h"
#include "sidecar/telemetry/metrics.h"
#include "sidecar/transport/transport.h"

namespace gradkeel {

// Serves one worker's ranks from its construction to its destruction. docs/architecture.md has its threads.
class Engine {
 public:
  struct Config {
    Membership membership;
    std::string socket_path;
    int metrics_port = 0;  // for the launcher to tell the ranks
  };

  // `peer_listener` may be empty in a job of one worker.
  Engine(Config config, Fd peer_listener, Backend& backend, Metrics& metrics);
  ~Engine();

 private:
  struct Session {
    explicit Session(Fd socket) : outlet(std::move(socket)) {}
    Outlet outlet;
    std::atomic<bool> ended = false;
    std::jthread thread;
  };

  void accept_sessions(const std::stop_token& stop);
  void serve(Outlet& outlet);
  void serve_rank(Outlet& outlet, const Hello& hello, Fd status_file);
  void take_messages(Outlet& outlet, int rank, const Region* region);
  void route(Outlet& outlet, Note note, const Region& region);
  void take_remote_note(const Payload& payload);
  bool is_local(int rank) const;
  Welcome welcome() const;

  const Config config_;
  Backend& backend_;
  Metrics& metrics_;
  std::atomic<bool> closing_ = false;
  Failure failure_;
  Roster roster_;
  std::stop_callback<std::function<void()>> on_failure_;
  Transport transport_;
  Meetings meetings_;
  Fd listener_;
  std::list<Session> sessions_;  // the acceptor's alone while it runs
  std::jthread acceptor_;
};

}  // namespace gradkeel
