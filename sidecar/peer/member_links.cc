#include "sidecar/peer/member_links.h"

#include "common/log/log.h"
#include "common/os/thread.h"

namespace gradkeel {
namespace {

constexpr size_t kMostDiallers = 16;
constexpr auto kFirstPause = 5ms;
constexpr auto kLongestPause = 250ms;

}  // namespace

MemberLinks::MemberLinks(std::string secret, LinkSettings links, std::string job_id,
                         std::chrono::seconds longest_silence, Handlers handlers)
    : secret_(std::move(secret)),
      links_(links),
      job_id_(std::move(job_id)),
      longest_silence_(longest_silence),
      handlers_(std::move(handlers)) {}

void MemberLinks::set_members(const std::vector<Member>& members) {
  std::map<std::string, Peer> earlier = std::exchange(peers_, {});
  by_worker_.clear();
  std::unique_lock lock(mutex_);
  const std::map<std::string, Member> being_dialled = std::exchange(wanted_, {});
  for (const Member& member : members) {
    Peer& peer = peers_[member.name] = {member, static_cast<int>(by_worker_.size()),
                                        std::move(earlier[member.name].link)};
    by_worker_.push_back(&peer);
    if (peer.link) continue;
    wanted_[member.name] = member;
    const auto known = being_dialled.find(member.name);
    if (known == being_dialled.end() || known->second != member) queue({member, kFirstPause}, Clock::now());
  }
  while (diallers_.size() < std::min(members.size(), kMostDiallers))
    diallers_.push_back(
        start_thread("to call other pods", [this](const std::stop_token& stop) { keep_dialling(stop); }));
  lock.unlock();
  for (const Peer* peer : by_worker_) {
    if (peer->link) handlers_.on_connected(peer->worker);
  }
}

void MemberLinks::stop_dialling() {
  for (std::jthread& dialler : diallers_) dialler.request_stop();
}

void MemberLinks::queue(Dial dial, Clock::time_point due) {
  dials_.emplace(due, std::move(dial));
  queued_.notify_one();
}

void MemberLinks::keep_dialling(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  const auto next_due = [&] { return dials_.empty() ? kNever : dials_.begin()->first; };
  while (!stop.stop_requested()) {
    if (const Deadline due = next_due(); Clock::now() < due) {
      queued_.wait_until(lock, stop, due, [&] { return next_due() != due; });
      continue;
    }
    Dial next = std::move(dials_.extract(dials_.begin()).mapped());
    const Member& member = next.member;
    const auto is_wanted = [&] { return wanted_.contains(member.name) && wanted_[member.name] == member; };
    if (!is_wanted()) continue;
    lock.unlock();
    std::unique_ptr<ByteStream> stream;
    try {
      stream =
          dial(RestartLink::credentials(secret_, links_, job_id_, member.name, RestartLink::kCoordinator),
               RestartLink::kMember, {member.host, member.port});
    } catch (const Refused& error) {
      if (error.result == handshake::Result::kOtherLinks) {
        handlers_.on_other_links(error);
      } else if (std::exchange(next.last_refusal, error.what()) != error.what()) {
        log::warning(error.what());
      }
    } catch (const Error& error) {
      log::debug("cannot reach ", member.name, ": ", error.what());
    }
    lock.lock();
    if (!is_wanted()) continue;
    if (stream) {
      streams_.emplace_back(member.name, std::move(stream));
      dialled_.signal();
    } else {
      const Milliseconds pause = std::exchange(next.pause, std::min(next.pause * 2, kLongestPause));
      queue(std::move(next), Clock::now() + pause);
    }
  }
}

void MemberLinks::watch(std::vector<pollfd>& entries) const {
  entries.push_back({dialled_.fd(), POLLIN, 0});
  for (const Peer* peer : by_worker_) entries.push_back(peer->link ? peer->link->poll_entry() : pollfd{-1});
}

void MemberLinks::process(std::span<const pollfd> entries) {
  for (Peer* peer : by_worker_) {
    if (entries[1 + peer->worker].revents == 0) continue;
    with_link(*peer, [&](RestartLink& link) {
      while (std::optional<RestartMessage> message = link.receive())
        handlers_.on_message(peer->worker, std::move(*message));
    });
  }
  if (entries[0].revents == 0) return;
  dialled_.clear();
  std::unique_lock lock(mutex_);
  auto streams = std::exchange(streams_, {});
  std::erase_if(streams, [&](const auto& each) { return wanted_.erase(each.first) == 0; });
  lock.unlock();
  for (auto& [name, stream] : streams) {
    Peer& peer = peers_.at(name);
    peer.link = std::make_unique<RestartLink>(std::move(stream), longest_silence_);
    handlers_.on_connected(peer.worker);
  }
}

void MemberLinks::heartbeat() {
  for (Peer* peer : by_worker_) with_link(*peer, &RestartLink::heartbeat);
}

void MemberLinks::with_link(Peer& peer, const std::function<void(RestartLink&)>& use) try {
  if (peer.link) use(*peer.link);
} catch (const Error& error) {
  peer.link.reset();
  {
    const std::scoped_lock lock(mutex_);
    wanted_[peer.member.name] = peer.member;
    // A member that hangs up on every call, as one with a newer list does, is not called without a pause.
    queue({peer.member, kLongestPause}, Clock::now() + kLongestPause);
  }
  handlers_.on_lost(peer.worker, error.what());
}

void MemberLinks::send(int worker, const RestartMessage& message) {
  if (const auto& link = by_worker_.at(worker)->link) link->send(message);
}

bool MemberLinks::has_connections() const {
  return std::ranges::any_of(by_worker_, [](const Peer* peer) { return peer->link != nullptr; });
}

}  // namespace gradkeel
