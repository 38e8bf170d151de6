#include "sidecar/peer/control_broadcaster.h"

#include "common/os/thread.h"

namespace gradkeel {
namespace {

constexpr auto kRetryPeriod = 20ms;

}  // namespace

ControlBroadcaster::ControlBroadcaster(Milliseconds heartbeat)
    : heartbeat_(heartbeat),
      thread_(start_thread("to write to other pods", [this](const std::stop_token& stop) { run(stop); })) {}

void ControlBroadcaster::add(std::shared_ptr<Connection> connection) {
  const std::scoped_lock lock(mutex_);
  Route& route = routes_.emplace_back(std::move(connection));
  for (const auto& [worker, report] : reports_) route.reports_due.insert(worker);
  wake();
}

void ControlBroadcaster::remove(const Connection* connection) {
  const std::scoped_lock lock(mutex_);
  routes_.remove_if([&](const Route& route) { return route.connection.get() == connection; });
}

void ControlBroadcaster::announce(const ControlMessage& message) {
  const std::scoped_lock lock(mutex_);
  announcements_.push_back(to_frame(message));
  wake();
}

bool ControlBroadcaster::spread(const ReportMessage& message, const Connection* source) {
  const std::scoped_lock lock(mutex_);
  LatestReport& known = reports_[message.worker];
  if (message.version <= known.version) return false;
  known = {message.version, to_frame(message)};
  for (Route& route : routes_) {
    if (route.connection.get() != source) route.reports_due.insert(message.worker);
  }
  wake();
  return true;
}

void ControlBroadcaster::finish() {
  thread_ = {};
  const std::scoped_lock lock(mutex_);
  for (Route& route : routes_) send_due(route, true);
}

void ControlBroadcaster::wake() {
  has_work_ = true;
  woken_.notify_one();
}

void ControlBroadcaster::run(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  for (Deadline next_heartbeat = Clock::now() + heartbeat_; !stop.stop_requested();) {
    has_work_ = false;
    const bool heartbeat_due = Clock::now() >= next_heartbeat;
    if (heartbeat_due) next_heartbeat = Clock::now() + heartbeat_;
    bool done = true;
    for (Route& route : routes_) {
      if (heartbeat_due && route.connection->flush()) route.connection->enqueue(to_frame(HeartbeatMessage{}));
      done = send_due(route, false) && done;
    }
    woken_.wait_until(lock, stop, done ? next_heartbeat : Clock::now() + kRetryPeriod,
                      [this] { return has_work_; });
  }
}

bool ControlBroadcaster::send_due(Route& route, bool all) {
  Connection& connection = *route.connection;
  while (route.announcements_sent < announcements_.size())
    connection.enqueue(announcements_[route.announcements_sent++]);
  if (!connection.flush() && !all) return false;
  for (const uint64_t worker : std::exchange(route.reports_due, {}))
    connection.enqueue(reports_[worker].frame);
  return connection.flush();
}

}  // namespace gradkeel
