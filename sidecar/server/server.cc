#include "sidecar/server/server.h"

#include <sys/socket.h>

#include "common/log/log.h"
#include "common/os/thread.h"

namespace gradkeel {

Server::Server(Config config, Fd peer_listener, Backend& backend, Metrics& metrics)
    : config_(std::move(config)),
      peer_listener_(std::move(peer_listener)),
      backend_(backend),
      metrics_(metrics),
      attempt_(config_.restarts_in_place
                   ? nullptr
                   : std::make_unique<Attempt>(config_, peer_listener_.get(), backend_, metrics_)),
      listener_(Channel::listen(config_.socket_path)),
      acceptor_(start_thread("to accept processes",
                             [this](const std::stop_token& stop) { accept_clients(stop); })) {}

void Server::restart(const Membership& next) {
  end_attempt();  // first, so that the two never hold the GPUs' memory at once
  Config config = config_;
  config.membership = next;
  metrics_.start_attempt(next.attempt, next.ranks.first_rank(next.worker), next.ranks.world_size());
  auto attempt = std::make_unique<Attempt>(std::move(config), peer_listener_.get(), backend_, metrics_);

  const std::scoped_lock lock(mutex_);
  attempt_ = std::move(attempt);
  latest_attempt_ = next.attempt;
  for (EarlyStream& early : early_streams_) {
    if (early.attempt == latest_attempt_) attempt_->adopt(std::move(early.stream), early.worker);
  }
  std::erase_if(early_streams_, [&](const EarlyStream& early) { return early.attempt <= latest_attempt_; });
}

void Server::stop_attempt(const Cause& cause) {
  const std::scoped_lock lock(mutex_);
  if (attempt_) attempt_->stop(cause);
}

// Not under the lock, since it waits for other pods and for the GPUs.
void Server::end_attempt() {
  std::unique_lock lock(mutex_);
  const std::unique_ptr<Attempt> attempt = std::move(attempt_);
  lock.unlock();
  if (attempt) attempt->end("this attempt of the job has ended");
}

void Server::adopt(int64_t attempt, std::unique_ptr<ByteStream> stream, int worker) {
  const std::scoped_lock lock(mutex_);
  if (attempt > latest_attempt_) {
    early_streams_.emplace_back(attempt, std::move(stream), worker);
  } else if (attempt == latest_attempt_ && attempt_) {
    attempt_->adopt(std::move(stream), worker);
  }
}

void Server::drop_early_streams() {
  const std::scoped_lock lock(mutex_);
  early_streams_.clear();
}

void Server::accept_clients(const std::stop_token& stop) {
  const std::stop_callback wake(stop, [this] { ::shutdown(listener_.get(), SHUT_RDWR); });
  while (!stop.stop_requested()) {
    try {
      Fd socket =
          Fd::checked(::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC), "cannot accept a rank");
      const std::scoped_lock lock(mutex_);
      if (attempt_) attempt_->serve(std::move(socket));
    } catch (const std::exception& error) {
      if (sleep_for(stop, 1s)) log::warning(error.what());
    }
  }
}

}  // namespace gradkeel
