#include "sidecar/server/clients.h"

#include <poll.h>

#include <array>

#include "common/text/text.h"

namespace gradkeel {

void ClientConnection::post(MessageType type, std::string_view body, Fd attachment) {
  {
    const std::scoped_lock lock(mutex_);
    queue_.push_back({type, std::string(body), std::move(attachment)});
  }
  if (!flush()) wakeup_.signal();
}

bool ClientConnection::flush() {
  const std::scoped_lock lock(mutex_);
  for (; !queue_.empty(); queue_.pop_front()) {
    const Message& next = queue_.front();
    if (!channel_.send(next.type, next.body, next.attachment.get(), false)) return false;
  }
  return true;
}

std::optional<Message> ClientConnection::receive() {
  while (true) {
    const short events = flush() ? POLLIN : POLLIN | POLLOUT;
    std::array<pollfd, 2> entries{{{channel_.fd(), events, 0}, {wakeup_.fd(), POLLIN, 0}}};
    if (::poll(entries.data(), entries.size(), -1) < 0) continue;
    if (entries[1].revents != 0) wakeup_.clear();
    if ((entries[0].revents & ~POLLOUT) != 0) return channel_.receive();
  }
}

int ClientRegistry::add(int rank, ClientConnection& connection, const Region* region,
                        const Welcome& welcome) {
  std::unique_lock lock(mutex_);
  // A process that has just exited may not have been removed yet.
  if (rank != kNoRank && !left_.wait_for(lock, 1s, [&] { return ranks_[rank].connection == nullptr; })) {
    throw Error(cat("another process is already rank ", rank,
                    ". If the command starts ranks of its own, as torchrun and mp.spawn do, run the script "
                    "directly or set "
                    "launch: perPod (--launch perPod)"));
  }
  connection.channel().send(MessageType::kWelcome, bytes_of(welcome), region != nullptr ? region->fd() : -1);
  if (rank != kNoRank && !std::exchange(has_had_a_rank_, true)) {
    for (ClientConnection* launcher : all_) launcher->post(MessageType::kNoBypass, "");
  }
  all_.insert(&connection);
  for (const auto& [type, text] : announcements_) connection.post(type, text);
  if (rank == kNoRank) return 0;

  RankEntry& entry = ranks_[rank];
  entry.connection = &connection;
  entry.region = region;
  for (const TransferMessage& offer : std::exchange(entry.early_offers, {}))
    connection.post(MessageType::kTransfer, bytes_of(offer));
  return ++entry.generation;
}

void ClientRegistry::remove(int rank, ClientConnection& connection) {
  const std::scoped_lock lock(mutex_);
  all_.erase(&connection);
  if (launcher_ == &connection) launcher_ = nullptr;
  if (rank != kNoRank) ranks_[rank].connection = nullptr;
  left_.notify_all();
}

void ClientRegistry::add_plugin(int rank, ClientConnection& connection) {
  std::call_once(first_plugin_, [this] { announce(MessageType::kWatching, ""); });
  const std::scoped_lock lock(mutex_);
  ranks_[rank].plugins.push_back(&connection);
}

void ClientRegistry::remove_plugin(int rank, ClientConnection& connection) {
  const std::scoped_lock lock(mutex_);
  std::erase(ranks_[rank].plugins, &connection);
}

void ClientRegistry::deliver(const TransferMessage& message, Bytes data) {
  const std::scoped_lock lock(mutex_);
  RankEntry& entry = ranks_[message.to];
  if (entry.connection != nullptr) {
    std::ranges::copy(data, entry.region->receive_slot(message.receive_slot));
    entry.connection->post(MessageType::kTransfer, bytes_of(message));
  } else if (message.kind == TransferMessage::Kind::kOffer) {
    entry.early_offers.push_back(message);
  }
}

void ClientRegistry::tell_rank(int rank, MessageType type, std::string_view body) {
  const std::scoped_lock lock(mutex_);
  const RankEntry& entry = ranks_[rank];
  ClientConnection* connection =
      entry.connection != nullptr || entry.plugins.empty() ? entry.connection : entry.plugins.back();
  if (connection != nullptr) connection->post(type, body);
}

void ClientRegistry::tell_launcher(MessageType type, std::string_view body) {
  const std::scoped_lock lock(mutex_);
  if (launcher_ != nullptr) launcher_->post(type, body);
}

void ClientRegistry::set_launcher(ClientConnection& connection) {
  const std::scoped_lock lock(mutex_);
  launcher_ = &connection;
}

void ClientRegistry::announce(MessageType type, const std::string& text) {
  const std::scoped_lock lock(mutex_);
  announcements_.emplace_back(type, text);
  for (ClientConnection* connection : all_) connection->post(type, text);
}

}  // namespace gradkeel
