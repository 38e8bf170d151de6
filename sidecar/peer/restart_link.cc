#include "sidecar/peer/restart_link.h"

#include "common/text/text.h"

namespace gradkeel {

Credentials RestartLink::credentials(const std::string& secret, const LinkSettings& links,
                                     const std::string& job_id, const std::string& member, int side) {
  return member_credentials(secret, links, job_id, member, kEveryAttempt, side);
}

RestartLink::RestartLink(std::unique_ptr<ByteStream> stream, std::chrono::seconds longest_silence)
    : connection_(std::move(stream), -1), longest_silence_(longest_silence) {}

pollfd RestartLink::poll_entry() const {
  return {connection_.stream().poll_fd(), static_cast<short>(is_flushed_ ? POLLIN : POLLIN | POLLOUT), 0};
}

void RestartLink::send(const RestartMessage& message) {
  connection_.enqueue(restart_frame(message));
  is_flushed_ = connection_.flush();
}

std::optional<RestartMessage> RestartLink::receive() {
  is_flushed_ = connection_.flush();
  const std::optional<Frame> frame = connection_.read();
  if (!frame) return std::nullopt;
  silence_ = 0s;
  return read_restart_frame(frame->header, frame->payload.text());
}

void RestartLink::heartbeat() {
  if (silence_ >= longest_silence_) throw Error(cat("it has been silent for ", describe(longest_silence_)));
  silence_ += kHeartbeatPeriod;
  if (is_flushed_) send(HeartbeatMessage{});
}

}  // namespace gradkeel
