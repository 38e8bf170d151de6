// Matches tagged messages with the receives that are posted for them.
//
// If the receive comes first, the reading thread writes the message straight into its memory. If the message
// does, it is kept until it is asked for, so a send never waits for its receive. Messages from one worker
// with one tag are matched in order, and each wakes only its own receiver. Any thread may call it.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "common/text/payload.h"
#include "sidecar/peer/connection.h"

namespace gradkeel {

class PostedReceive final : public BodyReader {
 public:
  // The message is written to `parts`, one after another, if it is as long as they are together and has not
  // begun to come. `on_over` runs at most once, on any thread, and perhaps after the receive is withdrawn.
  PostedReceive(int from, const Tag& of, std::vector<std::span<std::byte>> parts,
                std::function<void()> on_over);

  // It is over once the message has arrived, or never will.
  bool is_over() const { return state_.load() != State::kWaiting; }
  bool has_arrived() const { return state_.load() == State::kArrived; }

  // After that: the message, or nothing if it is in the parts.
  std::optional<Payload> take_payload() { return std::move(payload_); }

  const int worker;
  const Tag tag;

 private:
  friend class Mailbox;
  enum class State : uint8_t { kWaiting, kArrived, kAbandoned };

  size_t read_from(ByteStream& stream) override;
  std::span<std::byte> next_space();

  // No part is written after this returns. False if it was over already.
  bool abandon();

  const std::vector<std::span<std::byte>> parts_;
  const std::function<void()> on_over_;
  std::atomic<State> state_ = State::kWaiting;
  std::optional<Payload> payload_;
  bool is_claimed_ = false;  // under the mailbox's lock

  std::mutex writing_;  // held while the reading thread writes to a part, which never blocks
  size_t bytes_left_ = 0;
  size_t part_ = 0;
  size_t offset_ = 0;  // within that part
};

class Mailbox {
 public:
  // Whether no further message will come. It is called with the mailbox's lock held.
  using IsLost = std::function<bool(int worker, uint64_t group)>;

  explicit Mailbox(IsLost is_lost) : is_lost_(std::move(is_lost)) {}

  // If the receive is over when this returns, its `on_over` may never run. Each must be withdrawn in the end.
  void post(const std::shared_ptr<PostedReceive>& receive);

  // The receive is over when this returns, and its parts are never written again.
  void withdraw(PostedReceive& receive);

  // For the reading thread, once it has a message's header. If this is null, it must put() the message.
  std::shared_ptr<BodyReader> claim(int worker, const FrameHeader& header);
  void put(int worker, const Tag& tag, Payload payload);

  // Ends the receives whose messages are lost. Call it whenever IsLost may have become true.
  void abandon_lost();

  // The same, and it forgets a group's messages.
  void drop(uint64_t group);

 private:
  using Key = std::pair<int, Tag>;

  std::shared_ptr<PostedReceive> first_unmatched(const Key& key) const;

  const IsLost is_lost_;
  std::mutex mutex_;
  std::multimap<Key, Payload> messages_;
  std::multimap<Key, std::shared_ptr<PostedReceive>> receives_;
};

}  // namespace gradkeel
