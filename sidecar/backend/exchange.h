// The algorithms between pods, and the small interface over which their messages are sent.
//
// An algorithm is a pure function that lists one pod's rounds, and knows nothing of the transport. An
// Exchange serves one step of one collective, on one thread. Every pod of the group must follow the same
// algorithm with the same sizes.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "common/os/clock.h"
#include "common/text/payload.h"

namespace gradkeel {

// Pieces of memory that make one message, in order.
using Parts = std::vector<std::span<std::byte>>;

size_t total_bytes(const Parts& parts);
void copy_to_parts(const std::byte* message, const Parts& parts);

// A receive that does not block. Once it is destroyed, its parts are never written.
class Receive {
 public:
  virtual ~Receive() = default;

  // Whether the message has come, or never will.
  virtual bool is_over() const = 0;

  // After that: the message, or nothing if it has been written to the parts. Throws like Exchange::receive.
  virtual std::optional<Payload> finish() = 0;
};

// Ordered messages among a group's pods. A send may wait for the network, but never for its receive.
class Exchange {
 public:
  Exchange(int pod_count, int own_pod) : pods(pod_count), own(own_pod) {}
  virtual ~Exchange() = default;

  virtual void send(int pod, std::span<const Bytes> parts) = 0;
  void send_parts(int pod, const Parts& parts);

  // Throws unless the next message from that pod has this size.
  virtual Payload receive(int pod, size_t bytes) = 0;

  // The same without waiting. The parts are empty, or of that size. Unless the receive is over at once,
  // another thread calls `on_over` when it is, perhaps after it has been destroyed.
  virtual std::unique_ptr<Receive> post(int pod, size_t bytes, Parts parts,
                                        std::function<void()> on_over) = 0;

  // The longest to any of the pods that this one is connected to.
  virtual Clock::duration round_trip() const { return {}; }

  const int pods;
  const int own;
};

struct PodMessage {
  int pod = 0;
  Parts parts;
};

// What one pod sends and receives at the same time. The two never overlap in memory.
struct Round {
  std::optional<PodMessage> sent;
  std::optional<PodMessage> received;
};
using Rounds = std::vector<Round>;

// docs/collectives.md gives these algorithms' steps and bytes. Each takes this many rounds, ceil(log2(pods)),
// and all use the same few connections.
int round_count(int pods);

// `data` is cut into one block per pod: block i is bytes bounds[i] to bounds[i + 1].
//
// In these, what is received replaces its parts. In an all-gather each pod starts with its own block, and
// ends with all of them.
Rounds all_gather_rounds(const Exchange& exchange, std::byte* data, std::span<const size_t> bounds);
Rounds broadcast_rounds(const Exchange& exchange, std::span<std::byte> data, int root);
Rounds barrier_rounds(const Exchange& exchange);

// In these, it is to be combined into them. In a reduce-scatter each pod ends with its own block combined
// over all pods, and partial results in the others.
Rounds reduce_scatter_rounds(const Exchange& exchange, std::byte* data, std::span<const size_t> bounds);
Rounds reduce_rounds(const Exchange& exchange, std::span<std::byte> data, int root);

// These carry out the rounds, and wait for each.
void all_gather(Exchange& exchange, std::byte* data, std::span<const size_t> bounds);
void broadcast(Exchange& exchange, std::span<std::byte> data, int root);
void barrier(Exchange& exchange);

}  // namespace gradkeel
