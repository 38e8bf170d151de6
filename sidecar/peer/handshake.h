// How two sidecars prove to each other that they hold the job's secret, without sending it:
//
//   listener: challenge   protocol version, nonce
//   dialler:  proof       nonce, claim, HMAC of both nonces and the claim
//   listener: reply       result, its own LinkSettings, HMAC of all that came before
//
// The claim holds the dialler's LinkSettings. Each side only compares the other's with its own, and never
// adopts them. Under `encryption: tls` a TLS handshake follows, keyed by session_key().
//
// Every message has a fixed size. These functions do no I/O, and any thread may call them; listener.cc
// sends and receives what they make.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "sidecar/peer/messages/messages.h"

namespace gradkeel::handshake {

inline constexpr size_t kNonceBytes = 32;
inline constexpr size_t kChallengeBytes = kPeerProtocol.size() + kNonceBytes;
inline constexpr size_t kProofBytes = kNonceBytes + HandshakeClaim::kBytes + 32;
inline constexpr size_t kReplyBytes = 1 + kLinkSettingsBytes + 32;

enum class Result : uint8_t {
  kAccepted,
  kWrongSecret,
  kOtherJob,
  kOtherAttempt,
  kOtherLayout,
  kOtherWorker,
  kOtherLinks
};

// How a handshake has ended, as one side sees it.
struct Outcome {
  Result result = Result::kWrongSecret;
  LinkSettings links;  // the other side's, if it has proved the secret
};

// Completes "the other side ...".
std::string explain(const Outcome& outcome, const LinkSettings& own);

std::string make_challenge();

// Throws Error if the challenge is not from a sidecar of this version.
std::string make_proof(std::string_view secret, std::string_view challenge, const HandshakeClaim& claim);

// The attempt that a proof of kProofBytes is for, if it is to be believed: nothing is checked.
int64_t claimed_attempt(std::string_view proof);

struct CheckedProof {
  Outcome outcome;
  int worker = -1;  // the dialler, if it has proved the secret
  std::string reply;
};

// `own` describes the listener, whose worker is its `from`.
CheckedProof check_proof(std::string_view secret, std::string_view challenge, std::string_view proof,
                         const HandshakeClaim& own, int workers);

// A reply that does not prove the secret reads as kWrongSecret, whatever it says.
Outcome read_reply(std::string_view secret, std::string_view challenge, std::string_view proof,
                   std::string_view reply);

// A key for this one connection. Only those who hold the secret can make it.
std::string session_key(std::string_view secret, std::string_view challenge, std::string_view proof);

}  // namespace gradkeel::handshake
