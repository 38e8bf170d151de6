#include "cli/local/gpu_claims.h"

#include <pwd.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cstddef>
#include <fstream>
#include <optional>
#include <thread>

#include "common/error/error.h"
#include "common/text/text.h"

namespace gradkeel::cli {
namespace {

constexpr const char* kLockName = "gradkeel/choosing-gpus";
constexpr auto kLockTimeout = 10s;
constexpr int kClaimsPerGpu = 16;

class AbstractSocketName {
 public:
  explicit AbstractSocketName(std::string_view text)
      : size_(static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 +
                                     text.copy(address_.sun_path + 1, sizeof address_.sun_path - 1))) {}

  // Empty if another process has it.
  Fd try_bind() const {
    Fd socket = new_socket();
    if (::bind(socket.get(), address(), size_) != 0) {
      if (errno == EADDRINUSE) return {};
      throw_errno("cannot claim GPUs");
    }
    if (::listen(socket.get(), SOMAXCONN) != 0) throw_errno("cannot claim GPUs");
    return socket;
  }

  std::optional<gpu::Run> holder() const {
    const Fd socket = new_socket();
    if (::connect(socket.get(), address(), size_) != 0) {
      if (errno == ECONNREFUSED) return std::nullopt;
      // Nobody accepts these connections, so after thousands of queries the holder's queue is full.
      if (errno == EAGAIN) return gpu::Run{};
      throw_errno("cannot look for other runs");
    }
    ucred peer{};
    socklen_t size = sizeof peer;
    if (::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) return gpu::Run{};
    return gpu::Run{peer.pid, user_name(peer.uid)};
  }

 private:
  static Fd new_socket() {
    return Fd::checked(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0),
                       "cannot make a socket");
  }
  const sockaddr* address() const { return reinterpret_cast<const sockaddr*>(&address_); }

  sockaddr_un address_{.sun_family = AF_UNIX};
  socklen_t size_;
};

AbstractSocketName claim_name(const std::string& uuid, int slot) {
  return AbstractSocketName(cat("gradkeel/", uuid, '/', slot));
}

}  // namespace

Fd lock_gpu_choice() {
  const AbstractSocketName name(kLockName);
  for (const Deadline deadline = Clock::now() + kLockTimeout; Clock::now() < deadline;) {
    if (Fd lock = name.try_bind()) return lock;
    std::this_thread::sleep_for(5ms);
  }
  const gpu::Run run = name.holder().value_or(gpu::Run{});
  throw Error(cat(run.pid == 0 ? "another run" : cat("process ", run.pid, " of ", run.user),
                  " has been choosing GPUs for ", describe(kLockTimeout),
                  "; if it is stopped, resume or end it"));
}

Fd claim(const std::string& uuid) {
  for (int slot = 0; slot < kClaimsPerGpu; ++slot) {
    if (Fd held = claim_name(uuid, slot).try_bind()) return held;
  }
  throw InvalidInput(cat(kClaimsPerGpu, " runs already share ", uuid, "; wait for one, or name another GPU"));
}

std::vector<gpu::Run> runs_on(const std::string& uuid) {
  std::vector<gpu::Run> runs;
  for (int slot = 0; slot < kClaimsPerGpu; ++slot) {
    if (std::optional<gpu::Run> run = claim_name(uuid, slot).holder()) runs.push_back(std::move(*run));
  }
  return runs;
}

std::set<std::string> claimed_uuids() {
  std::set<std::string> uuids;
  for (const std::string& name : names_held("gradkeel/")) uuids.insert(name.substr(0, name.find('/')));
  return uuids;
}

std::vector<std::string> names_held(std::string_view prefix) {
  const std::string start = cat(" @", prefix);
  std::vector<std::string> names;
  std::ifstream sockets("/proc/net/unix");
  for (std::string line; std::getline(sockets, line);) {
    if (const size_t found = line.find(start); found != std::string::npos)
      names.push_back(line.substr(found + start.size()));
  }
  return names;
}

Fd hold_name(std::string_view name) { return AbstractSocketName(name).try_bind(); }

std::string user_name(uid_t user) {
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 4096> buffer{};
  ::getpwuid_r(user, &entry, buffer.data(), buffer.size(), &found);
  return found != nullptr ? found->pw_name : cat(user);
}

}  // namespace gradkeel::cli
