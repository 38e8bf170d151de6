// The ranks and the launcher that are connected to this sidecar, and the way to send messages to them.
//
// Any thread may call it. Sending never blocks, so a frozen client holds up no other thread: what its socket
// has no room for is queued. Only one process at a time can be a given rank.
#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "common/ipc/channel.h"
#include "common/ipc/region.h"
#include "common/text/payload.h"
#include "sidecar/server/store_memory.h"

namespace gradkeel {

// The sidecar's end of one client's channel.
class ClientConnection {
 public:
  explicit ClientConnection(Fd socket) : channel_(std::move(socket)) {}

  // From any thread. Messages keep their order.
  void post(MessageType type, std::string_view body, Fd attachment = {});

  // For the connection's own thread, which sends what is queued while it waits. Empty at the end.
  std::optional<Message> receive();

  const Channel& channel() const { return channel_; }

 private:
  // True if nothing is left.
  bool flush();

  Channel channel_;
  Wakeup wakeup_;
  std::mutex mutex_;
  std::deque<Message> queue_;
};

class ClientRegistry {
 public:
  // Adds a client, welcomes it, and sends it what came for it earlier. Returns how many processes have
  // been this rank. Throws Error if one still is. A launcher has no rank and no region.
  int add(int rank, ClientConnection& connection, const Region* region, const Welcome& welcome);
  void remove(int rank, ClientConnection& connection);

  // A rank's NCCL plugin hears nothing but what tell_rank() sends. The first is announced to the launcher.
  void add_plugin(int rank, ClientConnection& connection);
  void remove_plugin(int rank, ClientConnection& connection);

  // Hands a message to the local rank that it is for, with its data if it has any.
  void deliver(const TransferMessage& message, Bytes data);

  // These do nothing if there is no such process. A rank without a client is told through its latest plugin.
  void tell_rank(int rank, MessageType type, std::string_view body);
  void tell_launcher(MessageType type, std::string_view body);

  // This client, which has been added, is the launcher and not a probe.
  void set_launcher(ClientConnection& connection);

  // Tells everybody, now and whenever they come.
  void announce(MessageType type, const std::string& text);

  // It also counts connections that are only for placement, which are never added here.
  StoreUsageTotals& store_usage() { return store_usage_; }

 private:
  struct RankEntry {
    ClientConnection* connection = nullptr;
    const Region* region = nullptr;
    int generation = 0;
    std::vector<TransferMessage> early_offers;
    std::vector<ClientConnection*> plugins;
  };

  std::mutex mutex_;
  std::condition_variable left_;
  std::map<int, RankEntry> ranks_;
  std::set<ClientConnection*> all_;
  ClientConnection* launcher_ = nullptr;
  bool has_had_a_rank_ = false;
  std::once_flag first_plugin_;
  std::vector<std::pair<MessageType, std::string>> announcements_;
  StoreUsageTotals store_usage_;
};

}  // namespace gradkeel
