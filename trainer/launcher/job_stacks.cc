#include "trainer/launcher/job_stacks.h"

#include <poll.h>

#include "common/ipc/channel.h"
#include "common/text/text.h"

namespace gradkeel {
namespace {

constexpr auto kStacksTimeout = 20s;

}  // namespace

std::string read_job_stacks(const std::string& socket_path) {
  const Channel channel = Channel::connect(socket_path);
  channel.send(MessageType::kHello, bytes_of(Hello{}));
  channel.send(MessageType::kStacks, "");
  std::string text;
  for (const Deadline deadline = Clock::now() + kStacksTimeout; wait_ready(channel.fd(), POLLIN, deadline);) {
    const std::optional<Message> message = channel.receive();
    if (!message) throw Error("no attempt is running just now; try again in a moment");
    if (message->type != MessageType::kStacks) continue;
    if (message->body.empty()) return text;
    text += message->body;
  }
  throw Error(cat("the gradkeel sidecar has not answered for ", describe(kStacksTimeout)));
}

}  // namespace gradkeel
