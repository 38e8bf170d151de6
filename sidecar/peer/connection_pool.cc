#include "sidecar/peer/connection_pool.h"

#include "common/log/log.h"
#include "common/os/thread.h"

namespace gradkeel {
namespace {

constexpr auto kRingDialTimeout = 1s;
constexpr int kFramesPerTurn = 16;

}  // namespace

Credentials credentials_of(const Membership& membership) {
  return {membership.secret,
          {.job = stable_hash(membership.job_id),
           .layout = stable_hash(cat(membership.ranks.to_string(), ' ', membership.settings)),
           .attempt = membership.attempt,
           .from = membership.worker,
           .links = membership.links},
          membership.ranks.workers()};
}

ConnectionPool::ConnectionPool(const Membership& membership, Fd listener, Handlers handlers)
    : membership_(membership),
      credentials_(credentials_of(membership)),
      handlers_(std::move(handlers)),
      listener_(std::move(listener), [this](int64_t) { return credentials_; }, handlers_.on_mismatch) {}

ConnectionPool::~ConnectionPool() { begin_closing(); }

void ConnectionPool::start() {
  reader_ = start_thread("to read from other pods",
                         [this](const std::stop_token& stop) { read_connections(stop); });
}

void ConnectionPool::join_ring() {
  if (membership_.ranks.workers() > 1)
    ring_dialler_ = start_thread("to call the next pod", [this] { keep_ring(); });
}

// While the next worker cannot be reached, those beyond it are tried in turn, until one closes the gap.
void ConnectionPool::keep_ring() {
  const int workers = membership_.ranks.workers();
  const auto ahead = [&](int places) { return (membership_.worker + places) % workers; };
  for (int next = 1, beyond = 2; next < workers && !closing_.stop_requested();) {
    if (reach(ahead(next))) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, closing(), [&] { return peers_[ahead(next)].said_goodbye; });
      beyond = ++next + 1;
    } else if (next + 1 < workers) {
      const bool reached = reach(ahead(beyond));
      const std::scoped_lock lock(mutex_);
      if (!reached || peers_[ahead(beyond)].said_goodbye)
        beyond = beyond + 1 < workers ? beyond + 1 : next + 1;
    }
  }
}

bool ConnectionPool::reach(int worker) try {
  get(worker, Clock::now() + kRingDialTimeout);
  return true;
} catch (const Refused&) {
  // For other LinkSettings, which has failed the attempt. There is no use in dialling again.
  std::unique_lock lock(mutex_);
  changed_.wait(lock, closing(), [] { return false; });
  return false;
} catch (const Error&) {
  return false;
}

std::shared_ptr<Connection> ConnectionPool::get(int worker, Deadline deadline, OnRefusal on_refusal) {
  std::unique_lock lock(mutex_);
  Peer& peer = peers_[worker];
  if (peer.connection) return peer.connection;
  std::string obstacle = "it does not answer";
  for (Milliseconds pause = 5ms; !peer.connection; pause = std::min(pause * 2, 250ms)) {
    if (closing_.stop_requested() || Clock::now() >= deadline) {
      throw Error(cat("cannot reach ", membership_.ranks.describe(worker), ": ", obstacle));
    }
    if (!peer.dialling) {
      peer.dialling = true;
      lock.unlock();
      std::exception_ptr refusal;
      bool is_notable = false;  // workers end an attempt at different moments
      try {
        add(dial(credentials_, worker, membership_.address_of(worker)), worker);
      } catch (const Refused& error) {
        obstacle = error.what();
        refusal = std::current_exception();
        is_notable = error.result != handshake::Result::kOtherAttempt;
        if (error.result == handshake::Result::kOtherLinks) {
          handlers_.on_mismatch(worker, membership_.address_of(worker).host, error);
          on_refusal = OnRefusal::kThrow;
        }
      } catch (const Error& error) {
        obstacle = error.what();
      }
      lock.lock();
      peer.dialling = false;
      lock.unlock();
      handlers_.on_changed();
      if (refusal && on_refusal == OnRefusal::kThrow) std::rethrow_exception(refusal);
      lock.lock();
      if (is_notable && std::exchange(peer.last_refusal, obstacle) != obstacle) log::warning(obstacle);
    }
    changed_.wait_for(lock, closing(), pause, [&] { return peer.connection != nullptr; });
  }
  return peer.connection;
}

void ConnectionPool::add(std::unique_ptr<ByteStream> stream, int worker) {
  log::debug("connected to ", membership_.ranks.describe(worker));
  const auto connection = std::make_shared<Connection>(std::move(stream), worker);
  handlers_.on_opened(connection);
  const std::scoped_lock lock(mutex_);
  Peer& peer = peers_[worker];
  if (!peer.connection) peer.connection = connection;
  ++peer.open;
  connections_.push_back(connection);
  wakeup_.signal();
  changed_.notify_all();
}

// A loss is reported before has_gone() is true, so that whoever waits for the worker hears the cause.
void ConnectionPool::remove(const std::shared_ptr<Connection>& connection, const std::string& why) {
  connection->stream().shut_down();
  handlers_.on_closed(*connection);
  std::unique_lock lock(mutex_);
  Peer& peer = peers_[connection->worker()];
  if (peer.open == 1 && !peer.said_goodbye && !closing_.stop_requested()) {
    lock.unlock();
    handlers_.on_lost(connection->worker(), why);
    lock.lock();
  }
  --peer.open;
  std::erase(connections_, connection);
  changed_.notify_all();
  lock.unlock();
  handlers_.on_changed();
}

void ConnectionPool::note_goodbye(int worker) {
  const std::scoped_lock lock(mutex_);
  peers_[worker].said_goodbye = true;
  changed_.notify_all();
}

bool ConnectionPool::has_gone(int worker) {
  const std::scoped_lock lock(mutex_);
  const Peer& peer = peers_[worker];
  return peer.connection && peer.open == 0 && !peer.dialling;
}

Clock::duration ConnectionPool::round_trip(int worker) {
  const std::scoped_lock lock(mutex_);
  const auto found = peers_.find(worker);
  if (found == peers_.end() || !found->second.connection) return {};
  return found->second.connection->stream().round_trip();
}

bool ConnectionPool::begin_closing() {
  if (!closing_.request_stop()) return false;
  ring_dialler_ = {};
  return true;
}

void ConnectionPool::close(Deadline deadline) {
  std::unique_lock lock(mutex_);
  // Closing a socket that has unread data would discard what we sent, so the other side closes first.
  while (!connections_.empty() && Clock::now() < deadline) {
    const auto connections = connections_;
    lock.unlock();
    for (const auto& connection : connections) {
      connection->write(FrameKind::kGoodbye, {}, {}, deadline);
      connection->stream().shut_down_writing();
    }
    lock.lock();
    changed_.wait_until(lock, deadline, [&] { return connections_ != connections; });
  }
  lock.unlock();
  reader_ = {};
}

void ConnectionPool::read_connections(const std::stop_token& stop) try {
  const std::stop_callback wake(stop, [this] { wakeup_.signal(); });
  std::vector<std::shared_ptr<Connection>> connections;
  std::vector<pollfd> entries;
  while (!stop.stop_requested()) {
    {
      const std::scoped_lock lock(mutex_);
      connections = connections_;
    }
    entries.clear();
    for (const auto& connection : connections) entries.push_back({connection->stream().poll_fd(), POLLIN, 0});
    entries.push_back({wakeup_.fd(), POLLIN, 0});
    const Deadline deadline = listener_.watch(entries);
    if (::poll(entries.data(), entries.size(), poll_timeout(deadline)) < 0) continue;

    for (size_t i = 0; i < connections.size(); ++i) {
      if (entries[i].revents != 0) read_from(connections[i]);
    }
    const auto others = std::span(entries).subspan(connections.size());
    if (Clock::now() >= deadline || std::ranges::any_of(others, &pollfd::revents)) {
      wakeup_.clear();
      listener_.accept([this](std::unique_ptr<ByteStream> stream, int worker, int64_t) {
        add(std::move(stream), worker);
      });
    }
  }
} catch (const std::exception& error) {
  handlers_.on_error(error.what());
}

void ConnectionPool::read_from(const std::shared_ptr<Connection>& connection) try {
  const Connection::FindReader find_reader = [&](const FrameHeader& header) {
    return handlers_.find_reader(*connection, header);
  };
  for (int frames = 0; frames < kFramesPerTurn; ++frames) {
    std::optional<Frame> frame = connection->read(find_reader);
    if (!frame) break;
    if (!frame->is_delivered) handlers_.on_frame(*connection, std::move(*frame));
  }
} catch (const Error& error) {
  remove(connection, error.what());
}

}  // namespace gradkeel
