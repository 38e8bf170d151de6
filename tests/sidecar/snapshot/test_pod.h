// One pod's snapshot service, with a peer port on loopback and as much room as the test gives it.
#pragma once

#include "sidecar/snapshot/test_client.h"
#include "sidecar/telemetry/metrics.h"
#include "support/errors.h"
#include "support/eventually.h"
#include "support/folder.h"

namespace gradkeel::snapshot {

inline constexpr uint64_t kMiB = uint64_t{1} << 20;

// Accepts the connections of those who know the secret, on a thread of its own.
class TestPeerPort {
 public:
  using OnStream = std::function<void(std::unique_ptr<ByteStream>)>;

  TestPeerPort(const std::string& name, const Credentials& credentials, const OnStream& on_stream) {
    Fd socket = listen_tcp({kLoopback});
    member = {name, kLoopback, local_address(socket.get()).port, 1};
    listener_.emplace(std::move(socket), [credentials](int64_t) { return credentials; }, nullptr);
    thread_ = std::jthread([this, on_stream](const std::stop_token& stop) {
      const Wakeup wakeup;
      const std::stop_callback wake(stop, [&] { wakeup.signal(); });
      while (!stop.stop_requested()) {
        std::vector<pollfd> entries{{wakeup.fd(), POLLIN, 0}};
        const Deadline deadline = listener_->watch(entries);
        ::poll(entries.data(), entries.size(), poll_timeout(deadline));
        listener_->accept([&](std::unique_ptr<ByteStream> stream, int, int64_t) {
          ++accepted;
          on_stream(std::move(stream));
        });
      }
    });
  }

  Member member;
  std::atomic<int> accepted = 0;

 private:
  std::optional<PeerListener> listener_;
  std::jthread thread_;
};

class TestPod {
 public:
  static constexpr uint64_t kLimit = 1024 * kMiB;
  static constexpr uint64_t kMargin = 36 * kMiB;  // that snapshots leave of it

  // Unless a test shortens them, no wait ends before the test's own.
  static Config patient() {
    return {.secret = "secret", .longest_stall = 300s, .longest_hand_over_stall = 300s};
  }

  explicit TestPod(const std::string& name = "a", const Config& config = patient())
      : service(completed(config), metrics.snapshots()),
        port(name, service.credentials(name),
             [this](std::unique_ptr<ByteStream> stream) { service.adopt(std::move(stream)); }) {}

  TestClient connect() const { return TestClient(path); }

  // The value of the first series whose line has both texts.
  double metric(const std::string& name, const std::string& label = "") {
    for (const std::string& line : split(metrics.scrape(), '\n')) {
      if (line.starts_with(name + '{') && line.find(label) != std::string::npos)
        return std::stod(line.substr(line.rfind(' ')));
    }
    return -1;
  }

  double failed_copies() { return metric("gradkeel_snapshot_failures_total", "partner"); }

  TemporaryFolder folder;
  const std::string path = folder.path + "/socket";
  std::atomic<uint64_t> room = 512 * kMiB;  // for snapshots, under the limit, whatever they have taken
  Metrics metrics{"job", "node"};
  Service service;
  TestPeerPort port;
  TestClient client{path};

 private:
  Config completed(Config config) {
    config.socket_path = path;
    config.job_id = "job-id";
    config.read_rooms = [this] {
      return std::vector<MemoryRoom>{{8 * kLimit, 4 * kLimit}, {kLimit, room + kMargin}};
    };
    return config;
  }
};

inline void start_attempt(int attempt, const std::vector<TestPod*>& pods) {
  std::vector<Member> members;
  members.reserve(pods.size());
  for (const TestPod* pod : pods) members.push_back(pod->port.member);
  for (int worker = 0; TestPod* pod : pods) pod->service.start_attempt({attempt, worker++, members});
}

}  // namespace gradkeel::snapshot
