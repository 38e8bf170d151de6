// PartSender: sends parts to other pods, as a partner's copies and as hand-overs.
//
// Any thread may call it. Each partner has a thread and a connection, which take its copies in turn, and end
// once they have been idle for a while. A hand-over runs on its caller's thread, over a connection of its
// own. Nothing else uses these, so a large part holds up no heartbeat and no collective.
#pragma once

#include "sidecar/snapshot/config.h"
#include "sidecar/snapshot/part_stream.h"
#include "sidecar/snapshot/thread_set.h"

namespace gradkeel::snapshot {

struct HandOverOutcome {
  bool is_kept = false;
  bool is_staying = false;  // the worker has answered, and is not leaving
  std::string why;          // it is not kept
};

class PartSender {
 public:
  PartSender(const Config& config, PartStore& store) : config_(config), store_(store) {}

  // Starts the copy of a part that has just been committed with a partner. The store learns the outcome.
  void copy(const HeldPart& part);

  // Asks that worker of the latest attempt to answer for the part, and waits for its answer. Throws
  // InvalidInput if there is no such other worker.
  HandOverOutcome hand_over(const HeldPart& part, int worker, bool send_bytes, const std::stop_token& stop);

 private:
  void send_copies(const Member& partner, const std::stop_token& stop);
  std::optional<HeldPart> next_for(const Member& partner, const std::stop_token& stop);
  std::unique_ptr<PartStream> connect(const Member& member, Milliseconds longest_stall,
                                      const std::stop_token& stop) const;
  PartAnswer exchange(PartStream& stream, const PartOffer& offer, const HeldPart& part);

  const Config& config_;
  PartStore& store_;

  std::mutex mutex_;
  std::condition_variable_any queued_;
  std::map<std::string, std::deque<HeldPart>> queues_;  // by partner's name. Each has a thread
  ThreadSet threads_;
};

}  // namespace gradkeel::snapshot
