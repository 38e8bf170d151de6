#include "sidecar/transport/transport.h"

#include <sys/socket.h>

#include <array>

#include "common/log/log.h"

namespace gradkeel {
namespace {

constexpr auto kNoticeTimeout = 2s;
constexpr auto kDrainTimeout = 10s;
constexpr int kFramesPerTurn = 16;

Credentials credentials_of(const Membership& membership) {
  return {membership.secret,
          {.job = stable_hash(membership.job_id),
           .layout = stable_hash(membership.ranks.to_string()),
           .attempt = membership.attempt,
           .from = membership.worker},
          membership.ranks.workers()};
}

}  // namespace

Transport::Transport(Membership membership, Fd listener, Failure& failure, Handlers handlers)
    : membership_(std::move(membership)),
      credentials_(credentials_of(membership_)),
      failure_(failure),
      handlers_(std::move(handlers)),
      gate_(std::move(listener), credentials_),
      on_failure_(failure.token(), [this] { announce(FrameKind::kFail, failure_.message()); }),
      reader_([this](const std::stop_token& stop) { read_connections(stop); }),
      courier_([this](const std::stop_token& stop) { deliver_notices(stop); }) {}

Transport::~Transport() { close(); }

void Transport::join_ring() {
  if (membership_.ranks.workers() == 1) return;
  ring_dialler_ = std::jthread([this] {
    try {
      connection_to((membership_.worker + 1) % membership_.ranks.workers(), kNever, true);
    } catch (const Error& error) {
      log::debug("stopped dialling the next worker: ", error.what());
    }
  });
}

void Transport::connect(int worker, Deadline deadline) { connection_to(worker, deadline, false); }

// A name may resolve late, or for a while to an earlier owner of the address, so a patient caller
// outlasts refusals too.
std::shared_ptr<Connection> Transport::connection_to(int worker, Deadline deadline, bool patient) {
  const std::stop_token closing = closing_.get_token();
  std::string obstacle = "it does not answer";
  std::unique_lock lock(mutex_);
  Peer& peer = peers_[worker];
  for (Milliseconds pause = 5ms; !peer.connection; pause = std::min(pause * 2, 250ms)) {
    if (closing.stop_requested() || Clock::now() >= deadline) {
      throw Error(cat("cannot reach ", membership_.ranks.describe(worker), ": ", obstacle));
    }
    if (!peer.dialling) {
      peer.dialling = true;
      lock.unlock();
      std::exception_ptr refusal;
      try {
        adopt(dial(credentials_, worker, membership_.address_of(worker)), worker);
      } catch (const Refused& error) {
        if (patient && obstacle != error.what()) log::warning(error.what());
        obstacle = error.what();
        refusal = std::current_exception();
      } catch (const Error& error) {
        obstacle = error.what();
      }
      lock.lock();
      peer.dialling = false;
      arrived_.notify_all();
      if (refusal && !patient) std::rethrow_exception(refusal);
    }
    changed_.wait_for(lock, closing, pause, [&] { return peer.connection != nullptr; });
  }
  return peer.connection;
}

void Transport::adopt(Fd socket, int worker) {
  log::debug("connected to ", membership_.ranks.describe(worker));
  const auto connection = std::make_shared<Connection>(std::move(socket), worker);
  const std::scoped_lock lock(mutex_);
  Peer& peer = peers_[worker];
  if (!peer.connection) peer.connection = connection;
  ++peer.open;
  connections_.push_back(connection);
  wakeup_.signal();
  changed_.notify_all();
}

void Transport::write(int worker, FrameKind kind, const Tag& tag, std::span<const Bytes> parts,
                      Deadline deadline) {
  if (!connection_to(worker, deadline, true)->write(kind, tag, parts, deadline, closing_.get_token())) {
    throw Error(cat(membership_.ranks.describe(worker), Clock::now() >= deadline
                                                            ? " has stopped taking data"
                                                            : " has ended while others need it"));
  }
}

void Transport::send(int worker, const Tag& tag, std::span<const Bytes> parts, Deadline deadline) {
  write(worker, FrameKind::kTagged, tag, parts, deadline);
}

void Transport::send_note(int worker, std::span<const Bytes> parts, Deadline deadline) {
  write(worker, FrameKind::kNote, {}, parts, deadline);
}

std::optional<Payload> Transport::receive(int worker, const Tag& tag, Deadline deadline) {
  std::unique_lock lock(mutex_);
  while (true) {
    if (const auto found = mailbox_.find({worker, tag}); found != mailbox_.end()) {
      Payload payload = std::move(found->second.front());
      found->second.pop_front();
      if (found->second.empty()) mailbox_.erase(found);
      return payload;
    }
    failure_.throw_if_tripped();
    if (peers_[worker].gone())
      throw Error(cat(membership_.ranks.describe(worker), " has ended while others need it"));
    if (Clock::now() >= deadline) return std::nullopt;
    arrived_.wait_until(lock, deadline);
  }
}

void Transport::stop_job(const std::string& cause) {
  if (!stopped_.trip(cause)) return;
  announce(FrameKind::kStop, cause);
  if (handlers_.on_stop) handlers_.on_stop(cause);
  failure_.trip(cause);
}

std::string Transport::host_of(int worker) {
  return remote_address(connection_to(worker, Clock::now(), false)->fd()).host;
}

void Transport::announce(FrameKind kind, const std::string& text) {
  const std::scoped_lock lock(mutex_);
  notices_.push_back({kind, text});
  arrived_.notify_all();
  changed_.notify_all();
}

// Sends every notice to every peer, those that connect later too. It finishes what is due before it stops.
void Transport::deliver_notices(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  Peer* due = nullptr;
  const auto find_due = [&] {
    for (auto& [worker, peer] : peers_) {
      due = &peer;
      if (peer.open > 0 && peer.notices_sent < notices_.size()) return true;
    }
    return false;
  };
  while (changed_.wait(lock, stop, find_due)) {
    const Notice notice = notices_[due->notices_sent++];
    const auto connection = due->connection;
    lock.unlock();
    connection->write(notice.kind, {}, std::array{as_bytes(notice.text)}, Clock::now() + kNoticeTimeout);
    lock.lock();
  }
}

void Transport::close() {
  if (!closing_.request_stop()) return;
  ring_dialler_ = {};
  courier_ = {};
  const Deadline deadline = Clock::now() + (failure_.tripped() ? kNoticeTimeout : kDrainTimeout);
  std::unique_lock lock(mutex_);
  // Closing a socket that has unread data would discard what we sent, so the other side closes first.
  while (!connections_.empty() && Clock::now() < deadline) {
    const auto connections = connections_;
    lock.unlock();
    for (const auto& connection : connections) {
      connection->write(FrameKind::kGoodbye, {}, {}, deadline);
      ::shutdown(connection->fd(), SHUT_WR);
    }
    lock.lock();
    changed_.wait_until(lock, deadline, [&] { return connections_ != connections; });
  }
  lock.unlock();
  reader_ = {};
}

void Transport::read_connections(const std::stop_token& stop) try {
  const std::stop_callback wake(stop, [this] { wakeup_.signal(); });
  std::vector<std::shared_ptr<Connection>> connections;
  std::vector<pollfd> entries;
  while (!stop.stop_requested()) {
    {
      const std::scoped_lock lock(mutex_);
      connections = connections_;
    }
    entries.clear();
    for (const auto& connection : connections) entries.push_back({connection->fd(), POLLIN, 0});
    entries.push_back({wakeup_.fd(), POLLIN, 0});
    const Deadline deadline = gate_.watch(entries);
    if (::poll(entries.data(), entries.size(), poll_timeout(deadline)) < 0) continue;

    for (size_t i = 0; i < connections.size(); ++i) {
      if (entries[i].revents != 0) read_from(connections[i]);
    }
    const auto others = std::span(entries).subspan(connections.size());
    if (Clock::now() >= deadline || std::ranges::any_of(others, &pollfd::revents)) {
      wakeup_.clear();
      gate_.admit([this](Fd socket, int worker) { adopt(std::move(socket), worker); });
    }
  }
} catch (const std::exception& error) {
  failure_.trip(
      cat("the sidecar of ", membership_.ranks.describe(membership_.worker), " failed: ", error.what()));
}

void Transport::read_from(const std::shared_ptr<Connection>& connection) {
  const int worker = connection->worker();
  try {
    for (int frames = 0; frames < kFramesPerTurn; ++frames) {
      std::optional<Frame> frame = connection->read();
      if (!frame) break;
      dispatch(worker, std::move(*frame));
    }
  } catch (const Error& error) {
    ::shutdown(connection->fd(), SHUT_RDWR);
    std::unique_lock lock(mutex_);
    Peer& peer = peers_[worker];
    if (peer.open == 1 && !peer.said_goodbye && !closing_.stop_requested()) {
      lock.unlock();
      stop_job(cat("lost the sidecar of ", membership_.ranks.describe(worker), ": ", error.what()));
      lock.lock();
    }
    --peer.open;
    std::erase(connections_, connection);
    arrived_.notify_all();
    changed_.notify_all();
  }
}

void Transport::dispatch(int worker, Frame frame) {
  if (frame.kind == FrameKind::kNote) {
    if (handlers_.on_note) handlers_.on_note(frame.payload);
  } else if (frame.kind == FrameKind::kFail) {
    failure_.trip(std::string(frame.payload.text()));
  } else if (frame.kind == FrameKind::kStop) {
    stop_job(std::string(frame.payload.text()));
  } else if (frame.kind == FrameKind::kGoodbye) {
    const std::scoped_lock lock(mutex_);
    peers_[worker].said_goodbye = true;
  } else if (!failure_.tripped()) {
    {
      const std::scoped_lock lock(mutex_);
      mailbox_[{worker, frame.tag}].push_back(std::move(frame.payload));
    }
    arrived_.notify_all();
  }
}

}  // namespace gradkeel
