#include "sidecar/server/session.h"

#include <poll.h>

#include "common/log/log.h"
#include "common/os/thread.h"
#include "sidecar/server/attempt.h"
#include "sidecar/server/dispatcher_set.h"
#include "sidecar/server/store_memory.h"

namespace gradkeel {

Session::Session(Attempt& attempt, Fd socket) : attempt_(attempt), connection_(std::move(socket)) {
  try {
    thread_ = start_thread("to serve a process", [this] {
      serve();
      disconnect();
      ended_ = true;
    });
  } catch (const ThreadError& error) {
    refuse(error);
    disconnect();
    ended_ = true;
  }
}

// An attempt cannot do without a rank's collectives. It can without a probe or a plugin, and a launcher that
// is refused reports that itself.
void Session::refuse(const ThreadError& error) {
  constexpr auto kTimeForHello = 1s;
  const Channel& channel = connection_.channel();
  std::optional<Message> message;
  if (wait_ready(channel.fd(), POLLIN, Clock::now() + kTimeForHello)) message = channel.receive();
  const Hello hello =
      message && message->body.size() == sizeof(Hello) ? decode<Hello>(message->body) : Hello{};
  const std::string text = attempt_.describe_own_fault(error);
  log::warning(text);
  if (hello.role == Role::kNcclPlugin) {
    attempt_.clients_.tell_launcher(MessageType::kWarning,
                                    cat("a rank's NCCL calls are not watched: ", text));
  } else if (hello.rank != kNoRank && hello.role == Role::kCollectives) {
    attempt_.fail_by_own_fault(error);
  }
  connection_.post(MessageType::kFail, text);
}

void Session::serve() try {
  std::optional<Message> message = connection_.receive();
  if (!message) return;
  if (message->type != MessageType::kHello || message->body.size() != sizeof(Hello) ||
      decode<Hello>(message->body).version != kProtocolVersion) {
    throw Error("this gradkeel library is not the sidecar's version; use the one that the launcher provides");
  }
  auto hello = decode<Hello>(message->body);
  if (hello.role == Role::kNcclPlugin) hello.rank = rank_of_plugin(hello);
  if (hello.rank != kNoRank) return serve_role(hello, std::move(message->attachment));
  attempt_.clients_.add(kNoRank, connection_, nullptr, welcome(kNoRank));
  if (!attempt_.config_.aggregates) connection_.post(MessageType::kNoBypass, "");
  serve_launcher();
  attempt_.clients_.remove(kNoRank, connection_);
} catch (const std::exception& error) {
  log::warning("refused a process: ", error.what());
  connection_.post(MessageType::kFail, error.what());
}

void Session::serve_launcher() {
  MonitorThread& monitor = attempt_.monitor_;
  bool has_launched = false;  // a probe never does
  while (const std::optional<Message> message = connection_.receive()) {
    std::string_view body = message->body;
    if (message->type == MessageType::kStop) {
      attempt_.transport_.stop_job(Cause::parse(body));
    } else if (message->type == MessageType::kPing) {
      connection_.post(MessageType::kPing, "");
    } else if (message->type == MessageType::kLaunched) {
      has_launched = true;
      attempt_.clients_.set_launcher(connection_);
      monitor.post([](Monitor& to) { to.ranks().launch(); });
    } else if (message->type == MessageType::kCheckExit) {
      monitor.post([ranks = decode<ExitedRanks>(body)](Monitor& to) { to.check_exit(ranks); });
    } else if (message->type == MessageType::kDebugging) {
      monitor.post([is_on = decode<uint8_t>(body) != 0](Monitor& to) { to.set_debugging(is_on); });
    } else if (message->type == MessageType::kStacks && body.empty()) {
      send_all_stacks();
    } else if (body.size() < sizeof(int32_t)) {
      continue;
    } else if (const auto rank = decode_next<int32_t>(body); message->type == MessageType::kStackReply) {
      monitor.post([rank, text = std::string(body)](Monitor& to) { to.take_output(rank, text); });
    } else if (message->type == MessageType::kStacks) {
      monitor.post([rank, text = std::string(body)](Monitor& to) { to.take_signalled_stack(rank, text); });
    } else if (message->type == MessageType::kExited && attempt_.config_.membership.is_local(rank)) {
      monitor.post([rank](Monitor& to) { to.ranks().exit(rank); });
    }
  }
  if (!has_launched) return;
  monitor.post([](Monitor& to) {
    to.ranks().exit_all();
    to.set_debugging(false);
  });
}

void Session::send_all_stacks() {
  constexpr size_t kPieceBytes = 4000;  // a channel cuts a longer message short
  std::future<std::string> answer = attempt_.monitor_.all_stacks();
  while (answer.wait_for(20ms) != std::future_status::ready) {
    if (attempt_.ending_) return;
  }
  const std::string text = answer.get();
  for (size_t sent = 0; sent < text.size(); sent += kPieceBytes)
    connection_.post(MessageType::kStacks, text.substr(sent, kPieceBytes));
  connection_.post(MessageType::kStacks, "");
}

void Session::serve_role(const Hello& hello, Fd status_file) {
  const Membership& membership = attempt_.config_.membership;
  if (!membership.is_local(hello.rank)) {
    throw Error(cat("rank ", hello.rank, " does not belong to ", membership.ranks.describe(membership.worker),
                    "; gradkeel sets RANK and WORLD_SIZE, so do not override them"));
  }
  switch (hello.role) {
    case Role::kCollectives:
      return serve_rank(hello, std::move(status_file));
    case Role::kPlacement:
      return serve_placement(hello.rank);
    case Role::kNcclPlugin:
      return serve_plugin(hello.rank, std::move(status_file));
  }
  throw Error(cat("rank ", hello.rank, " asked for the unknown role ", static_cast<uint64_t>(hello.role)));
}

// The client is not added to the registry or shown to the monitor, and nothing that it sends fails the job.
void Session::serve_placement(int rank) {
  StoreMemory store_memory(rank, nullptr, attempt_.clients_.store_usage(), attempt_.metrics_);
  const Channel& channel = connection_.channel();
  channel.send(MessageType::kWelcome, bytes_of(welcome(rank)));
  while (const std::optional<Message> message = channel.receive()) {
    if (message->type != MessageType::kRequest) throw Error("a connection for placement takes only requests");
    const auto request = decode<Request>(message->body);
    SharedBlock block;
    if (request.kind == Request::Kind::kSetting) {
      block = job_placement(rank);
    } else if (request.kind == Request::Kind::kSetOwned) {
      store_memory.set_owned(0, request.bytes);
    } else {
      throw Error("a connection for placement can only ask for it, and report what the rank owns");
    }
    channel.send(MessageType::kAnswer, bytes_of(block.bytes), block.file.get());
  }
}

// A process without a RANK, such as one that drives all of a pod's GPUs, is the rank whose GPU it uses.
int Session::rank_of_plugin(const Hello& hello) const {
  const ServerConfig& config = attempt_.config_;
  if (config.membership.is_local(hello.rank)) return hello.rank;
  const auto gpu =
      std::ranges::find(config.gpus, std::string(hello.gpu.begin(), std::ranges::find(hello.gpu, '\0')));
  if (gpu == config.gpus.end())
    throw Error("it calls NCCL, but has neither the RANK nor the GPU of a rank here");
  return config.membership.ranks.first_rank(config.membership.worker) +
         static_cast<int>(gpu - config.gpus.begin());
}

// The plugin makes its own log, so that it never has to wait for this thread.
void Session::serve_plugin(int rank, Fd status_file) {
  std::optional<Message> message = connection_.receive();
  if (!message) return;
  if (message->type != MessageType::kCallLog || !is_sealed_file(message->attachment, sizeof(NcclCallLog)))
    throw Error(cat("the NCCL plugin of rank ", rank, " sent no call log"));
  const auto pages = std::make_shared<SharedPages>(message->attachment, sizeof(NcclCallLog));
  const auto* const log = reinterpret_cast<const NcclCallLog*>(pages->data());

  log::info("watching the NCCL calls of rank ", rank);
  attempt_.metrics_.add_rank(rank);
  attempt_.clients_.add_plugin(rank, connection_);
  attempt_.monitor_.watch_nccl(rank, {pages, log}, std::move(status_file));
  while ((message = connection_.receive())) {
    if (message->type == MessageType::kStackReply) take_stack(rank, message->body);
  }
  attempt_.monitor_.post([rank, log, pages](Monitor& to) { to.ranks().watched(rank).disconnect(log); });
  attempt_.clients_.remove_plugin(rank, connection_);
}

void Session::take_stack(int rank, std::string_view reply) {
  reply.remove_prefix(std::min(reply.size(), sizeof(int32_t)));
  attempt_.monitor_.post([rank, text = std::string(reply)](Monitor& to) { to.take_stack(rank, text); });
}

void Session::serve_rank(const Hello& hello, Fd status_file) {
  const Membership& membership = attempt_.config_.membership;
  const int rank = hello.rank;
  if (!attempt_.config_.aggregates) {
    throw Error(
        "this job leaves reduction to the framework (aggregation.mode: none); remove that setting, or use "
        "the framework's own backend, such as \"nccl\"");
  }
  const auto region = std::make_shared<Region>(membership.ranks.world_size());
  const int generation = attempt_.clients_.add(rank, connection_, region.get(), welcome(rank));
  // Destroyed after the rank is marked as gone, since it waits until the network has taken the rank's sends.
  TransferRouter::Source transfers(attempt_.transfers_, rank, *region);
  try {
    log::info("rank ", rank, " joined");
    attempt_.monitor_.watch_rank(rank, generation, region, status_file ? duplicate(status_file.get()) : Fd());
    attempt_.metrics_.watch_rank(rank, std::move(status_file), hello.memory_limit, region);
    take_rank_messages(rank, region, transfers);
  } catch (const ThreadError& error) {
    attempt_.fail_by_own_fault(error);
  } catch (const std::exception& error) {
    attempt_.failure_.set(cat("cannot serve rank ", rank, ": ", error.what()));
  }
  log::info("rank ", rank, " left");
  attempt_.metrics_.forget_rank(rank);
  attempt_.monitor_.post([rank](Monitor& to) { to.ranks().disconnect(rank); });
  attempt_.clients_.remove(rank, connection_);
}

void Session::take_rank_messages(int rank, const std::shared_ptr<Region>& region,
                                 TransferRouter::Source& transfers) {
  AttemptFailure& failure = attempt_.failure_;
  DispatcherSet dispatchers(rank, region, attempt_.groups_, failure);
  StoreMemory store_memory(rank, attempt_.gpu_backend_.get(), attempt_.clients_.store_usage(),
                           attempt_.metrics_);
  GroupFiles::Holder group_files(attempt_.group_files_);
  while (const std::optional<Message> message = connection_.receive()) {
    const std::string_view body = message->body;
    try {
      if (message->type == MessageType::kStop || message->type == MessageType::kFail) {
        // A rank that keeps calling a group that has timed out passes on that cause, which names the culprit.
        if (const Cause cause = Cause::parse(body); cause.kind == Cause::Kind::kHang) failure.raise(cause);
        failure.set(message->body);
        if (message->type == MessageType::kStop) attempt_.transport_.stop_job(failure.cause());
      } else if (message->type == MessageType::kOpenGpu) {
        open_gpu(rank);
      } else if (message->type == MessageType::kRequest) {
        answer(decode<Request>(body), rank, *region, dispatchers, store_memory, group_files);
      } else if (message->type == MessageType::kReleaseGroup) {
        dispatchers.release(decode<GroupRelease>(body));
      } else if (message->type == MessageType::kReleaseGroupMemory) {
        group_files.release(decode<uint64_t>(body));
      } else if (message->type == MessageType::kStackReply) {
        take_stack(rank, body);
      } else if (message->type == MessageType::kTransfer) {
        transfers.route(decode<TransferMessage>(body));
      }
    } catch (const ThreadError& error) {
      attempt_.fail_by_own_fault(error);
    } catch (const std::exception& error) {
      failure.set(cat("rank ", rank, " made an impossible request: ", error.what()));
    }
  }
  // This also ends the dispatchers' waits for other ranks, so it must come before they are destroyed.
  if (dispatchers.has_operation_in_flight()) {
    failure.raise(Cause::now(Cause::Kind::kRankLeft,
                             cat("rank ", rank, " ended in the middle of an operation"), rank,
                             attempt_.config_.membership.worker));
  }
}

void Session::open_gpu(int rank) try {
  if (!attempt_.gpu_backend_) throw Error("this worker has no GPU");
  const SharedGpuBuffer& buffer = attempt_.gpu_backend_->open_buffer(rank);
  connection_.post(MessageType::kOpenGpu, bytes_of(buffer.layout), duplicate(buffer.file.get()));
} catch (const ThreadError& error) {
  attempt_.fail_by_own_fault(error);
} catch (const Error& error) {
  attempt_.failure_.set(error.what());
}

// The answer is posted, so that this thread goes on reading. The rank may be unable to read until it has sent
// more.
void Session::answer(const Request& request, int rank, const Region& region, DispatcherSet& dispatchers,
                     StoreMemory& store_memory, GroupFiles::Holder& group_files) try {
  SharedBlock block;
  switch (request.kind) {
    case Request::Kind::kSetting:
      block = job_placement(rank);
      break;
    case Request::Kind::kAllocate:
      block = store_memory.allocate(request.store, std::min(request.bytes, placement::kMaxBytes),
                                    request.on_gpu != 0);
      break;
    case Request::Kind::kGrowGpuBuffer:
      if (!attempt_.gpu_backend_) throw Error("this worker has no GPU");
      block = attempt_.gpu_backend_->grow_buffer(rank, request.store, request.bytes);
      break;
    case Request::Kind::kUndo:
      store_memory.undo(request.store);
      break;
    case Request::Kind::kClose:
      store_memory.close(request.store);
      break;
    case Request::Kind::kMakeBuffer:
      block.file = region.buffers().make(request.store, request.bytes);
      break;
    case Request::Kind::kFreeBuffer:
      region.buffers().free(request.store);
      break;
    case Request::Kind::kHoldGroupMemory:
      block.file = group_files.hold(request.store, std::min(request.bytes, placement::kMaxBytes));
      block.bytes = block.file ? request.bytes : 0;
      break;
    case Request::Kind::kSetOwned:
      store_memory.set_owned(request.store, request.bytes);
      break;
    case Request::Kind::kOpenRegion: {
      const std::shared_ptr<Region> opened = dispatchers.open(request.store);
      attempt_.monitor_.post([rank, number = request.store, opened](Monitor& to) {
        to.ranks().open_log(rank, number, opened->call_log(), opened);
      });
      block.file = duplicate(opened->fd());
      break;
    }
    case Request::Kind::kCloseRegion:
      dispatchers.close(request.store);
      attempt_.monitor_.post(
          [rank, number = request.store](Monitor& to) { to.ranks().close_log(rank, number); });
      break;
    case Request::Kind::kGroupError:
      pass_on_group_error(rank, request.store);
      break;
    default:
      throw Error("there is no such request");
  }
  connection_.post(MessageType::kAnswer, bytes_of(block.bytes), std::move(block.file));
} catch (const ThreadError& error) {
  attempt_.fail_by_own_fault(error);
} catch (const Error& error) {
  connection_.post(MessageType::kRefusal, error.what());
}

// The rank waits for the answer, so the launcher has this before the error can end the rank.
void Session::pass_on_group_error(int32_t rank, uint64_t group) const {
  const std::optional<Cause> cause = attempt_.transport_.group_failures().cause_of(group);
  attempt_.clients_.tell_launcher(MessageType::kGroupError,
                                  cat(bytes_of(rank), cause ? cause->to_string() : std::string()));
}

// A file that holds the rules, with the capacity of the rank's GPU in place of a size.
SharedBlock Session::job_placement(int rank) const {
  const ServerConfig& config = attempt_.config_;
  const std::string word = placement::to_word(config.placement);
  Fd file = sealed_file(word.size());
  word.copy(reinterpret_cast<char*>(SharedPages(file, word.size()).data()), word.size());
  const auto capacity =
      config.gpu_capacities.find(rank - config.membership.ranks.first_rank(config.membership.worker));
  return {std::move(file), capacity == config.gpu_capacities.end() ? 0 : capacity->second};
}

Welcome Session::welcome(int rank) const {
  const ServerConfig& config = attempt_.config_;
  const Membership& membership = config.membership;
  Welcome welcome{membership.ranks.world_size(), config.metrics_port};
  welcome.first_rank = membership.ranks.first_rank(membership.worker);
  welcome.ranks_in_pod = membership.local_ranks();
  if (config.aggregates) welcome.pings_allowed = config.pings_allowed();
  config.node.copy(welcome.node.data(), welcome.node.size() - 1);
  if (rank != kNoRank && !config.gpus.empty()) {
    config.gpus.at(rank - membership.ranks.first_rank(membership.worker))
        .copy(welcome.gpu.data(), welcome.gpu.size() - 1);
  }
  return welcome;
}

}  // namespace gradkeel
