// RestartThread: runs a sidecar's part in the restarts of a job that restarts in place.
//
// Its thread does all the I/O for the Follower, and for the Coordinator if the members' file makes this
// sidecar that. It also accepts the other pods' connections, and hands the Server those that are for an
// attempt, and the snapshot service those for copies. Making and freeing an attempt can take seconds, in
// which the heartbeats must go on, so a second thread does that, in the order decided.
#pragma once

#include <condition_variable>
#include <deque>
#include <thread>

#include "sidecar/peer/member_links.h"
#include "sidecar/restart/coordinator.h"
#include "sidecar/restart/follower.h"
#include "sidecar/server/launcher_socket.h"
#include "sidecar/server/server.h"
#include "sidecar/snapshot/service.h"

namespace gradkeel {

// A sidecar's latest part in the restarts, for any thread.
class RestartStatusSlot {
 public:
  struct Value {
    std::optional<RestartStatus> status;  // only in the coordinator
    bool has_coordinator = false;
  };

  void set(Value value) {
    const std::scoped_lock lock(mutex_);
    value_ = std::move(value);
  }
  Value get() {
    const std::scoped_lock lock(mutex_);
    return value_;
  }

 private:
  std::mutex mutex_;
  Value value_;
};

class RestartThread {
 public:
  struct Config {
    std::string member;  // this worker's name
    std::string members_file;
    RestartPolicy policy;
    std::chrono::seconds longest_silence = kLongestMemberSilence;
    // For an error that leaves this sidecar unable to serve. It should end the process.
    std::function<void(const std::string&)> on_fatal_error;
  };

  // `server_config` is the one that `server` was made with.
  RestartThread(Config config, const ServerConfig& server_config, Fd peer_listener, Server& server,
                snapshot::Service& snapshots, Metrics& metrics, RestartStatusSlot& status);

 private:
  void run(const std::stop_token& stop);
  void poll_once(Deadline deadline);
  bool has_news_to_deliver() const;
  void read_members_file();
  void coordinate(MemberList list);
  void tick_coordinator();
  void on_member_message(int worker, RestartMessage message);

  Credentials credentials_for(int64_t attempt) const;
  Membership membership_for(int attempt) const;
  void read_from_coordinators();
  void take_invitation(std::unique_ptr<RestartLink>& link, const Invitation& invitation);
  void with_link(std::unique_ptr<RestartLink>& link, const std::function<void()>& use);
  void lose_coordinator(const std::string& why);
  void carry_out(Follower::Actions actions);

  void post(std::function<void()> task);
  void run_tasks(const std::stop_token& stop);

  const Config config_;
  // Of this only the job's id, its secret, its LinkSettings and these ranks' number hold.
  const Membership first_membership_;
  Server& server_;
  snapshot::Service& snapshots_;
  Metrics& metrics_;
  RestartStatusSlot& status_;
  Wakeup wakeup_;
  const Clock::time_point started_ = Clock::now();
  Clock::time_point next_heartbeat_;
  Clock::time_point next_file_read_;
  std::string file_text_;

  Follower follower_;
  LauncherSocket launcher_;
  PeerListener listener_;
  std::unique_ptr<RestartLink> followed_;            // to the coordinator
  std::list<std::unique_ptr<RestartLink>> callers_;  // that have yet to send their invitation

  std::optional<Coordinator> coordinator_;
  MemberLinks members_;

  std::mutex tasks_mutex_;
  std::condition_variable_any posted_;
  std::deque<std::function<void()>> tasks_;
  std::jthread task_thread_;
  std::jthread thread_;
};

}  // namespace gradkeel
