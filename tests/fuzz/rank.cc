// Any bytes from a rank, to a live server: first messages on its socket, then a call in their shared memory.
#include "common/text/text.h"
#include "fuzz/fuzz.h"
#include "sidecar/backend/cpu/cpu_backend.h"
#include "sidecar/server/server.h"
#include "support/folder.h"

namespace gradkeel {
namespace {

// An honest request for much memory would be granted.
bool asks_for_much(MessageType type, std::string_view body) {
  return type == MessageType::kRequest && take<Request>(body).bytes > kSlotBytes;
}

void send_messages(const Channel& channel, std::string_view& input) {
  for (int left = take<uint8_t>(input) % 4; left > 0; --left) {
    const auto type = take<MessageType>(input);
    const std::string_view body = take_bytes(input, take<uint8_t>(input));
    if (!asks_for_much(type, body)) channel.send(type, body);
  }
}

// The sidecar answers in order, so it has then dealt with all that came before.
void await_sidecar(const Channel& channel) {
  channel.send(MessageType::kRequest, bytes_of(Request{Request::Kind::kSetting}));
  for (auto message = channel.receive(); message && !message->attachment;) message = channel.receive();
}

void post_call(const Region& region, std::string_view& input) {
  Control& control = region.control();
  control.call = take<PostedCall>(input);
  region.members()[0] = take<int32_t>(input);
  region.members()[1] = take<int32_t>(input);
  region.send_bytes()[0] = take<uint64_t>(input);
  region.recv_bytes()[0] = take<uint64_t>(input);
  control.steps_staged = take<uint64_t>(input);
  control.calls_posted = 1;
  control.for_sidecar.notify();
  control.for_rank.wait([&] { return control.steps_done[0] != 0; }, Clock::now() + 1ms);
}

}  // namespace

void fuzz(std::string_view input) {
  static const TemporaryFolder folder;
  static cpu::CpuBackend backend;
  const std::string socket = folder.path + "/socket";
  Metrics metrics("job", "node");
  const Server server({{.ranks = RankMap({2})}, socket}, Fd(), backend, metrics);
  SidecarConnection connection = join_sidecar(socket, {.rank = 0});
  const Region region(2, std::move(connection.region));
  send_messages(connection.channel, input);
  await_sidecar(connection.channel);
  post_call(region, input);
}

}  // namespace gradkeel
