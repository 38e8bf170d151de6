// A rank's sends and receives.
//
// A send is first only an offer to its receiver, and occupies no slot. The receiver matches offers with its
// receives, in the order that each side posted them, and then pulls the data piece by piece. Any thread may
// submit and wait. The Client's receiving thread hands in the sidecar's messages, and so does the copying.
// One lock guards it all.
//
// The two ends hear of a group's failure at different times. A send that has failed answers each further pull
// with a cancellation, and a receive that has failed keeps its slots until the pulls that it made are
// answered.
#pragma once

#include <array>
#include <condition_variable>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "common/ipc/channel.h"
#include "common/ipc/region.h"
#include "trainer/client/gpu.h"
#include "trainer/client/transfer_matcher.h"
#include "trainer/client/work.h"

namespace gradkeel::client {

class Transfers {
 public:
  Transfers(int rank, const Channel& channel, const Region& region, CallLogWriter& log);

  // Call it before the first work on the GPU is submitted.
  void use_gpu(Gpu& gpu);

  // This and the next two throw Error when the job must fail.
  void submit(std::shared_ptr<Work> work);
  void handle(const TransferMessage& message);

  // A receive may be posted long before its send, so the call log shows it only while it is waited for.
  void wait(Work& work, Deadline deadline);

  // Fails all that is pending, and all that is submitted later.
  void fail_all();

  // Fails what is pending in host memory on a group that has been marked as failed.
  void fail_group(uint64_t id);

 private:
  struct Transfer {
    std::shared_ptr<Work> work;
    TransferMessage offer;
    uint64_t pieces_pulled = 0;
    uint64_t pieces_done = 0;
    bool is_cancelled = false;  // a receive that will get no more data
    bool wants_more = false;    // then it is in Slots::wanting, at this place
    std::list<std::list<Transfer>::iterator>::iterator place;
  };
  using Receive = std::list<Transfer>::iterator;

  // Host memory has one set of slots, and the GPU another.
  struct Slots {
    std::deque<TransferMessage> pulls;  // waiting for a send slot
    std::list<Receive> wanting;         // the receives that have more to pull, in the order matched
    std::array<bool, kTransferSlots> send_slot_busy{};
    std::array<std::optional<Receive>, kTransferSlots> receive_slot_user;
  };

  void match(std::shared_ptr<Work> receive, const TransferMessage& offer);
  void stop_pulling(Transfer& receive);
  void fail(Work& work) const;
  void pull_pieces(uint64_t on_gpu);
  void answer_pulls(Slots& slots);
  void receive_piece(const TransferMessage& message, Slots& slots);
  gradkeel::Plan pieces(uint64_t on_gpu) const;
  bool finish_piece(Transfer& transfer, TransferMessage::Kind report);
  void log_wait(Work& work) const;
  void record_progress(Work& work) const;
  void send(const TransferMessage& message) const;

  const int rank_;
  const Channel& channel_;
  const Region& region_;
  CallLogWriter& log_;

  std::mutex mutex_;
  std::condition_variable finished_;
  bool failed_ = false;
  Gpu* gpu_ = nullptr;

  uint64_t next_send_id_ = 0;
  std::map<uint64_t, Transfer> sends_;
  std::array<Slots, 2> slots_;

  TransferMatcher unmatched_;
  std::list<Transfer> receiving_;
};

}  // namespace gradkeel::client
