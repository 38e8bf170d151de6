#include "sidecar/client/client.h"

#include <fcntl.h>
#include <unistd.h>

#include "sidecar/client/memory_limit.h"

namespace gradkeel::client {
namespace {

Admission join_as_rank(const std::string& socket_path, int rank) {
  const Fd status(::open("/proc/self/status", O_RDONLY | O_CLOEXEC));
  return join_sidecar(socket_path, {.rank = rank, .memory_limit = memory_limit()}, status.get());
}

}  // namespace

Client::Client(const std::string& socket_path, int rank)
    : rank_(rank),
      process_(::getpid()),
      admission_(join_as_rank(socket_path, rank)),
      region_(world_size(), std::move(admission_.region)),
      collectives_(region_, failure_),
      transfers_(rank, admission_.channel, region_),
      listener_([this] { listen(); }) {}

Client::~Client() { close(); }

void Client::close() {
  failure_.trip("this rank has disconnected");
  admission_.channel.shut_down();
  transfers_.fail_all();
  collectives_.drain();
}

void Client::listen() {
  while (const std::optional<Message> message = admission_.channel.receive()) {
    try {
      if (message->type == MessageType::kNote) {
        transfers_.take(decode<Note>(message->body));
      } else {
        fail(message->body);
      }
    } catch (const std::exception& error) {
      abort(error.what());
    }
  }
  fail("the gradkeel sidecar has died; see its log");
}

void Client::submit(const std::shared_ptr<Work>& work, bool will_wait) {
  refuse_if_forked();
  failure_.throw_if_tripped();
  if (!work->is_transfer()) return collectives_.submit(work, will_wait);
  try {
    transfers_.submit(work);
  } catch (const Error& error) {
    abort(error.what());
  }
}

bool Client::wait(Work& work, Milliseconds timeout) {
  if (work.pending()) {
    refuse_if_forked();
    try {
      if (!work.is_transfer()) {
        collectives_.wait(work, deadline_after(timeout));
      } else if (timeout != 0ms) {
        transfers_.wait(work, deadline_after(timeout));
      }
    } catch (const Error& error) {
      abort(error.what());
    }
  }
  const Work::State state = work.state.load();
  if (state == Work::State::kFailed) throw Error(failure_.message());
  return state == Work::State::kDone;
}

void Client::abort(const std::string& reason) {
  admission_.channel.send(MessageType::kFail, reason);
  fail(reason);
}

void Client::fail(const std::string& reason) {
  failure_.trip(reason);
  transfers_.fail_all();
}

bool Client::forked() const { return ::getpid() != process_; }

void Client::refuse_if_forked() const {
  if (forked()) throw InvalidInput("a forked process cannot use its parent's connection to gradkeel");
}

}  // namespace gradkeel::client
