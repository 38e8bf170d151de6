#include "sidecar/backend/nccl/communicator.h"

#include <utility>

#include "common/cuda/poll_backoff.h"
#include "common/error/error.h"
#include "common/log/log.h"
#include "common/os/thread.h"

namespace gradkeel::nccl {
namespace {

constexpr auto kFinalizeTimeout = 5s;

}  // namespace

std::string new_id() {
  ncclUniqueId id{};
  GRADKEEL_NCCL(ncclGetUniqueId, &id);
  return {id.internal, sizeof id.internal};
}

Communicator::Communicator(const CommunicatorSpec& spec) {
  ncclUniqueId id{};
  if (spec.id.size() != sizeof id.internal) throw Error("a communicator's id has the wrong length");
  spec.id.copy(id.internal, sizeof id.internal);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  if (spec.max_channels > 0) config.maxCTAs = spec.max_channels;
  GRADKEEL_NCCL(ncclCommInitRankConfig, &handle_, spec.size, id, spec.rank, &config);
}

Communicator::~Communicator() {
  if (handle_ != nullptr) library().ncclCommAbort(handle_);
}

bool Communicator::ready() const {
  ncclResult_t state = ncclSuccess;
  GRADKEEL_NCCL(ncclCommGetAsyncError, handle_, &state);
  check(state, "NCCL");
  return state == ncclSuccess;
}

void Communicator::finalize() const { GRADKEEL_NCCL(ncclCommFinalize, handle_); }

void Communicator::destroy() { GRADKEEL_NCCL(ncclCommDestroy, std::exchange(handle_, nullptr)); }

CommunicatorTable::Open::Open(const CommunicatorSpec& spec, const std::function<void()>& on_released)
    : communicator(std::make_unique<Communicator>(spec)),
      released(spec.released),
      callback(spec.released, on_released) {}

CommunicatorTable::CommunicatorTable(const cuda::Context& context, const Failure& failure,
                                     std::function<void()> on_released)
    : context_(context), failure_(failure), on_released_(std::move(on_released)) {}

CommunicatorTable::~CommunicatorTable() {
  start_deadline();
  // In one NCCL group, or an abort could wait for the kernel of a communicator that is yet to be aborted.
  library().ncclGroupStart();
  open_.clear();
  library().ncclGroupEnd();
}

const Communicator& CommunicatorTable::get(const CommunicatorSpec& spec) {
  return *open_.try_emplace(spec.id, spec, on_released_).first->second.communicator;
}

void CommunicatorTable::close_released() {
  closing_.remove_if([](const Closing& each) { return each.is_done.load(); });
  for (auto next = open_.begin(); next != open_.end();) {
    if (!next->second.released.stop_requested()) {
      ++next;
      continue;
    }
    std::unique_ptr<Communicator> communicator = std::move(next->second.communicator);
    next = open_.erase(next);
    Closing& closing = closing_.emplace_back();
    closing.thread =
        start_thread("to close a communicator", [this, &closing, own = std::move(communicator)]() mutable {
          close_in_background(std::move(own));
          closing.is_done = true;
        });
  }
}

// This rank's collectives on it have all finished, so an error here does not fail the job.
void CommunicatorTable::close_in_background(std::unique_ptr<Communicator> communicator) const try {
  const cuda::Context::Scope scope(context_);
  const std::unique_ptr<Communicator> own = std::move(communicator);  // so that an abort has the context
  own->finalize();
  destroy_when_ready(*own);
} catch (const std::exception& error) {
  log::warning("aborted the NCCL communicator of a destroyed group: ", error.what());
}

// All are begun before any is waited for, since each may wait for another GPU's.
void CommunicatorTable::close_all() {
  start_deadline();
  for (const auto& [id, open] : open_) open.communicator->finalize();
  for (const auto& [id, open] : open_) destroy_when_ready(*open.communicator);
}

// At the deadline or a failure it returns, and leaves the communicator to be aborted.
void CommunicatorTable::destroy_when_ready(Communicator& communicator) const {
  for (const cuda::PollBackoff backoff; !communicator.ready(); backoff.pause()) {
    if (Clock::now() >= deadline_.load() || failure_.is_set()) return;
  }
  communicator.destroy();
}

void CommunicatorTable::start_deadline() {
  if (deadline_.load() == kNever) deadline_ = Clock::now() + kFinalizeTimeout;
}

}  // namespace gradkeel::nccl
