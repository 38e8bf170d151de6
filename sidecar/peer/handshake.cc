#include "sidecar/peer/handshake.h"

#include "common/crypto/crypto.h"
#include "common/error/error.h"
#include "common/text/text.h"

namespace gradkeel::handshake {
namespace {

constexpr size_t kSignedBytes = kNonceBytes + HandshakeClaim::kBytes;
static_assert(kPeerProtocol.size() + kNonceBytes == kChallengeBytes && kSignedBytes + 32 == kProofBytes);

// The role keeps one side's message from being replayed as the other's.
std::string sign(std::string_view secret, std::string_view role, std::string_view challenge,
                 std::string_view text) {
  return crypto::hmac_sha256(secret, cat(role, challenge, text));
}

std::string make_reply(std::string_view secret, std::string_view challenge, std::string_view proof,
                       std::string_view text) {
  // The role's word is part of the protocol, so it cannot be changed.
  return cat(text, sign(secret, "verdict", challenge, cat(proof, text)));
}

Result compare(const HandshakeClaim& claim, const HandshakeClaim& own, int workers) {
  if (claim.job != own.job) return Result::kOtherJob;
  if (claim.attempt != own.attempt) return Result::kOtherAttempt;
  // Outside an attempt, whose number is then negative, the layout stands for the member that is meant.
  if (claim.attempt < 0 && claim.layout != own.layout) return Result::kOtherLayout;
  // Before an attempt's layout, whose digest may cover these settings too, but cannot name them.
  if (claim.links != own.links) return Result::kOtherLinks;
  if (claim.layout != own.layout) return Result::kOtherLayout;
  if (claim.to != own.from || claim.from == own.from || claim.from < 0 || claim.from >= workers) {
    return Result::kOtherWorker;
  }
  return Result::kAccepted;
}

}  // namespace

std::string explain(const Outcome& outcome, const LinkSettings& own) {
  switch (outcome.result) {
    case Result::kAccepted:
      return "accepted the connection";
    case Result::kWrongSecret:
      return "has a different secret";
    case Result::kOtherJob:
      return "belongs to a different job";
    case Result::kOtherAttempt:
      return "belongs to a different attempt of this job";
    case Result::kOtherLayout:
      return "has different workers, rank counts or settings in its job";
    case Result::kOtherLinks:
      return describe_difference(outcome.links, own);
    default:
      return "is not that worker";
  }
}

std::string make_challenge() { return cat(kPeerProtocol, crypto::random_bytes(kNonceBytes)); }

std::string make_proof(std::string_view secret, std::string_view challenge, const HandshakeClaim& claim) {
  if (!challenge.starts_with(kPeerProtocol.substr(0, 8))) throw Error("what listens there is not gradkeel");
  if (!challenge.starts_with(kPeerProtocol)) throw Error("it runs a different version of gradkeel");
  const std::string text = cat(crypto::random_bytes(kNonceBytes), to_wire(claim));
  return text + sign(secret, "proof", challenge, text);
}

int64_t claimed_attempt(std::string_view proof) try {
  return from_wire<HandshakeClaim>(proof.substr(kNonceBytes, HandshakeClaim::kBytes)).attempt;
} catch (const Error&) {
  return 0;  // no sidecar has made this proof, so it fails for any attempt
}

CheckedProof check_proof(std::string_view secret, std::string_view challenge, std::string_view proof,
                         const HandshakeClaim& own, int workers) {
  if (proof.size() != kProofBytes ||
      !crypto::equal_in_constant_time(proof.substr(kSignedBytes),
                                      sign(secret, "proof", challenge, proof.substr(0, kSignedBytes)))) {
    // Unsigned, so that whoever lacks the secret gets nothing to test guesses against.
    return {{}, -1, std::string(kReplyBytes, static_cast<char>(Result::kWrongSecret))};
  }
  const auto claim = from_wire<HandshakeClaim>(proof.substr(kNonceBytes, HandshakeClaim::kBytes));
  const Result result = compare(claim, own, workers);
  return {{result, claim.links},
          claim.from,
          make_reply(secret, challenge, proof, static_cast<char>(result) + to_wire(own.links))};
}

Outcome read_reply(std::string_view secret, std::string_view challenge, std::string_view proof,
                   std::string_view reply) {
  const std::string_view text = reply.substr(0, 1 + kLinkSettingsBytes);
  if (reply.size() != kReplyBytes ||
      !crypto::equal_in_constant_time(reply, make_reply(secret, challenge, proof, text))) {
    return {};
  }
  return {static_cast<Result>(text[0]), from_wire<LinkSettings>(text.substr(1))};
}

std::string session_key(std::string_view secret, std::string_view challenge, std::string_view proof) {
  return sign(secret, "session key", challenge, proof);
}

}  // namespace gradkeel::handshake
