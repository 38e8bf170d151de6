// MemberLinks: the coordinator's connections to the members of its list. It dials each until it answers, and
// again whenever the connection is lost.
//
// One thread polls it and calls it, and the handlers run on that thread. Threads of its own do the dialling,
// so a member that does not answer holds up nothing.
#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <thread>

#include "sidecar/peer/restart_link.h"

namespace gradkeel {

class MemberLinks {
 public:
  // Each gets the member's place in the list.
  struct Handlers {
    std::function<void(int worker)> on_connected;
    std::function<void(int worker, RestartMessage)> on_message;  // throws Error to end the connection
    std::function<void(int worker, const std::string& why)> on_lost;
    // A member has other LinkSettings. This one runs on a thread that dials.
    std::function<void(const Refused&)> on_other_links;
  };

  MemberLinks(std::string secret, LinkSettings links, std::string job_id,
              std::chrono::seconds longest_silence, Handlers handlers);
  ~MemberLinks() { stop_dialling(); }  // all at once, since each may be waiting for an answer

  // Keeps the connections to members that stay, and calls on_connected for each of those. The others are
  // closed.
  void set_members(const std::vector<Member>& members);

  // Members that have gone are no longer dialled.
  void stop_dialling();

  // Adds what to poll for. Pass exactly those entries to the next process().
  void watch(std::vector<pollfd>& entries) const;
  void process(std::span<const pollfd> entries);

  void heartbeat();
  void send(int worker, const RestartMessage& message);
  bool has_connections() const;

 private:
  struct Peer {
    Member member;
    int worker = 0;
    std::unique_ptr<RestartLink> link;
  };
  struct Dial {
    Member member;
    Milliseconds pause{};  // after it has failed
    std::string last_refusal;
  };

  void queue(Dial dial, Clock::time_point due);
  void keep_dialling(const std::stop_token& stop);
  void with_link(Peer& peer, const std::function<void(RestartLink&)>& use);

  const std::string secret_;
  const LinkSettings links_;
  const std::string job_id_;
  const std::chrono::seconds longest_silence_;
  const Handlers handlers_;
  std::map<std::string, Peer> peers_;  // by name
  std::vector<Peer*> by_worker_;
  Wakeup dialled_;

  std::mutex mutex_;
  std::condition_variable_any queued_;
  std::map<std::string, Member> wanted_;  // by name: those that lack a connection
  std::multimap<Clock::time_point, Dial> dials_;
  std::vector<std::pair<std::string, std::unique_ptr<ByteStream>>>
      streams_;  // new, with their members' names
  std::deque<std::jthread> diallers_;
};

}  // namespace gradkeel
