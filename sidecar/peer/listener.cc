#include "sidecar/peer/listener.h"

#include <array>

#include "common/log/log.h"
#include "common/text/text.h"
#include "sidecar/peer/tls_stream.h"

namespace gradkeel {
namespace {

constexpr auto kConnectTimeout = 2s;
constexpr size_t kMaxPendingHandshakes = 128;

std::string read_exactly(ByteStream& stream, size_t size, Deadline deadline) {
  std::string bytes(size, '\0');
  for (size_t done = 0; !stream.fill(std::as_writable_bytes(std::span(bytes)), done);) {
    if (!stream.wait_readable(deadline)) throw Error("it does not answer the handshake");
  }
  return bytes;
}

// A new stream always has room for a handshake's message.
void send_small(ByteStream& stream, std::string_view bytes) try {
  stream.write_some(std::array{as_bytes(bytes)});
} catch (const Error&) {  // NOLINT(bugprone-empty-catch): the next read says that the stream is broken
}

// The dialler is TLS's server, so that the listener can send the first message right behind its reply, and
// has taken the connection by the time that the dialler uses it.
std::unique_ptr<ByteStream> start_tls_as_dialler(std::unique_ptr<ByteStream> socket, std::string key,
                                                 Deadline deadline) {
  auto stream =
      std::make_unique<TlsStream>(std::move(socket), crypto::TlsSession::Role::kServer, std::move(key));
  while (!stream->shake_hands()) {
    if (!stream->wait_readable(deadline)) throw Error("it does not answer the TLS handshake");
  }
  return stream;
}

}  // namespace

Credentials member_credentials(const std::string& secret, const LinkSettings& links,
                               const std::string& job_id, const std::string& member, int64_t purpose,
                               int side) {
  return {secret,
          {.job = stable_hash(job_id),
           .layout = stable_hash(member),
           .attempt = purpose,
           .from = side,
           .links = links},
          2};
}

std::unique_ptr<ByteStream> dial(const Credentials& credentials, int worker, const Address& address,
                                 Milliseconds handshake_timeout) {
  auto stream = std::make_unique<SocketStream>(connect_tcp(address, Clock::now() + kConnectTimeout));
  const Deadline deadline = Clock::now() + handshake_timeout;
  HandshakeClaim claim = credentials.claim;
  claim.to = worker;
  const std::string challenge = read_exactly(*stream, handshake::kChallengeBytes, deadline);
  const std::string proof = handshake::make_proof(credentials.secret, challenge, claim);
  send_small(*stream, proof);
  const std::string reply = read_exactly(*stream, handshake::kReplyBytes, deadline);
  const handshake::Outcome outcome = handshake::read_reply(credentials.secret, challenge, proof, reply);
  if (outcome.result != handshake::Result::kAccepted) {
    throw Refused(cat("gradkeel at ", address.to_string(), ' ', handshake::explain(outcome, claim.links)),
                  outcome.result);
  }
  if (claim.links.encryption == Encryption::kNone) return stream;
  return start_tls_as_dialler(std::move(stream), handshake::session_key(credentials.secret, challenge, proof),
                              deadline);
}

PeerListener::PeerListener(Fd listener, CredentialsFor credentials_for, OnMismatch on_mismatch)
    : listener_(std::move(listener)),
      credentials_for_(std::move(credentials_for)),
      on_mismatch_(std::move(on_mismatch)) {}

Deadline PeerListener::watch(std::vector<pollfd>& entries) const {
  if (listener_) entries.push_back({listener_.get(), POLLIN, 0});
  for (const PendingHandshake& pending : pending_) entries.push_back({pending.stream->poll_fd(), POLLIN, 0});
  return pending_.empty() ? kNever : pending_.front().deadline;
}

void PeerListener::accept(const OnAccepted& on_accepted) {
  pending_.remove_if([&](PendingHandshake& pending) { return advance(pending, on_accepted); });
  // Few at a time, so that a proof is read before newer connections push its handshake out.
  for (size_t accepted = 0; accepted < kMaxPendingHandshakes / 8; ++accepted) {
    Fd socket = accept_tcp(listener_.get());
    if (!socket) break;
    if (pending_.size() == kMaxPendingHandshakes) pending_.pop_front();
    pending_.push_back({std::make_unique<SocketStream>(std::move(socket)), Clock::now() + kHandshakeTimeout,
                        handshake::make_challenge()});
    send_small(*pending_.back().stream, pending_.back().challenge);
  }
}

bool PeerListener::advance(PendingHandshake& pending, const OnAccepted& on_accepted) {
  try {
    const bool has_come =
        pending.tls != nullptr
            ? pending.tls->shake_hands()
            : pending.stream->fill(std::as_writable_bytes(std::span(pending.proof)), pending.proof_read);
    if (!has_come) return Clock::now() >= pending.deadline;
  } catch (const Error& error) {
    if (pending.tls != nullptr) log::debug("hung up on ", pending.stream->remote().host, ": ", error.what());
    return true;
  }
  // After a TLS handshake the proof is checked again, since the attempt or the members may have changed.
  const Credentials own = credentials_for_(handshake::claimed_attempt(pending.proof));
  const handshake::CheckedProof checked =
      handshake::check_proof(own.secret, pending.challenge, pending.proof, own.claim, own.workers);
  if (pending.tls == nullptr) send_small(*pending.stream, checked.reply);
  if (checked.outcome.result != handshake::Result::kAccepted) {
    report_refusal(checked, own.claim.links, pending.stream->remote().host);
    return true;
  }
  if (own.claim.links.encryption == Encryption::kTls && pending.tls == nullptr) {
    auto tls =
        std::make_unique<TlsStream>(std::move(pending.stream), crypto::TlsSession::Role::kClient,
                                    handshake::session_key(own.secret, pending.challenge, pending.proof));
    pending.tls = tls.get();
    pending.stream = std::move(tls);
    return advance(pending, on_accepted);
  }
  on_accepted(std::move(pending.stream), checked.worker, own.claim.attempt);
  return true;
}

void PeerListener::report_refusal(const handshake::CheckedProof& checked, const LinkSettings& own,
                                  const std::string& host) {
  using enum handshake::Result;
  const handshake::Result result = checked.outcome.result;
  const std::string reason = handshake::explain(checked.outcome, own);
  if ((result == kOtherLayout || result == kOtherLinks) && on_mismatch_ &&
      on_mismatch_(checked.worker, host, Refused(cat("gradkeel on ", host, ' ', reason), result))) {
    return;
  }
  if (result == kOtherAttempt) {
    log::debug("refused ", host, ", which ", reason);
  } else if (Clock::now() >= next_warning_) {
    next_warning_ = Clock::now() + 10s;
    log::warning("refused ", host, ", which ", reason);
  }
}

}  // namespace gradkeel
