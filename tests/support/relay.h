// A TCP relay on loopback, which records what passes through it and can change a byte of it.
#pragma once

#include <poll.h>

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include "common/error/error.h"
#include "sidecar/peer/byte_stream.h"

namespace gradkeel {

class Relay {
 public:
  enum class Towards : uint8_t { kListener, kDialler };

  // The lowest bit of the byte at each of these places in a connection is flipped.
  using Flips = std::multimap<Towards, size_t>;

  explicit Relay(Address target, Flips flips = {}) : target_(std::move(target)), flips_(std::move(flips)) {}

  Address address() const { return local_address(listener_.get()); }

  // Whether these bytes have passed, in either direction.
  bool has_seen(std::string_view bytes) {
    const std::scoped_lock lock(mutex_);
    return std::ranges::any_of(
        recordings_, [&](const std::string& each) { return each.find(bytes) != std::string::npos; });
  }

  size_t bytes_seen() {
    const std::scoped_lock lock(mutex_);
    size_t total = 0;
    for (const std::string& recording : recordings_) total += recording.size();
    return total;
  }

 private:
  static constexpr auto kStopCheckPeriod = 10ms;

  void accept_all(const std::stop_token& stop) {
    std::deque<SocketStream> streams;
    std::deque<std::jthread> threads;
    while (!stop.stop_requested()) {
      if (!wait_ready(listener_.get(), POLLIN, Clock::now() + kStopCheckPeriod)) continue;
      try {
        SocketStream& dialler = streams.emplace_back(accept_tcp(listener_.get()));
        SocketStream& listener = streams.emplace_back(connect_tcp(target_, kNever));
        threads.emplace_back([&] { forward(dialler, listener, Towards::kListener); });
        threads.emplace_back([&] { forward(listener, dialler, Towards::kDialler); });
      } catch (const Error&) {
        streams.back().shut_down();  // the target has stopped listening
      }
    }
    for (SocketStream& stream : streams) stream.shut_down();
  }

  static bool write_whole(ByteStream& to, Bytes left) try {
    while (!left.empty() && to.wait_writable(kNever)) left = left.subspan(to.write_some(std::array{left}));
    return true;
  } catch (const Error&) {
    return false;
  }

  void forward(ByteStream& from, ByteStream& to, Towards towards) try {
    std::unique_lock lock(mutex_);
    std::string& recording = recordings_.emplace_back();
    lock.unlock();
    std::string chunk;
    for (size_t place = 0; from.wait_readable(kNever); place += chunk.size()) {
      chunk.resize(size_t{64} << 10);
      chunk.resize(from.read_some(std::as_writable_bytes(std::span(chunk))));
      for (const auto& [direction, flipped] : flips_) {
        if (direction == towards && flipped >= place && flipped < place + chunk.size())
          chunk[flipped - place] ^= 1;
      }
      lock.lock();
      recording += chunk;
      lock.unlock();
      if (!write_whole(to, as_bytes(chunk))) return from.shut_down();
    }
  } catch (const Error&) {
    to.shut_down_writing();
  }

  const Address target_;
  const Flips flips_;
  const Fd listener_ = listen_tcp({kLoopback});
  std::mutex mutex_;
  std::deque<std::string> recordings_;  // one for each direction of each connection
  std::jthread acceptor_{[this](const std::stop_token& stop) { accept_all(stop); }};
};

}  // namespace gradkeel
