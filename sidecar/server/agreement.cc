#include "sidecar/server/agreement.h"

#include <array>

#include "common/ipc/pair_digest.h"
#include "common/text/text.h"
#include "sidecar/monitor/hang_analyzer.h"

namespace gradkeel {
namespace {

CallDigest digest_of(const GroupCall& call) {
  CallDigest digest{.signature = std::max<uint64_t>(stable_hash(to_wire(call.signature())) >> 1, 1),
                    .largest_part = call.signature().bytes};
  for (const Participant& rank : call.local) {
    if (rank.call.signature != call.signature()) digest.signature = 0;
    for (size_t other = 0; other < rank.send_bytes.size(); ++other) {
      digest.largest_part = std::max({digest.largest_part, rank.send_bytes[other], rank.recv_bytes[other]});
      digest.pairs ^= pair_digest(rank.position, other, rank.send_bytes[other]);
      digest.pairs ^= pair_digest(other, rank.position, rank.recv_bytes[other]);
    }
  }
  return digest;
}

// Every pod's messages, pod by pod. `bounds` says where each pod's bytes start.
template <typename T>
std::vector<T> gather(std::vector<T> own, const std::vector<size_t>& bounds, Exchange& exchange) {
  if (exchange.pods == 1) return own;
  std::string bytes(bounds.back(), '\0');
  std::ranges::copy(list_to_wire(own), &bytes[bounds[exchange.own]]);
  all_gather(exchange, reinterpret_cast<std::byte*>(bytes.data()), bounds);
  return list_from_wire<T>(bytes);
}

std::vector<CallDigest> gather_digests(const CallDigest& own, Exchange& exchange) {
  std::vector<size_t> bounds(exchange.pods + 1);
  for (size_t pod = 0; pod < bounds.size(); ++pod) bounds[pod] = pod * CallDigest::kBytes;
  return gather<CallDigest>({own}, bounds, exchange);
}

std::vector<RankCall> gather_calls(const GroupCall& call, Exchange& exchange) {
  std::vector<RankCall> own;
  own.reserve(call.local.size());
  for (const Participant& rank : call.local) own.push_back({rank.rank, rank.call.signature});
  return gather(std::move(own), call.group->blocks_by_pod(RankCall::kBytes), exchange);
}

// Only the receiver's pod can name an all-to-all's bad pair. This is empty in the others.
std::string find_bad_pair(const GroupCall& call, Exchange& exchange) {
  const Group& group = *call.group;
  std::vector<uint64_t> own_rows;
  for (const Participant& rank : call.local)
    own_rows.insert(own_rows.end(), rank.send_bytes.begin(), rank.send_bytes.end());
  const std::string own_bytes = list_to_wire(own_rows);
  for (int pod = 0; pod < exchange.pods; ++pod) {
    if (pod != exchange.own) exchange.send(pod, std::array{as_bytes(own_bytes)});
  }
  std::string found;
  for (int pod = 0; pod < exchange.pods; ++pod) {
    const std::vector<int>& senders = group.pods[pod].positions;
    const size_t bytes = senders.size() * group.size() * sizeof(uint64_t);
    const std::vector<uint64_t> rows =
        pod == exchange.own ? own_rows : list_from_wire<uint64_t>(exchange.receive(pod, bytes).text());
    for (size_t row = 0; row < senders.size(); ++row) {
      for (const Participant& receiver : call.local) {
        const uint64_t sent = rows[row * group.size() + receiver.position];
        const uint64_t expected = receiver.recv_bytes[senders[row]];
        if (sent == expected || !found.empty()) continue;
        found = cat("rank ", group.members[senders[row]], " sends ", sent, " bytes to rank ", receiver.rank,
                    ", which expects ", expected);
      }
    }
  }
  return found;
}

}  // namespace

Agreement agree(const GroupCall& call, Exchange& exchange, Clock::duration wait, bool lost_communicators) {
  CallDigest own = digest_of(call);
  own.lost_communicators = lost_communicators;
  own.wait = wait;
  Agreement agreement;
  uint64_t pairs = 0;
  for (const CallDigest& digest : gather_digests(own, exchange)) {
    if (digest.signature == 0 || digest.signature != own.signature) {
      throw Error(describe_disagreement(gather_calls(call, exchange)));
    }
    agreement.largest_part = std::max(agreement.largest_part, digest.largest_part);
    agreement.longest_wait = std::max(agreement.longest_wait, digest.wait);
    agreement.needs_new_communicators |= digest.lost_communicators;
    pairs ^= digest.pairs;
  }
  if (pairs == 0) return agreement;

  const std::string prefix = cat("ranks disagree on the sizes of ", describe(call.signature()));
  if (const std::string pair = find_bad_pair(call, exchange); !pair.empty())
    throw Error(cat(prefix, ": ", pair));
  barrier(exchange);  // never passes: it ends with the failure of the pod that can name the pair
  throw Error(prefix);
}

}  // namespace gradkeel
