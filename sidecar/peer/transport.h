// Typed, authenticated messages between the workers of one attempt of one job.
//
// The sidecar uses it for collectives, sends and reports, and `gradkeel run` for its rendezvous. Any thread
// may call it. It says what each message means, and leaves the rest to three parts: ConnectionPool has the
// connections, Mailbox delivers tagged data, and ControlBroadcaster gets control messages to every worker.
// A failure anywhere sets every worker's AttemptFailure, which ends every wait here.
#pragma once

#include <atomic>
#include <functional>

#include "sidecar/peer/attempt_failure.h"
#include "sidecar/peer/connection_pool.h"
#include "sidecar/peer/control_broadcaster.h"
#include "sidecar/peer/group_failures.h"
#include "sidecar/peer/mailbox.h"

namespace gradkeel {

class Transport {
 public:
  // These run on the reading thread, which they must not block. An Error ends the connection.
  struct Handlers {
    std::function<void(const TransferMessage&, Bytes data)> on_transfer;
    std::function<void(const Cause&)> on_stop;
    std::function<void(int worker, Report)> on_report;
    PeerListener::OnMismatch on_mismatch;
    std::function<void(const GroupFailMessage&)> on_group_failure;
  };

  // Sets `failure` when another worker fails or crashes, and tells the others when it is set here.
  Transport(Membership membership, Fd listener, AttemptFailure& failure, Handlers handlers = {});
  ~Transport();

  // Links this worker to the next, so that control messages reach even those that share no collective.
  void join_ring() { pool_.join_ring(); }

  // For a sidecar that accepts the other workers' connections itself, and gives this no listener.
  void adopt(std::unique_ptr<ByteStream> stream, int worker) { pool_.add(std::move(stream), worker); }

  // Connects now. Unlike a send, it throws Refused at the first refusal.
  void connect(int worker, Deadline deadline);

  void send(int worker, const Tag& tag, std::span<const Bytes> parts, Deadline deadline);
  void send_transfer(int worker, const TransferMessage& message, Bytes data);

  // Empty if the deadline came first. Throws Error on failure, or if the worker has ended, and GroupError if
  // the tag's group has failed.
  std::optional<Payload> receive(int worker, const Tag& tag, Deadline deadline);

  // A receive that does not wait: see Mailbox. If it is over and has not arrived, the third throws the cause.
  void post(const std::shared_ptr<PostedReceive>& receive) { mailbox_.post(receive); }
  void withdraw(PostedReceive& receive) { mailbox_.withdraw(receive); }
  [[noreturn]] void throw_lost(const PostedReceive& receive) const;

  // 0 if there is no connection to that worker.
  Clock::duration round_trip(int worker) { return pool_.round_trip(worker); }

  // Has every worker's on_stop called, this one's too, with the first cause that it hears. Collectives go on
  // working after an interruption, so that the ranks can write a checkpoint together.
  void stop_job(const Cause& cause);

  // Has every worker's on_group_failure called, this one's too, once for each group.
  void fail_group(const GroupFailMessage& message);
  const GroupFailures& group_failures() const { return group_failures_; }

  // Has every other worker's on_report called. One that reads slowly may get only the latest.
  void publish(Report report);

  // Says goodbye, and waits a bounded time for what was sent to arrive.
  void close();

  // The address that a connected worker is seen to have.
  std::string host_of(int worker);

 private:
  ConnectionPool::Handlers pool_handlers();
  void write(int worker, FrameKind kind, const Tag& tag, std::span<const Bytes> parts, Deadline deadline);
  [[noreturn]] void throw_ended(int worker) const;
  bool has_failed(uint64_t group) const { return failure_.is_set() || group_failures_.has_failed(group); }
  void take(const Connection& source, Frame frame);

  // One for each kind of ControlMessage.
  void handle(const Connection& source, const FailMessage& message);
  void handle(const Connection& source, const StopMessage& message);
  void handle(const Connection& source, ReportMessage& message);
  void handle(const Connection& /*source*/, HeartbeatMessage /*empty*/) {}
  void handle(const Connection& source, GoodbyeMessage /*empty*/);
  void handle(const Connection& source, const GroupFailMessage& message);

  const Membership membership_;
  AttemptFailure& failure_;
  const Handlers handlers_;
  Failure stopped_;
  GroupFailures group_failures_;
  std::atomic<uint64_t> reports_published_ = 0;
  Mailbox mailbox_;
  ControlBroadcaster broadcaster_;
  std::stop_callback<std::function<void()>> on_failure_;
  ConnectionPool pool_;
};

}  // namespace gradkeel
