#include "sidecar/snapshot/service.h"

#include "common/log/log.h"
#include "common/os/thread.h"
#include "sidecar/snapshot/part_receiver.h"

namespace gradkeel::snapshot {

Service::Service(Config config, SnapshotMetrics& metrics)
    : config_(std::move(config)),
      store_(config_.read_rooms, metrics),
      sender_(config_, store_),
      socket_({config_, store_, sender_, metrics}) {}

Credentials Service::credentials(const std::string& member) const {
  return PartStream::credentials(config_.secret, config_.links, config_.job_id, member,
                                 PartStream::kReceiver);
}

// The pointer is shared only because a std::function must be able to copy what it holds.
void Service::adopt(std::unique_ptr<ByteStream> stream) try {
  const auto held = std::make_shared<std::unique_ptr<ByteStream>>(std::move(stream));
  receivers_.start([this, held](const std::stop_token& stop) {
    PartStream parts(std::move(*held), config_.longest_stall, stop);
    receive_parts(parts, store_, stop);
  });
} catch (const ThreadError& error) {
  log::warning("cannot take another pod's snapshots: ", error.what());
}

}  // namespace gradkeel::snapshot
