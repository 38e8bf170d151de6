// One rank's connection to its sidecar, and the object behind every handle of the C interface.
//
// Any of the program's threads may call it. It has one thread of its own, which receives the sidecar's
// messages. The job's first failure sticks: it fails all pending work, and all that is submitted later. A
// group's failure does the same to that group's work alone.
#pragma once

#include <memory>
#include <string>
#include <thread>

#include "common/error/failure.h"
#include "common/placement/rules.h"
#include "trainer/client/collectives.h"
#include "trainer/client/fork_guard.h"
#include "trainer/client/gpu_transfer_queue.h"
#include "trainer/client/group_errors.h"
#include "trainer/client/group_memories.h"
#include "trainer/client/group_registry.h"
#include "trainer/client/shared_buffers.h"
#include "trainer/client/stack_requests.h"
#include "trainer/client/transfers.h"

namespace gradkeel::client {

class Client {
 public:
  Client(const std::string& socket_path, int rank);
  ~Client();

  int rank() const { return rank_; }
  int world_size() const { return connection_.welcome.world_size; }

  // Empty for a CPU rank.
  const char* gpu_uuid() const { return connection_.welcome.gpu.data(); }

  GroupRegistry& groups() { return groups_; }

  // `stream` is the caller's, for work on the GPU.
  void submit(const std::shared_ptr<Work>& work, bool will_wait, void* stream);

  // Makes a stream wait for work on the GPU.
  void order_before(Work& work, void* stream);

  // False if the timeout came first. Throws Error if the work has failed.
  bool wait(Work& work, Milliseconds timeout);

  // Opens the GPU at the first call. Throws InvalidInput on a CPU rank.
  Gpu& open_gpu();

  // Waits for the sidecar's answer. Throws InvalidInput if it refuses, and Error if the job has failed.
  Message request(const Request& body);

  SharedBuffers& shared_buffers() { return shared_buffers_; }

  struct JobPlacement {
    placement::Rules rules;
    uint64_t capacity = 0;  // of this rank's GPU, in bytes
  };
  // Asks the sidecar at the first call.
  const JobPlacement& job_placement();

  StackRequests& stack_requests();

  // See Collectives::set_blocked.
  void set_blocked(std::span<const Work* const> awaited);

  // Fails the job on every rank.
  void abort(const std::string& reason);

  // Fails what is pending on this rank. No host buffer is touched after it.
  void close();

  // In the child of a fork the threads are missing, and the connection is the parent's.
  bool forked() const { return fork_guard_.forked(); }

 private:
  void receive_messages();
  void stop_job_if_gpu_is_blocked();
  void limit_retries();
  void handle(Message message);
  void fail(const std::string& reason);
  void fail_group(std::string_view message);
  Gpu* opened_gpu();
  void wait_for_gpu(Work& work, Deadline deadline);
  bool may_be_matched(const Work& work);
  void start_transfer(std::shared_ptr<Work> work);
  void refuse_if_forked() const;

  const int rank_;
  SidecarConnection connection_;
  const ForkGuard fork_guard_{connection_.channel.fd()};
  const Region region_;
  CallLogWriter call_log_{region_.call_log()};
  GroupRegistry groups_{rank_, world_size(), connection_.channel};
  Failure failure_;
  std::atomic<Deadline> retries_end_ = kNever;
  StackRequests stack_requests_{rank_, connection_.channel, failure_};

  std::mutex gpu_mutex_;
  std::condition_variable_any gpu_answered_;
  bool gpu_requested_ = false;
  std::optional<Message> gpu_answer_;
  std::unique_ptr<Gpu> gpu_;  // made at the first work on it

  std::mutex request_mutex_;  // one request at a time
  std::mutex answer_mutex_;
  std::condition_variable_any answered_;
  std::optional<Message> answer_;
  std::mutex placement_mutex_;
  std::optional<JobPlacement> placement_;

  SharedBuffers shared_buffers_{[this](const Request& body) { return request(body); }};
  const GroupMemories group_memories_{connection_.welcome, connection_.channel,
                                      [this](const Request& body) { return request(body); },
                                      [this]() -> const placement::Rules& { return job_placement().rules; }};
  GroupErrors group_errors_{groups_, connection_.channel,
                            [this](const Request& body) { return request(body); }};
  Collectives collectives_;
  Transfers transfers_;
  GpuTransferQueue gpu_transfers_;
  std::jthread receiver_;
};

}  // namespace gradkeel::client
