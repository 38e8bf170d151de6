// An ordered, reliable stream of bytes to another pod, and the plain TCP kind of it.
//
// The handshake and the frames are written against this interface alone, so another kind of stream, such as
// TLS, needs no change to them. One thread may read while one other writes, and any may shut it down. Only
// the wait_ functions block.
#pragma once

#include <span>

#include "common/os/net.h"
#include "common/text/payload.h"

namespace gradkeel {

class ByteStream {
 public:
  virtual ~ByteStream() = default;

  // Reads what has come, and returns how much: 0 if nothing has. Throws Error at the end of the stream.
  virtual size_t read_some(std::span<std::byte> into) = 0;

  // Writes as much of the parts as there is room for, and returns how much. Throws Error if it is broken.
  virtual size_t write_some(std::span<const Bytes> parts) = 0;

  // False if the deadline came first.
  virtual bool wait_readable(Deadline deadline) = 0;
  virtual bool wait_writable(Deadline deadline) = 0;

  // For a thread that reads many streams: poll() reports it when there is something to read, or the end.
  virtual int poll_fd() const = 0;

  // A hint that the reader can do nothing with fewer bytes than these, and need not be woken for them.
  virtual void set_low_water_mark(size_t bytes) = 0;

  // The other side reads what was written, and then the end.
  virtual void shut_down_writing() = 0;
  virtual void shut_down() = 0;

  virtual Address remote() const = 0;

  // The shortest that a byte and its acknowledgement have lately taken. 0 if that is not known.
  virtual Clock::duration round_trip() const { return {}; }

  // Reads on from `done`, and advances it. True once `into` is full. Throws like read_some().
  bool fill(std::span<std::byte> into, size_t& done);
};

class SocketStream final : public ByteStream {
 public:
  explicit SocketStream(Fd socket) : socket_(std::move(socket)) {}

  size_t read_some(std::span<std::byte> into) override;
  size_t write_some(std::span<const Bytes> parts) override;
  bool wait_readable(Deadline deadline) override;
  bool wait_writable(Deadline deadline) override;
  int poll_fd() const override { return socket_.get(); }
  void set_low_water_mark(size_t bytes) override;
  void shut_down_writing() override;
  void shut_down() override;
  Address remote() const override { return remote_address(socket_.get()); }
  Clock::duration round_trip() const override;

 private:
  const Fd socket_;
  int low_water_mark_ = 1;
};

}  // namespace gradkeel
