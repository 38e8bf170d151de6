#include "sidecar/peer/connection.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "common/error/error.h"

namespace gradkeel {
namespace {

// What is left of parts that are not empty, once so many bytes have been written.
std::span<Bytes> skip_bytes(std::span<Bytes> parts, size_t count) {
  while (count > 0) {
    const size_t taken = std::min(count, parts.front().size());
    parts.front() = parts.front().subspan(taken);
    if (parts.front().empty()) parts = parts.subspan(1);
    count -= taken;
  }
  return parts;
}

}  // namespace

bool Connection::write(FrameKind kind, const Tag& tag, std::span<const Bytes> parts, Deadline deadline,
                       const std::stop_token& stop) {
  FrameHeader header{tag, 0, kind};
  for (const Bytes part : parts) header.bytes += static_cast<uint32_t>(part.size());
  const std::string header_bytes = to_wire(header);
  const auto may_wait = [&] { return Clock::now() < deadline && !stop.stop_requested(); };
  const auto give_up = [&] {
    stream_->shut_down_writing();
    return false;
  };

  std::unique_lock lock(write_mutex_, std::defer_lock);
  while (!lock.try_lock_for(100ms)) {
    if (!may_wait()) return give_up();
  }
  std::string backlog;
  {
    const std::scoped_lock backlog_lock(backlog_mutex_);
    backlog.swap(backlog_);
  }
  std::vector<Bytes> pieces;
  pieces.reserve(2 + parts.size());
  if (!backlog.empty()) pieces.push_back(as_bytes(backlog));
  pieces.push_back(as_bytes(header_bytes));
  std::ranges::copy_if(parts, std::back_inserter(pieces), [](Bytes part) { return !part.empty(); });
  try {
    for (std::span<Bytes> left = pieces; !left.empty();) {
      const size_t written = stream_->write_some(left);
      if (written == 0 && !stream_->wait_writable(Clock::now() + 100ms) && !may_wait()) return give_up();
      left = skip_bytes(left, written);
    }
  } catch (const Error&) {
    return give_up();
  }
  return true;
}

void Connection::enqueue(std::string_view frame) {
  const std::scoped_lock lock(backlog_mutex_);
  backlog_ += frame;
}

bool Connection::flush() {
  const std::unique_lock writing(write_mutex_, std::try_to_lock);
  const std::scoped_lock lock(backlog_mutex_);
  if (!writing || backlog_.empty()) return backlog_.empty();
  try {
    backlog_.erase(0, stream_->write_some(std::array{as_bytes(backlog_)}));
  } catch (const Error&) {
    backlog_.clear();  // the reading thread finds out why
  }
  return backlog_.empty();
}

std::optional<Frame> Connection::read(const FindReader& find_reader) {
  if (header_read_ < header_bytes_.size()) {
    if (!stream_->fill(std::as_writable_bytes(std::span(header_bytes_)), header_read_)) return std::nullopt;
    frame_.header = from_wire<FrameHeader>({header_bytes_.data(), header_bytes_.size()});
    if (find_reader) body_reader_ = find_reader(frame_.header);
    frame_.is_delivered = body_reader_ != nullptr;
    if (!frame_.is_delivered) frame_.payload = Payload(frame_.header.bytes);
  }
  const size_t missing = read_body();
  stream_->set_low_water_mark(std::max<size_t>(missing, 1));
  if (missing > 0) return std::nullopt;
  header_read_ = payload_read_ = 0;
  body_reader_.reset();
  return std::exchange(frame_, {});
}

// Returns how many bytes are yet to come.
size_t Connection::read_body() {
  if (body_reader_) return body_reader_->read_from(*stream_);
  const Payload& payload = frame_.payload;
  stream_->fill({payload.data(), payload.size()}, payload_read_);
  return payload.size() - payload_read_;
}

}  // namespace gradkeel
