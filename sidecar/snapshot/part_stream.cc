#include "sidecar/snapshot/part_stream.h"

#include "common/text/text.h"

namespace gradkeel::snapshot {
namespace {

// A fast socket could otherwise keep one call going, with no check, for as long as the part lasts.
constexpr size_t kLargestMove = size_t{4} << 20;

}  // namespace

Credentials PartStream::credentials(const std::string& secret, const LinkSettings& links,
                                    const std::string& job_id, const std::string& member, int side) {
  return member_credentials(secret, links, job_id, member, kSnapshotStream, side);
}

PartStream::PartStream(std::unique_ptr<ByteStream> stream, Milliseconds longest_stall, std::stop_token stop)
    : connection_(std::move(stream), -1), longest_stall_(longest_stall), stop_(std::move(stop)) {}

void PartStream::send(const SnapshotMessage& message, const Check& check) {
  send_bytes(as_bytes(snapshot_frame(message)), check);
}

void PartStream::send_bytes(Bytes bytes, const Check& check) {
  pump(bytes.size(), true, [&](size_t done) {
    check();
    return connection_.stream().write_some(
        std::array{bytes.subspan(done, std::min(bytes.size() - done, kLargestMove))});
  });
}

SnapshotMessage PartStream::receive_any(const Check& check) {
  std::optional<Frame> frame;
  pump(1, false, [&](size_t /*done*/) -> size_t {
    check();
    frame = connection_.read();
    return frame ? 1 : 0;
  });
  return read_snapshot_frame(frame->header, frame->payload.text());
}

void PartStream::receive_bytes(const HeldPart& into, const Check& check) {
  const std::span<std::byte> bytes = into.bytes();
  pump(bytes.size(), false, [&](size_t done) {
    const auto lock = into.buffer->lock();
    check();
    return connection_.stream().read_some(bytes.subspan(done, std::min(bytes.size() - done, kLargestMove)));
  });
}

// Counting waits, and not seconds, leaves out any time for which this process was stopped.
void PartStream::pump(size_t total, bool is_writing, const std::function<size_t(size_t done)>& move) {
  constexpr Milliseconds kWait = 100ms;
  ByteStream& stream = connection_.stream();
  Milliseconds stalled{0};
  for (size_t done = 0; done < total;) {
    if (stop_.stop_requested()) throw Error("the sidecar is stopping");
    if (const size_t moved = move(done); moved > 0) {
      done += moved;
      stalled = 0ms;
    } else if (stalled >= longest_stall_) {
      throw Error(cat("it has made no progress for ", gradkeel::describe(longest_stall_)));
    } else if (const Deadline end = Clock::now() + kWait;
               !(is_writing ? stream.wait_writable(end) : stream.wait_readable(end))) {
      stalled += kWait;
    }
  }
}

}  // namespace gradkeel::snapshot
