#include "trainer/client/client.h"

#include <fcntl.h>
#include <poll.h>

#include "common/cuda/poll_backoff.h"
#include "common/job/cause.h"
#include "common/os/limits.h"
#include "common/os/thread.h"
#include "common/text/text.h"

namespace gradkeel::client {
namespace {

constexpr auto kGpuCheckPeriod = 1s;
constexpr auto kTimeForRetries = 5s;

SidecarConnection join_as_rank(const std::string& socket_path, int rank) {
  const Fd status(::open("/proc/self/status", O_RDONLY | O_CLOEXEC));
  return join_sidecar(socket_path, {.rank = rank, .memory_limit = memory_limit()}, status.get());
}

}  // namespace

Client::Client(const std::string& socket_path, int rank)
    : rank_(rank),
      connection_(join_as_rank(socket_path, rank)),
      region_(world_size(), std::move(connection_.region)),
      collectives_({region_, call_log_, failure_, *gpu_uuid() != '\0',
                    [this](const Request& body) { return request(body); },
                    [this](const std::string& error) { abort(cat("rank ", rank_, ": ", error)); }}),
      transfers_(rank, connection_.channel, region_, call_log_),
      gpu_transfers_([this](const Work& work) { return may_be_matched(work); },
                     [this](std::shared_ptr<Work> work) { start_transfer(std::move(work)); }),
      receiver_(start_thread("to hear from the sidecar", [this] { receive_messages(); })) {}

Client::~Client() { close(); }

void Client::close() {
  failure_.set("this rank has disconnected");
  connection_.channel.shut_down();
  transfers_.fail_all();
  gpu_transfers_.flush();
  collectives_.drain();
}

void Client::receive_messages() {
  const Channel& channel = connection_.channel;
  for (bool uses_gpu = false;;) {
    if (uses_gpu && !wait_ready(channel.fd(), POLLIN, Clock::now() + kGpuCheckPeriod)) {
      stop_job_if_gpu_is_blocked();
      continue;
    }
    std::optional<Message> message = channel.receive();
    if (!message) break;
    uses_gpu |= message->type == MessageType::kOpenGpu;
    handle(std::move(*message));
  }
  fail("the gradkeel sidecar has died; see its log");
}

// After a failure the program may be blocked in CUDA, behind a stream that waits for the sidecar. No error
// can reach it there, so the launchers are asked to stop the ranks.
void Client::stop_job_if_gpu_is_blocked() {
  const Gpu* gpu = opened_gpu();
  if (failure_.is_set() && gpu != nullptr && gpu->awaits_sidecar())
    connection_.channel.send(MessageType::kStop, failure_.message());
}

// Stops the job if the program still submits work some seconds after a failure. A loop that skips a batch at
// any exception would otherwise go on for ever, and never train.
void Client::limit_retries() {
  Deadline limit = kNever;
  if (retries_end_.compare_exchange_strong(limit, Clock::now() + kTimeForRetries)) return;
  if (Clock::now() >= limit) connection_.channel.send(MessageType::kStop, failure_.message(), -1, false);
}

void Client::handle(Message message) try {
  if (message.type == MessageType::kTransfer) {
    transfers_.handle(decode<TransferMessage>(message.body));
  } else if (message.type == MessageType::kOpenGpu) {
    const std::scoped_lock lock(gpu_mutex_);
    gpu_answer_ = std::move(message);
    gpu_answered_.notify_all();
  } else if (message.type == MessageType::kAnswer || message.type == MessageType::kRefusal) {
    const std::scoped_lock lock(answer_mutex_);
    answer_ = std::move(message);
    answered_.notify_all();
  } else if (message.type == MessageType::kStackRequest) {
    stack_requests_.handle_request();
  } else if (message.type == MessageType::kFail) {
    fail(Cause::parse(message.body).text);
  } else if (message.type == MessageType::kGroupFailed) {
    fail_group(message.body);
  }
} catch (const std::exception& error) {
  abort(error.what());
}

Gpu& Client::open_gpu() {
  if (*gpu_uuid() == '\0') {
    throw InvalidInput(cat("rank ", rank_,
                           " is a CPU rank, but the data is on a GPU; ask for gpus or gpuCount in place "
                           "of cpuRanks (--gpus or --gpu-count)"));
  }
  std::unique_lock lock(gpu_mutex_);
  if (!std::exchange(gpu_requested_, true)) connection_.channel.send(MessageType::kOpenGpu, {});
  gpu_answered_.wait(lock, failure_.token(), [this] { return gpu_answer_.has_value(); });
  failure_.throw_if_set();
  if (!gpu_) {
    // The Gpu may outlive the transfers. They fail when the sidecar passes the error back.
    const auto fail_job = [this](const std::string& error) {
      const std::string reason = cat("rank ", rank_, ": ", error);
      connection_.channel.send(MessageType::kFail, reason);
      failure_.set(reason);
    };
    gpu_ =
        std::make_unique<Gpu>(gpu_uuid(), gpu_answer_->attachment, decode<GpuBufferLayout>(gpu_answer_->body),
                              Gpu::Job{region_, failure_, fail_job, std::bind_front(&Client::request, this)});
    transfers_.use_gpu(*gpu_);
  }
  return *gpu_;
}

Message Client::request(const Request& body) {
  refuse_if_forked();
  const std::scoped_lock one_at_a_time(request_mutex_);
  connection_.channel.send(MessageType::kRequest, bytes_of(body));
  std::unique_lock lock(answer_mutex_);
  answered_.wait(lock, failure_.token(), [this] { return answer_.has_value(); });
  failure_.throw_if_set();
  Message answer = std::exchange(answer_, std::nullopt).value();
  if (answer.type == MessageType::kRefusal) throw InvalidInput(answer.body);
  return answer;
}

const Client::JobPlacement& Client::job_placement() {
  const std::scoped_lock lock(placement_mutex_);
  if (placement_) return *placement_;
  const Message answer = request({Request::Kind::kSetting});
  return placement_.emplace(
      placement::from_word(read_all(answer.attachment.get(), "the placement"), world_size()),
      decode<uint64_t>(answer.body));
}

Gpu* Client::opened_gpu() {
  const std::scoped_lock lock(gpu_mutex_);
  return gpu_.get();
}

void Client::submit(const std::shared_ptr<Work>& work, bool will_wait, void* stream) {
  refuse_if_forked();
  if (failure_.is_set()) limit_retries();
  failure_.throw_if_set();
  group_errors_.check(*work->group);
  try {
    Gpu* gpu = work->on_gpu() ? &open_gpu() : nullptr;
    if (gpu != nullptr) gpu->check_and_record(*work, stream);
    if (!work->is_transfer()) groups_.begin_use(*work->group);
    if (work->is_transfer()) {
      gpu_transfers_.submit(work);
    } else if (gpu != nullptr) {
      gpu->enqueue(work, [&] { collectives_.submit(work, false); });
      failure_.throw_if_set();
    } else {
      shared_buffers_.prepare(*work);
      group_memories_.prepare(*work);
      collectives_.submit(work, will_wait);
    }
  } catch (const InvalidInput&) {
    throw;
  } catch (const Error& error) {
    abort(cat("rank ", rank_, ": ", error.what()));
    throw Error(failure_.message());
  }
}

bool Client::may_be_matched(const Work& work) try {
  return !work.on_gpu() || failure_.is_set() || opened_gpu()->reached(work);
} catch (const Error& error) {
  abort(cat("rank ", rank_, ": ", error.what()));
  return true;
}

void Client::start_transfer(std::shared_ptr<Work> work) try {
  // After a failure, work arrives here before its stream has reached it, and must not be matched.
  if (failure_.is_set()) transfers_.fail_all();
  transfers_.submit(std::move(work));
} catch (const Error& error) {
  abort(error.what());
}

void Client::order_before(Work& work, void* stream) {
  refuse_if_forked();
  if (!work.on_gpu()) throw InvalidInput("a stream can wait only for work on a GPU");
  if (work.state.load() == Work::State::kDone) return;
  failure_.throw_if_set();
  // A transfer's copies are made by this process's threads. If a stream waited for them, they could
  // deadlock with a call that waits for the GPU while it holds the driver's lock, such as a kernel's first
  // launch. And they could get behind a stream's wait for a collective, in a hardware queue. So in both cases
  // the calling thread waits instead.
  if (work.is_transfer() || opened_gpu()->has_transfers())
    return static_cast<void>(wait(work, Milliseconds(GRADKEEL_FOREVER)));
  try {
    opened_gpu()->order_before(work, stream);
  } catch (const Error& error) {
    failure_.throw_if_set();
    throw InvalidInput(cat("cannot use that stream: ", error.what()));
  }
}

void Client::wait_for_gpu(Work& work, Deadline deadline) {
  const Gpu& gpu = *opened_gpu();
  const auto finish = [&](Work::State state) {
    auto pending = Work::State::kPending;
    work.state.compare_exchange_strong(pending, state);
  };
  try {
    for (const cuda::PollBackoff backoff; !gpu.reached(work); backoff.pause()) {
      if (failure_.is_set()) return finish(Work::State::kFailed);
      if (Clock::now() >= deadline) return;
    }
    finish(Work::State::kDone);
  } catch (const Error& error) {
    abort(cat("rank ", rank_, ": ", error.what()));
    finish(Work::State::kFailed);
  }
}

bool Client::wait(Work& work, Milliseconds timeout) {
  if (work.pending()) {
    refuse_if_forked();
    try {
      if (work.is_transfer()) {
        if (timeout != 0ms) transfers_.wait(work, deadline_after(timeout));
      } else if (work.on_gpu()) {
        wait_for_gpu(work, deadline_after(timeout));
      } else {
        collectives_.wait(work, deadline_after(timeout));
      }
    } catch (const Error& error) {
      abort(error.what());
    }
  }
  const Work::State state = work.state.load();
  if (state == Work::State::kFailed && work.group->state->has_failed.load() && !work.on_gpu() && !forked())
    group_errors_.throw_error(*work.group);
  if (state == Work::State::kFailed) throw Error(failure_.message());
  return state == Work::State::kDone;
}

StackRequests& Client::stack_requests() {
  refuse_if_forked();
  return stack_requests_;
}

void Client::set_blocked(std::span<const Work* const> awaited) {
  refuse_if_forked();
  collectives_.set_blocked(awaited);
}

void Client::abort(const std::string& reason) {
  connection_.channel.send(MessageType::kFail, reason);
  fail(reason);
}

void Client::fail(const std::string& reason) {
  failure_.set(reason);
  transfers_.fail_all();
}

// The mark comes first, so whatever is submitted meanwhile either sees it or is found by the next two.
void Client::fail_group(std::string_view message) {
  const auto id = decode_next<uint64_t>(message);
  groups_.fail(id, Cause::parse(message));
  collectives_.fail_group(id);
  transfers_.fail_group(id);
}

void Client::refuse_if_forked() const {
  if (forked()) throw InvalidInput("a forked process cannot use its parent's connection to gradkeel");
}

}  // namespace gradkeel::client
