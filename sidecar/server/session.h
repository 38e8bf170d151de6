// Serves one client of an attempt: a rank in one of its roles, the launcher, or a probe that only asks
// whether the sidecar is up.
//
// It has one thread, which reads the client's messages until the client disconnects. A rank's collectives do
// not pass through here: its Dispatchers take them from shared memory, on other threads. Whatever a client
// sends, the worst outcome is that the attempt fails with a message that names the rank.
#pragma once

#include <atomic>
#include <thread>

#include "sidecar/server/clients.h"
#include "sidecar/server/group_files.h"
#include "sidecar/server/store_memory.h"
#include "sidecar/server/transfer_router.h"

namespace gradkeel {

class Attempt;
class DispatcherSet;
class ThreadError;

class Session {
 public:
  // If its thread cannot start, the client is told why, and the session has ended.
  Session(Attempt& attempt, Fd socket);

  // These two are for any thread. Disconnect the client before destroying a session that has not ended.
  void disconnect() const { connection_.channel().shut_down(); }
  bool has_ended() const { return ended_.load(); }

 private:
  void refuse(const ThreadError& error);
  void serve();
  void serve_launcher();
  void send_all_stacks();
  void serve_role(const Hello& hello, Fd status_file);
  void serve_placement(int rank);
  void serve_plugin(int rank, Fd status_file);
  void take_stack(int rank, std::string_view reply);
  int rank_of_plugin(const Hello& hello) const;
  void serve_rank(const Hello& hello, Fd status_file);
  void take_rank_messages(int rank, const std::shared_ptr<Region>& region, TransferRouter::Source& transfers);
  void open_gpu(int rank);
  void answer(const Request& request, int rank, const Region& region, DispatcherSet& dispatchers,
              StoreMemory& store_memory, GroupFiles::Holder& group_files);
  void pass_on_group_error(int32_t rank, uint64_t group) const;
  SharedBlock job_placement(int rank) const;
  Welcome welcome(int rank) const;

  Attempt& attempt_;
  ClientConnection connection_;
  std::atomic<bool> ended_ = false;
  std::jthread thread_;
};

}  // namespace gradkeel
