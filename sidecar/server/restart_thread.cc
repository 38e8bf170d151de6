#include "sidecar/server/restart_thread.h"

#include "common/log/log.h"
#include "common/os/thread.h"
#include "common/text/text.h"

namespace gradkeel {
namespace {

// The members' file is read at each heartbeat, and this often while no attempt runs.
constexpr auto kFileReadPeriod = 50ms;
constexpr auto kLastDeliveryTimeout = 5s;

Welcome launchers_welcome(const ServerConfig& config) {
  Welcome welcome{.metrics_port = config.metrics_port, .pings_allowed = config.pings_allowed()};
  config.node.copy(welcome.node.data(), welcome.node.size() - 1);
  return welcome;
}

// No restart can mend this, since a sidecar keeps its settings.
std::string describe_other_links(const Refused& refusal) {
  return cat(refusal.what(), "; give every worker the same");
}

}  // namespace

RestartThread::RestartThread(Config config, const ServerConfig& server_config, Fd peer_listener,
                             Server& server, snapshot::Service& snapshots, Metrics& metrics,
                             RestartStatusSlot& status)
    : config_(std::move(config)),
      first_membership_(server_config.membership),
      server_(server),
      snapshots_(snapshots),
      metrics_(metrics),
      status_(status),
      follower_(config_.policy.is_replaceable),
      launcher_(restart_socket_path(server_config.socket_path), launchers_welcome(server_config),
                {.on_result = [this](const AttemptResult& result) { carry_out(follower_.on_result(result)); },
                 .on_standby_memory = [this](uint64_t bytes) { metrics_.set_standby_memory(bytes); },
                 .on_gone =
                     [this] {
                       carry_out(follower_.on_launcher_gone(Cause::now(
                           Cause::Kind::kWorkerLost, cat("the launcher of ", config_.member, " has gone"))));
                     }}),
      listener_(
          std::move(peer_listener), [this](int64_t attempt) { return credentials_for(attempt); },
          [this](int /*worker*/, const std::string& /*host*/, const Refused& refusal) {
            if (refusal.result != handshake::Result::kOtherLinks) return false;
            config_.on_fatal_error(describe_other_links(refusal));
            return true;
          }),
      members_(
          first_membership_.secret, first_membership_.links, first_membership_.job_id,
          config_.longest_silence,
          {.on_connected = [this](int worker) { coordinator_.value().on_connected(worker); },
           .on_message = [this](int worker,
                                RestartMessage message) { on_member_message(worker, std::move(message)); },
           .on_lost = [this](int worker,
                             const std::string& why) { coordinator_.value().on_lost(worker, why); },
           .on_other_links =
               [this](const Refused& refusal) { config_.on_fatal_error(describe_other_links(refusal)); }}),
      task_thread_(
          start_thread("to make attempts", [this](const std::stop_token& stop) { run_tasks(stop); })),
      thread_(start_thread("for restarts", [this](const std::stop_token& stop) { run(stop); })) {}

void RestartThread::run(const std::stop_token& stop) try {
  const std::stop_callback wake(stop, [this] { wakeup_.signal(); });
  while (!stop.stop_requested()) poll_once(kNever);
  // The launcher's last word, and with it the job's end, may have yet to reach the others.
  poll_once(Clock::now());
  // On a cluster the kubelet may stop a sidecar alone, and its launcher then says what has happened.
  if (!config_.policy.is_replaceable)
    carry_out(follower_.on_launcher_gone(
        Cause::now(Cause::Kind::kInterrupted, cat(config_.member, " was stopped"))));
  for (const Deadline end = Clock::now() + kLastDeliveryTimeout; has_news_to_deliver() && Clock::now() < end;)
    poll_once(end);
} catch (const std::exception& error) {
  config_.on_fatal_error(cat("cannot take part in restarts: ", error.what()));
}

// Members hang up once they have been told to exit.
bool RestartThread::has_news_to_deliver() const {
  if (!config_.policy.is_replaceable && !follower_.has_ended()) return true;
  return coordinator_ && coordinator_->has_ended() &&
         (members_.has_connections() || coordinator_->has_untold_members());
}

void RestartThread::poll_once(Deadline deadline) {
  std::vector<pollfd> entries;
  members_.watch(entries);
  const size_t own_entries = entries.size();
  entries.push_back({wakeup_.fd(), POLLIN, 0});
  launcher_.watch(entries);
  if (followed_) entries.push_back(followed_->poll_entry());
  for (const auto& caller : callers_) entries.push_back(caller->poll_entry());
  deadline = std::min({deadline, listener_.watch(entries), next_heartbeat_, next_file_read_,
                       coordinator_ ? coordinator_->next_tick() : kNever});
  ::poll(entries.data(), entries.size(), poll_timeout(deadline));

  // First, so that the coordinator knows of a save before it counts a failure that came after it.
  if (const auto saved = snapshots_.attempt_with_whole_save(); saved && coordinator_)
    coordinator_->on_saved(*saved);
  members_.process(std::span(entries).first(own_entries));
  wakeup_.clear();
  launcher_.process();
  listener_.accept([this](std::unique_ptr<ByteStream> stream, int worker, int64_t attempt) {
    if (attempt == kSnapshotStream) return snapshots_.adopt(std::move(stream));
    if (attempt != kEveryAttempt) return server_.adopt(attempt, std::move(stream), worker);
    callers_.push_back(std::make_unique<RestartLink>(std::move(stream), config_.longest_silence));
  });
  read_from_coordinators();
  if (Clock::now() >= next_heartbeat_) {
    next_heartbeat_ = Clock::now() + RestartLink::kHeartbeatPeriod;
    carry_out(follower_.on_second_passed());
    members_.heartbeat();
    with_link(followed_, [&] { followed_->heartbeat(); });
    for (auto& caller : callers_) with_link(caller, [&] { caller->heartbeat(); });
    if (!config_.policy.is_replaceable && !follower_.invitation() &&
        Clock::now() >= started_ + config_.policy.start_timeout)
      lose_coordinator(cat("it has not called within ", describe(config_.policy.start_timeout)));
  }
  callers_.remove(nullptr);
  if (Clock::now() >= next_file_read_) read_members_file();
  tick_coordinator();
}

// The kubelet replaces the file whole. It is empty, or holds an old list, in all pods but the coordinator's.
void RestartThread::read_members_file() try {
  const bool is_idle = config_.policy.is_replaceable && !follower_.is_running();
  next_file_read_ = is_idle ? Clock::now() + kFileReadPeriod : next_heartbeat_;
  if (config_.members_file.empty() || follower_.has_ended()) return;
  const std::string text = try_read_file(config_.members_file).value_or("");
  if (text.empty() || std::exchange(file_text_, text) == text) return;
  MemberList list = read_member_list(text);
  const int known = std::max(coordinator_ ? coordinator_->list().version : 0,
                             follower_.invitation() ? follower_.invitation()->list.version : 0);
  if (list.is_withdrawn && coordinator_ && coordinator_->list().version == list.version)
    coordinator_->withdraw();
  if (list.version > known && list.members[0].name == config_.member) coordinate(std::move(list));
} catch (const InvalidInput& error) {
  log::error(config_.members_file, ": ", error.what());
}

void RestartThread::coordinate(MemberList list) {
  if (coordinator_ && coordinator_->has_ended()) return;
  log::info("coordinating list ", list.version, ", of ", list.members.size(), " workers");
  Coordinator next(config_.policy, std::move(list), Clock::now(), coordinator_ ? &*coordinator_ : nullptr);
  coordinator_.emplace(std::move(next));
  members_.set_members(coordinator_->list().members);
}

void RestartThread::tick_coordinator() {
  // A sidecar outlives the job's end while the last save is written, and must not look cut off meanwhile.
  if (!coordinator_) return status_.set({.has_coordinator = followed_ != nullptr || follower_.has_ended()});
  for (const auto& [worker, message] : coordinator_->tick(Clock::now())) members_.send(worker, message);
  if (coordinator_->has_ended() && !coordinator_->has_untold_members()) members_.stop_dialling();
  status_.set({coordinator_->status(), true});
}

void RestartThread::on_member_message(int worker, RestartMessage message) {
  if (auto* state = std::get_if<MemberState>(&message)) {
    coordinator_.value().on_state(worker, std::move(*state));
  } else if (!std::holds_alternative<HeartbeatMessage>(message)) {
    throw Error("it sent a coordinator's message");
  }
}

// A worker that has started its attempt a moment sooner is let in, and the Server keeps its connection.
Credentials RestartThread::credentials_for(int64_t attempt) const {
  if (attempt == kSnapshotStream) return snapshots_.credentials(config_.member);
  if (attempt <= INT32_MAX && follower_.expects_attempt(attempt))
    return credentials_of(membership_for(static_cast<int>(attempt)));
  return RestartLink::credentials(first_membership_.secret, first_membership_.links, first_membership_.job_id,
                                  config_.member, RestartLink::kMember);
}

Membership RestartThread::membership_for(int attempt) const {
  const Invitation& invitation = follower_.invitation().value();
  const auto members = std::make_shared<std::vector<Member>>(invitation.list.members);
  return {first_membership_.job_id,
          attempt,
          first_membership_.secret,
          ranks_of(invitation.list),
          invitation.worker,
          [members](int worker) { return Address{members->at(worker).host, members->at(worker).port}; },
          cat("list ", invitation.list.version),
          first_membership_.links};
}

// New callers come first: a coordinator that has been succeeded hangs up only after its successor has called.
void RestartThread::read_from_coordinators() {
  for (auto& caller : callers_) {
    with_link(caller, [&] {
      while (const std::optional<RestartMessage> message = caller->receive()) {
        if (const auto* invitation = std::get_if<Invitation>(&*message))
          return take_invitation(caller, *invitation);
      }
    });
  }
  with_link(followed_, [&] {
    while (const std::optional<RestartMessage> message = followed_ ? followed_->receive() : std::nullopt) {
      const auto* invitation = std::get_if<Invitation>(&*message);
      invitation != nullptr ? take_invitation(followed_, *invitation)
                            : carry_out(follower_.on_message(*message));
    }
  });
  if (follower_.has_ended()) followed_.reset();
}

void RestartThread::take_invitation(std::unique_ptr<RestartLink>& link, const Invitation& invitation) {
  if (!follower_.accepts(invitation, config_.member, first_membership_.local_ranks()))
    throw Error("its list of members is out of date");
  const auto former = &link != &followed_ ? std::exchange(followed_, std::move(link)) : nullptr;
  if (follower_.invitation() && follower_.invitation()->list.version != invitation.list.version)
    server_.drop_early_streams();
  if (coordinator_ && invitation.list.version > coordinator_->list().version) {
    // So that the ranks are told of a change, and not of a loss.
    const Cause cause = Cause::now(Cause::Kind::kInterrupted, "the job's pods are changing");
    for (int worker = 0; worker < std::ssize(coordinator_->list().members); ++worker)
      members_.send(worker, StopOrder{cause});
    members_.set_members({});
    coordinator_.reset();
  }
  const Follower::Actions actions = follower_.on_message(invitation);
  // The former coordinator may not have its invitation yet, and would take the hang-up for a loss.
  if (former) former->send(actions.tell_coordinator.value());
  carry_out(actions);
}

void RestartThread::with_link(std::unique_ptr<RestartLink>& link, const std::function<void()>& use) try {
  if (link) use();
} catch (const Error& error) {
  link.reset();
  &link == &followed_ ? lose_coordinator(error.what()) : log::debug("hung up on a caller: ", error.what());
}

void RestartThread::lose_coordinator(const std::string& why) {
  const auto& invitation = follower_.invitation();
  const std::string name =
      invitation ? cat(config_.policy.is_replaceable ? "pod " : "", invitation->list.members[0].name)
                 : "worker 0";
  carry_out(follower_.on_coordinator_lost(
      Cause::now(Cause::Kind::kWorkerLost, cat("lost the sidecar of ", name, ": ", why), -1, 0)));
}

void RestartThread::carry_out(Follower::Actions actions) {
  metrics_.set_restarts(follower_.restarts());
  if (actions.stop_attempt) post([this, cause = *actions.stop_attempt] { server_.stop_attempt(cause); });
  if (actions.end_attempt) {
    next_file_read_ = Clock::now();
    post([this] { server_.end_attempt(); });
  }
  if (actions.start_attempt) {
    post([this, start = *actions.start_attempt, next = membership_for(actions.start_attempt->attempt),
          members = follower_.invitation().value().list.members] {
      log::info("attempt ", start.attempt, ": serving ", start.ranks.describe(start.worker), ", world size ",
                start.ranks.world_size());
      snapshots_.start_attempt({next.attempt, next.worker, members});
      server_.restart(next);
      launcher_.send(start);
    });
  }
  // In turn with the tasks, so that it does not overtake the start of an attempt.
  if (actions.tell_launcher) post([this, message = *actions.tell_launcher] { launcher_.send(message); });
  if (actions.tell_coordinator && followed_) followed_->send(*actions.tell_coordinator);
}

void RestartThread::post(std::function<void()> task) {
  const std::scoped_lock lock(tasks_mutex_);
  tasks_.push_back(std::move(task));
  posted_.notify_one();
}

void RestartThread::run_tasks(const std::stop_token& stop) try {
  std::unique_lock lock(tasks_mutex_);
  while (posted_.wait(lock, stop, [this] { return !tasks_.empty(); })) {
    const std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task();
    lock.lock();
  }
} catch (const std::exception& error) {
  config_.on_fatal_error(cat("cannot start an attempt: ", error.what()));
}

}  // namespace gradkeel
