// The connections from one worker to the others: it dials them, accepts them, reads them and closes them.
//
// Any thread may call it. A connection is made when it is first needed. One thread reads them all and never
// blocks, so a write on the other side waits only for the network. It does not look into the frames.
#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <thread>
#include <vector>

#include "common/job/rank_map.h"
#include "sidecar/peer/connection.h"
#include "sidecar/peer/listener.h"

namespace gradkeel {

// Who a worker is, and where the others are.
struct Membership {
  int local_ranks() const { return ranks.ranks_of(worker); }
  bool is_local(int rank) const {
    return rank >= ranks.first_rank(worker) && rank < ranks.first_rank(worker) + local_ranks();
  }

  std::string job_id;
  int attempt = 0;
  std::string secret;
  RankMap ranks{{1}};
  int worker = 0;
  std::function<Address(int worker)> address_of;
  std::string settings;  // whatever else all the workers must have alike
  LinkSettings links;
};

Credentials credentials_of(const Membership& membership);

class ConnectionPool {
 public:
  // These are called with no lock held, mostly on the reading thread, and must not block.
  struct Handlers {
    std::function<void(const std::shared_ptr<Connection>&)> on_opened;
    std::function<std::shared_ptr<BodyReader>(const Connection&, const FrameHeader&)> find_reader;
    std::function<void(const Connection&, Frame)> on_frame;  // throws Error to end the connection
    std::function<void(const Connection&)> on_closed;
    std::function<void(int worker, const std::string& why)> on_lost;  // with no goodbye
    std::function<void()> on_changed;                                 // has_gone() may have become true
    std::function<void(const std::string&)> on_error;                 // the reading thread has ended
    PeerListener::OnMismatch on_mismatch;
  };

  ConnectionPool(const Membership& membership, Fd listener, Handlers handlers);
  ~ConnectionPool();

  // Starts the reading thread. Nothing is accepted before.
  void start();

  // Keeps a connection to the next worker that is there, so that all the workers stay linked.
  void join_ring();

  // Dials if need be, and throws Error at the deadline. A name may resolve late, or for a while to an
  // earlier owner of the address, so it tries again after a refusal too, unless told to throw Refused.
  // A worker of this attempt that has other LinkSettings goes to on_mismatch, and is never tried again.
  enum class OnRefusal : uint8_t { kRetry, kThrow };
  std::shared_ptr<Connection> get(int worker, Deadline deadline, OnRefusal on_refusal = OnRefusal::kRetry);

  // Takes a stream that has passed the handshake.
  void add(std::unique_ptr<ByteStream> stream, int worker);

  // The end of that worker's connections will be no crash.
  void note_goodbye(int worker);

  // It was connected, and is no longer. All that it sent has been handed to on_frame.
  bool has_gone(int worker);

  // 0 if there is no connection to that worker.
  Clock::duration round_trip(int worker);

  // Ends all dialling, and every write that waits with the token. False if that was done before.
  bool begin_closing();
  std::stop_token closing() const { return closing_.get_token(); }

  // After that: says goodbye, and waits until the deadline for what was sent to arrive.
  void close(Deadline deadline);

 private:
  struct Peer {
    // All that we send takes the first connection, to keep its order. If both sides dial there are two.
    std::shared_ptr<Connection> connection;
    int open = 0;
    bool dialling = false;
    bool said_goodbye = false;
    std::string last_refusal;
  };

  void remove(const std::shared_ptr<Connection>& connection, const std::string& why);
  void keep_ring();
  bool reach(int worker);
  void read_connections(const std::stop_token& stop);
  void read_from(const std::shared_ptr<Connection>& connection);

  const Membership& membership_;
  const Credentials credentials_;
  const Handlers handlers_;
  PeerListener listener_;
  Wakeup wakeup_;
  std::stop_source closing_;

  std::mutex mutex_;
  std::condition_variable_any changed_;  // peers_ or connections_
  std::map<int, Peer> peers_;
  std::vector<std::shared_ptr<Connection>> connections_;

  std::jthread reader_;
  std::jthread ring_dialler_;
};

}  // namespace gradkeel
