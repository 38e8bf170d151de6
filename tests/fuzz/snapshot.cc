// Any bytes for the snapshot store: as lines from a rank, and as what another sidecar sends once it has
// passed the handshake.
#include <sys/socket.h>

#include <array>
#include <nlohmann/json.hpp>

#include "common/text/text.h"
#include "fuzz/fuzz.h"
#include "sidecar/snapshot/part_receiver.h"
#include "sidecar/snapshot/requests.h"

namespace gradkeel {
namespace {

using snapshot::PartStore;

// Room for small parts only, so that an input costs little.
std::vector<MemoryRoom> little_room() { return {{0, (uint64_t{32} << 20) + (256 << 10)}}; }

void as_requests(std::string_view input, PartStore& store, SnapshotMetrics& metrics) {
  const snapshot::Config config;
  snapshot::PartSender sender(config, store);
  for (const std::string& line : split(input, '\n')) {
    const snapshot::Reply reply = snapshot::answer(line, {config, store, sender, metrics}, {});
    const auto fields = nlohmann::json::parse(reply.line);
    ensure(reply.line.find('\n') == std::string::npos);
    ensure(fields.contains("buffer") == (reply.buffer != nullptr));
    if (reply.buffer) ensure(fields.at("capacity") == reply.buffer->allocated());
  }
}

void as_other_sidecar(std::string_view input, PartStore& store) {
  std::array<int, 2> ends{};
  ensure(::socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0);
  const Fd other(std::get<1>(ends));
  write_all(other.get(), input);
  ::shutdown(other.get(), SHUT_WR);
  snapshot::PartStream stream(std::make_unique<SocketStream>(Fd(std::get<0>(ends))), 0ms, {});
  accepts<Error>([&] { snapshot::receive_parts(stream, store, {}); });
}

}  // namespace

// The job has one worker, so no request can name a partner, and nothing is ever dialled.
void fuzz(std::string_view input) {
  SnapshotMetrics metrics({});
  PartStore store(little_room, metrics);
  store.start_attempt({0, 0, {{"only"}}});
  as_other_sidecar(input, store);
  as_requests(input, store, metrics);
  store.start_attempt({1, 0, {{"only"}}});
  for (const snapshot::Slot& slot : store.whole_parts())
    ensure(store.open(slot.label.id).buffer->allocated() >= slot.label.bytes);
}

}  // namespace gradkeel
