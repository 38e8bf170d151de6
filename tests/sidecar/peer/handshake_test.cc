#include "sidecar/peer/handshake.h"

#include "support/errors.h"

namespace gradkeel {
namespace {

using handshake::Result;

class Handshake : public testing::Test {
 protected:
  Result shake(const std::string& secret, const HandshakeClaim& claim) const {
    const std::string proof = handshake::make_proof(secret, challenge, claim);
    EXPECT_THAT(proof, testing::Not(HasSubstr(secret)));
    return handshake::read_reply(secret, challenge, proof,
                                 handshake::check_proof("the secret", challenge, proof, listener, 2).reply)
        .result;
  }

  const HandshakeClaim listener{.job = 1, .layout = 2, .attempt = 3, .from = 0};
  const HandshakeClaim right{1, 2, 3, 1, 0};
  const std::string challenge = handshake::make_challenge();
};

TEST_F(Handshake, AdmitsOnlyThisAttemptOfThisJob) {
  EXPECT_EQ(shake("the secret", right), Result::kAccepted);
  EXPECT_EQ(shake("a bad guess", right), Result::kWrongSecret);
  EXPECT_EQ(shake("the secret", {9, 2, 3, 1, 0}), Result::kOtherJob);
  EXPECT_EQ(shake("the secret", {1, 9, 3, 1, 0}), Result::kOtherLayout);
  EXPECT_EQ(shake("the secret", {1, 2, 9, 1, 0}), Result::kOtherAttempt);
  EXPECT_EQ(shake("the secret", {1, 2, 3, 1, 1}), Result::kOtherWorker);
  EXPECT_EQ(shake("the secret", {1, 2, 3, 2, 0}), Result::kOtherWorker);
}

TEST_F(Handshake, OtherLinkSettingsAreNamedBeforeAnotherLayout) {
  EXPECT_EQ(shake("the secret", {1, 9, 3, 1, 0, {.encryption = Encryption::kTls}}), Result::kOtherLinks);
}

TEST_F(Handshake, OutsideAnAttemptACallForAnotherMemberIsRefusedWhateverItsSettings) {
  const std::string proof =
      handshake::make_proof("the secret", challenge, {1, 9, -1, 1, 0, {.encryption = Encryption::kTls}});
  const std::string reply = handshake::check_proof("the secret", challenge, proof, {1, 2, -1, 0}, 2).reply;
  EXPECT_EQ(handshake::read_reply("the secret", challenge, proof, reply).result, Result::kOtherLayout);
}

TEST_F(Handshake, ASessionKeyTakesTheSecretAndIsNeverSent) {
  const std::string proof = handshake::make_proof("the secret", challenge, right);
  const std::string reply = handshake::check_proof("the secret", challenge, proof, listener, 2).reply;
  const std::string key = handshake::session_key("the secret", challenge, proof);
  EXPECT_THAT(challenge + proof + reply, testing::Not(HasSubstr(key)));
  EXPECT_NE(key, handshake::session_key("a bad guess", challenge, proof));
  EXPECT_NE(key, handshake::session_key("the secret", handshake::make_challenge(), proof));
}

TEST_F(Handshake, AProofCannotBeUsedTwice) {
  const std::string proof = handshake::make_proof("the secret", challenge, right);
  EXPECT_EQ(
      handshake::check_proof("the secret", handshake::make_challenge(), proof, listener, 2).outcome.result,
      Result::kWrongSecret);
}

TEST_F(Handshake, TheListenerMustProveTheSecretToo) {
  const std::string proof = handshake::make_proof("the secret", challenge, right);
  const std::string says_accepted(handshake::kReplyBytes, static_cast<char>(Result::kAccepted));
  EXPECT_EQ(handshake::read_reply("the secret", challenge, proof, says_accepted).result,
            Result::kWrongSecret);
}

TEST_F(Handshake, NamesAnotherProgramOrAnotherVersion) {
  EXPECT_THAT(error_of([&] { handshake::make_proof("s", "HTTP/1.1 400", right); }),
              HasSubstr("not gradkeel"));
  EXPECT_THAT(error_of([&] { handshake::make_proof("s", "gradkeel9999", right); }),
              HasSubstr("different version"));
}

}  // namespace
}  // namespace gradkeel
