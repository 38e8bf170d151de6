#include "sidecar/server/attempt.h"

#include "common/log/log.h"

namespace gradkeel {

// Somewhat longer than the hang timeout, at which other workers can say more.
int ServerConfig::pings_allowed() const {
  constexpr auto kLongestSilence = 60s;
  return static_cast<int>(
      std::min<Milliseconds>(timeouts.hang.value_or(kLongestSilence) + 5s, kLongestSilence) / kPingPeriod);
}

Attempt::Attempt(ServerConfig config, int peer_listener, Backend& backend, Metrics& metrics)
    : config_(std::move(config)),
      metrics_(metrics),
      on_failure_(failure_.token(), [this] { announce_failure_once(); }),
      gpu_backend_(config_.make_gpu_backend ? config_.make_gpu_backend(config_.membership, failure_)
                                            : nullptr),
      monitor_({config_.membership.ranks, config_.membership.worker, config_.node, config_.gpus,
                config_.timeouts, config_.restarts_in_place},
               clients_, failure_, metrics),
      transfers_(config_.membership, transport_, clients_, gpu_backend_.get(), failure_, metrics),
      transport_(
          config_.membership, peer_listener < 0 ? Fd() : duplicate(peer_listener), failure_,
          {.on_transfer = [this](const TransferMessage& message,
                                 Bytes data) { transfers_.take_remote(message, data); },
           .on_stop =
               [this](const Cause& cause) {
                 if (config_.restarts_in_place) metrics_.end_attempt();
                 clients_.announce(MessageType::kStop, cause.to_string());
               },
           .on_report =
               [this](int worker, Report report) {
                 if (config_.on_peer_node) config_.on_peer_node(worker, report.node);
                 monitor_.take_report(worker, std::move(report));
               },
           .on_group_failure = [this](const GroupFailMessage& message) { announce_group_failure(message); }}),
      groups_(config_.membership, config_.placement, {backend, gpu_backend_.get()}, transport_, failure_,
              metrics) {
  transport_.join_ring();
  monitor_.start(transport_);
}

Attempt::~Attempt() { end("the gradkeel sidecar was stopped"); }

void Attempt::serve(Fd socket) {
  sessions_.remove_if([](const Session& session) { return session.has_ended(); });
  sessions_.emplace_back(*this, std::move(socket));
}

void Attempt::end(const std::string& reason) {
  if (ending_) return;
  end_reason_ = reason;
  ending_ = true;
  monitor_.finish();
  // Before the failure, so that other workers, which may still be finishing, hear of none.
  transport_.close();
  if (gpu_backend_) gpu_backend_->close();
  failure_.set(reason);
  announce_failure_once();  // closing may have made another thread fail first, which has yet to announce it
  for (const Session& session : sessions_) session.disconnect();
  sessions_.clear();
}

// It returns only once the clients have been told, whichever thread tells them.
void Attempt::announce_failure_once() { std::call_once(announced_, &Attempt::announce_failure, this); }

// Ending the attempt cuts its connections. The errors that follow would blame other workers, so they are not
// shown.
void Attempt::announce_failure() {
  const bool is_ending = ending_;
  if (config_.restarts_in_place) metrics_.end_attempt();
  if (!is_ending) log::error(failure_.message());
  const Cause cause = is_ending ? Cause::now(Cause::Kind::kError, end_reason_) : failure_.cause();
  clients_.announce(MessageType::kFail, cause.to_string());
}

// The monitor hears first, since the ranks then go on to other calls.
void Attempt::announce_group_failure(const GroupFailMessage& message) {
  log::info("a group has failed: ", message.cause.text);
  monitor_.post([message](Monitor& to) { to.take_group_failure(message); });
  clients_.announce(MessageType::kGroupFailed, cat(bytes_of(message.group), message.cause.to_string()));
}

std::string Attempt::describe_own_fault(const Error& error) const {
  return cat("the sidecar of worker ", config_.membership.worker, ' ', error.what());
}

void Attempt::fail_by_own_fault(const Error& error) {
  const Cause cause =
      Cause::now(Cause::Kind::kError, describe_own_fault(error), -1, config_.membership.worker);
  failure_.raise(cause);
  transport_.stop_job(cause);
}

}  // namespace gradkeel
