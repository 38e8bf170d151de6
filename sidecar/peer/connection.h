// Frames to and from one other worker, over a ByteStream that has passed the handshake.
//
// Any thread may write, and one reads. Frames are never interleaved. Data is written by the thread that has
// it, which may wait for the network; control messages are queued, so that their sender never waits.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <stop_token>
#include <string>

#include "sidecar/peer/byte_stream.h"
#include "sidecar/peer/messages/messages.h"

namespace gradkeel {

struct Frame {
  FrameHeader header;
  Payload payload;
  bool is_delivered = false;  // to a BodyReader, so there is no payload
};

// Takes the body of one frame from the stream, straight to where it is wanted.
class BodyReader {
 public:
  virtual ~BodyReader() = default;

  // Never blocks. Returns how many bytes are yet to come. Throws Error at the end of the stream.
  virtual size_t read_from(ByteStream& stream) = 0;
};

class Connection {
 public:
  Connection(std::unique_ptr<ByteStream> stream, int worker) : stream_(std::move(stream)), worker_(worker) {}

  ByteStream& stream() const { return *stream_; }
  int worker() const { return worker_; }

  // False if the frame could not be written whole, after which no other can be.
  bool write(FrameKind kind, const Tag& tag, std::span<const Bytes> parts, Deadline deadline,
             const std::stop_token& stop = {});

  // Leaves a whole frame to go out with flush(), or ahead of the next write. Neither of the two blocks.
  void enqueue(std::string_view frame);

  // True if nothing is left to send, or nothing can ever be sent.
  bool flush();

  // Never blocks: empty until a frame is complete. Throws Error at the end of the connection.
  // `find_reader` is asked once for each frame, and if it returns null the body becomes the frame's payload.
  using FindReader = std::function<std::shared_ptr<BodyReader>(const FrameHeader&)>;
  std::optional<Frame> read(const FindReader& find_reader = {});

 private:
  size_t read_body();

  const std::unique_ptr<ByteStream> stream_;
  const int worker_;
  std::timed_mutex write_mutex_;
  std::mutex backlog_mutex_;
  std::string backlog_;

  // The frame that is coming in.
  std::array<char, FrameHeader::kBytes> header_bytes_{};
  size_t header_read_ = 0;
  Frame frame_;
  size_t payload_read_ = 0;
  std::shared_ptr<BodyReader> body_reader_;
};

}  // namespace gradkeel
