#include "sidecar/backend/nccl/nccl_backend.h"

#include "common/cuda/memory.h"
#include "common/os/thread.h"
#include "common/text/text.h"
#include "sidecar/backend/nccl/gpu_thread.h"

namespace gradkeel::nccl {
namespace {

using Queue = GpuThread::QueueKey::Kind;

// What a Group holds of this backend. It has no pointer to the backend, so either may be destroyed first.
class GroupCommunicator final : public GroupResources {
 public:
  GroupCommunicator(std::string id, size_t local_ranks) : barrier(local_ranks), id_(std::move(id)) {}

  // Each local rank's GPU thread then closes its end of the communicator.
  ~GroupCommunicator() override { released_.request_stop(); }

  CommunicatorSpec spec(int position, int size) const { return {id_, position, size, released_.get_token()}; }

  LaunchBarrier barrier;

 private:
  const std::string id_;
  std::stop_source released_;
};

class NcclBackend final : public GpuBackend, private Executor {
 public:
  NcclBackend(Setting setting, Failure& failure)
      : setting_(std::move(setting)),
        failure_(failure),
        stopper_(start_thread("to release the GPUs",
                              [this](const std::stop_token& stop) { stop_threads_at_end(stop); })) {}

  ~NcclBackend() override {
    close();
    if (!setting_.on_buffer) return;
    for (const auto& [rank, thread] : threads_) setting_.on_buffer(rank, 0);
  }

  void close() override { stopper_ = {}; }

  const SharedGpuBuffer& open_buffer(int rank) override {
    std::unique_lock lock(mutex_);
    if (closed_) throw Error(failure_.is_set() ? failure_.message() : "the gradkeel sidecar was stopped");
    const std::string& uuid = setting_.uuids.at(rank - setting_.first_rank);
    const GpuThread& thread =
        threads_.try_emplace(rank, rank, uuid, setting_.layout, setting_.world_size, failure_).first->second;
    lock.unlock();
    const SharedGpuBuffer& buffer = thread.buffer();
    if (setting_.on_buffer) setting_.on_buffer(rank, thread.memory()->bytes());
    return buffer;
  }

  SharedBlock grow_buffer(int rank, uint64_t offset, uint64_t least_bytes) override try {
    const std::shared_ptr<RankBuffer> memory = thread_of(rank).memory();
    SharedBlock block = memory->grow(offset, least_bytes);
    if (setting_.on_buffer) setting_.on_buffer(rank, memory->bytes());
    return block;
  } catch (const Error& error) {
    throw Error(cat("the sidecar cannot grow its buffer on the GPU for a collective of a large group: ",
                    error.what()));
  }

  SharedBlock allocate(int rank, uint64_t least_bytes) override {
    struct Block {
      explicit Block(const std::string& uuid) : context(uuid) {}
      cuda::Context context;
      std::optional<cuda::Allocation> allocation;
    };
    const auto block = std::make_shared<Block>(setting_.uuids.at(rank - setting_.first_rank));
    const cuda::Context::Scope scope(block->context);
    const cuda::Allocation& allocation = block->allocation.emplace(block->context, least_bytes);
    return {allocation.share(), allocation.bytes(), block};
  }

  Executor* executor(DataPath path) override { return path == DataPath::kGpu ? this : nullptr; }

  std::string send_piece(const TransferMessage& message, std::function<void()> on_sent) override {
    check_piece(message);
    std::string id = pair_id(message.from, message.to);
    thread_of(message.from)
        .submit({Queue::kTo, message.to}, piece_task(message, true, setting_.layout, id, std::move(on_sent)));
    return id;
  }

  void receive_piece(const TransferMessage& message, std::string_view id,
                     std::function<void()> on_received) override {
    check_piece(message);
    report_communicator({message.from, message.to});
    thread_of(message.to)
        .submit({Queue::kFrom, message.from},
                piece_task(message, false, setting_.layout, std::string(id), std::move(on_received)));
  }

 private:
  // The rank's stream does not wait for an announcement: it stages its data at once.
  void announce(const Collective& /*collective*/, const Participant& /*rank*/) override {}

  void run(const std::shared_ptr<Collective>& collective, const Participant& rank,
           int /*thread_index*/) override {
    GpuThread& thread = thread_of(rank.rank);
    const Group& group = *collective->call.group;
    GpuPlan plan(setting_.layout, rank.call.signature, group.size(), rank.position, rank.send_bytes,
                 rank.recv_bytes);
    if (plan.buffer_bytes() > thread.memory()->bytes()) throw InvalidInput("a step does not fit its buffer");
    auto& communicator = group.resources<GroupCommunicator>([&] {
      report_communicator(group.members);
      return std::make_unique<GroupCommunicator>(share_new_id(*collective), collective->call.local.size());
    });
    thread.submit({}, collective_task(collective, rank, std::move(plan),
                                      communicator.spec(rank.position, group.size()), communicator.barrier));
  }

  // The group's first pod makes the id, and it travels over the sidecars' own authenticated connections.
  static std::string share_new_id(const Collective& collective) {
    const std::unique_ptr<Exchange> exchange = collective.exchange(0);
    std::string id = exchange->own == 0 ? new_id() : std::string(NCCL_UNIQUE_ID_BYTES, '\0');
    broadcast(*exchange, std::as_writable_bytes(std::span(id)), 0);
    return id;
  }

  // Sends from one rank to another share a communicator, whatever their group. The sender's pod makes its id.
  std::string pair_id(int from, int to) {
    const std::scoped_lock lock(pair_ids_mutex_);
    std::string& id = pair_ids_[{from, to}];
    if (id.empty()) {
      report_communicator({from, to});
      id = new_id();
    }
    return id;
  }

  void report_communicator(const std::vector<int>& members) const {
    if (setting_.on_communicator) setting_.on_communicator(members);
  }

  void check_piece(const TransferMessage& message) const {
    if (message.bytes > setting_.layout.transfer_slot_bytes() || message.from == message.to)
      throw Error("its piece is out of bounds");
  }

  GpuThread& thread_of(int rank) {
    const std::scoped_lock lock(mutex_);
    const auto found = threads_.find(rank);
    if (found == threads_.end()) throw Error(cat("rank ", rank, " has not opened its GPU"));
    return found->second;
  }

  // Waits for close() or a failure, then stops the GPU threads and reports any that does not end.
  void stop_threads_at_end(const std::stop_token& stop) {
    std::stop_source ending;
    const std::stop_callback on_close(stop, [&] { ending.request_stop(); });
    const std::stop_callback on_failure(failure_.token(), [&] { ending.request_stop(); });
    while (sleep_for(ending.get_token(), 24h)) {
    }
    {
      const std::scoped_lock lock(mutex_);
      closed_ = true;  // so threads_ no longer changes
    }
    for (auto& [rank, thread] : threads_) thread.stop();
    const Deadline deadline = Clock::now() + setting_.abort_timeout;
    for (const auto& [rank, thread] : threads_) {
      if (thread.ended_by(deadline)) continue;
      setting_.on_stuck(
          cat("NCCL has not let go of ", thread.name, " after ", describe(setting_.abort_timeout)));
      thread.ended_by(kNever);
    }
  }

  const Setting setting_;
  Failure& failure_;
  std::mutex mutex_;
  bool closed_ = false;
  std::map<int, GpuThread> threads_;  // by rank
  std::mutex pair_ids_mutex_;
  std::map<std::pair<int, int>, std::string> pair_ids_;
  std::jthread stopper_;
};

}  // namespace

std::unique_ptr<GpuBackend> make_backend(Setting setting, Failure& failure) {
  return std::make_unique<NcclBackend>(std::move(setting), failure);
}

}  // namespace gradkeel::nccl
