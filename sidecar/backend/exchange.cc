#include "sidecar/backend/exchange.h"

#include <algorithm>
#include <bit>
#include <ranges>
#include <utility>

namespace gradkeel {
namespace {

// One round of recursive halving. Each pod numbers the blocks starting from its own, and enters the round
// with blocks 0 to `held` - 1. It keeps the first `kept`, and sends the rest to the pod `kept` places ahead,
// in whose numbering they start at 0. An all-gather runs the same rounds in reverse.
struct Halving {
  int held;
  int kept;
};

std::vector<Halving> halvings(int pods) {
  std::vector<Halving> all;
  for (int held = pods; held > 1; held = (held + 1) / 2) all.push_back({held, (held + 1) / 2});
  return all;
}

int ahead(const Exchange& exchange, int places) {
  return (exchange.own + places + exchange.pods) % exchange.pods;
}

// Consecutive blocks, which are two parts if they wrap around the end.
Parts blocks(const Exchange& exchange, std::byte* data, std::span<const size_t> bounds, int from, int to) {
  const int first = ahead(exchange, from);
  const int end = std::min(first + to - from, exchange.pods);
  const int wrapped = to - from - (end - first);
  Parts parts{std::span(data + bounds[first], data + bounds[end])};
  if (wrapped > 0) parts.emplace_back(data, bounds[wrapped]);
  return parts;
}

// The number that the root's block has at this pod. A broadcast or a reduce follows only that block through
// the rounds, which forms a tree.
int places_to(const Exchange& exchange, int root) {
  return (root - exchange.own + exchange.pods) % exchange.pods;
}

Rounds backwards(const Rounds& rounds) {
  Rounds reversed;
  reversed.reserve(rounds.size());
  for (const Round& round : std::views::reverse(rounds)) reversed.push_back({round.received, round.sent});
  return reversed;
}

void carry_out(Exchange& exchange, const Rounds& rounds) {
  for (const auto& [sent, received] : rounds) {
    if (sent) exchange.send_parts(sent->pod, sent->parts);
    if (received)
      copy_to_parts(exchange.receive(received->pod, total_bytes(received->parts)).data(), received->parts);
  }
}

}  // namespace

size_t total_bytes(const Parts& parts) {
  size_t bytes = 0;
  for (const std::span<std::byte> part : parts) bytes += part.size();
  return bytes;
}

void copy_to_parts(const std::byte* message, const Parts& parts) {
  for (const std::span<std::byte> part : parts)
    std::copy_n(std::exchange(message, message + part.size()), part.size(), part.data());
}

void Exchange::send_parts(int pod, const Parts& parts) {
  send(pod, std::vector<Bytes>(parts.begin(), parts.end()));
}

int round_count(int pods) { return std::bit_width(static_cast<unsigned>(pods - 1)); }

Rounds reduce_scatter_rounds(const Exchange& exchange, std::byte* data, std::span<const size_t> bounds) {
  Rounds rounds;
  for (const auto [held, kept] : halvings(exchange.pods)) {
    Round& round = rounds.emplace_back();
    round.sent = {ahead(exchange, kept), blocks(exchange, data, bounds, kept, held)};
    round.received = {ahead(exchange, -kept), blocks(exchange, data, bounds, 0, held - kept)};
  }
  return rounds;
}

Rounds reduce_rounds(const Exchange& exchange, std::span<std::byte> data, int root) {
  const int block = places_to(exchange, root);
  Rounds rounds;
  for (const auto [held, kept] : halvings(exchange.pods)) {
    Round& round = rounds.emplace_back();
    if (block >= kept && block < held) round.sent = {ahead(exchange, kept), Parts{data}};
    if (block < held - kept) round.received = {ahead(exchange, -kept), Parts{data}};
  }
  return rounds;
}

Rounds all_gather_rounds(const Exchange& exchange, std::byte* data, std::span<const size_t> bounds) {
  return backwards(reduce_scatter_rounds(exchange, data, bounds));
}

Rounds broadcast_rounds(const Exchange& exchange, std::span<std::byte> data, int root) {
  return backwards(reduce_rounds(exchange, data, root));
}

Rounds barrier_rounds(const Exchange& exchange) {
  return all_gather_rounds(exchange, nullptr, std::vector<size_t>(exchange.pods + 1));
}

void all_gather(Exchange& exchange, std::byte* data, std::span<const size_t> bounds) {
  carry_out(exchange, all_gather_rounds(exchange, data, bounds));
}

void broadcast(Exchange& exchange, std::span<std::byte> data, int root) {
  carry_out(exchange, broadcast_rounds(exchange, data, root));
}

void barrier(Exchange& exchange) { carry_out(exchange, barrier_rounds(exchange)); }

}  // namespace gradkeel
