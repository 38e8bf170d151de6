// Opens authenticated streams between workers: dial() on one side, and PeerListener on the other.
//
// This is the only place that chooses the kind of ByteStream. dial() blocks, and any thread may call it. A
// PeerListener belongs to the thread that reads the connections, and never blocks. Those who have yet to
// prove the secret cost it a bounded number of descriptors, for a bounded time.
#pragma once

#include <poll.h>

#include <functional>
#include <list>
#include <memory>
#include <string>
#include <vector>

#include "common/error/error.h"
#include "sidecar/peer/byte_stream.h"
#include "sidecar/peer/handshake.h"

namespace gradkeel {

class TlsStream;

inline constexpr auto kHandshakeTimeout = 10s;

// The other side answered the handshake, and did not accept this one.
class Refused : public Error {
 public:
  Refused(const std::string& message, handshake::Result why) : Error(message), result(why) {}
  handshake::Result result;
};

struct Credentials {
  std::string secret;
  HandshakeClaim claim;  // `to` is set for each connection
  int workers = 0;
};

// For one `side` of a connection to the member with this name, which outlasts the attempts. `purpose` stands
// in for the attempt. The name makes sure that a later owner of its address is not taken for it.
Credentials member_credentials(const std::string& secret, const LinkSettings& links,
                               const std::string& job_id, const std::string& member, int64_t purpose,
                               int side);

// One try at connecting to a worker and making the handshake. Throws Refused or Error.
std::unique_ptr<ByteStream> dial(const Credentials& credentials, int worker, const Address& address,
                                 Milliseconds handshake_timeout = kHandshakeTimeout);

class PeerListener {
 public:
  // Called for a dialler that has proved the secret, and whose job has the same id, but another layout or
  // other LinkSettings. The refusal's message names the dialler and what differs. Unless it returns true,
  // the refusal is logged.
  using OnMismatch = std::function<bool(int worker, const std::string& host, const Refused& refusal)>;
  using OnAccepted = std::function<void(std::unique_ptr<ByteStream>, int worker, int64_t attempt)>;
  // What to check a dialler against, given the attempt that it claims.
  using CredentialsFor = std::function<Credentials(int64_t attempt)>;

  PeerListener(Fd listener, CredentialsFor credentials_for, OnMismatch on_mismatch);

  // Adds what to poll for, and returns when accept() must run at the latest.
  Deadline watch(std::vector<pollfd>& entries) const;

  // Takes new connections, and carries on with the handshakes that are under way.
  void accept(const OnAccepted& on_accepted);

 private:
  struct PendingHandshake {
    std::unique_ptr<ByteStream> stream;
    Deadline deadline;
    std::string challenge;
    std::string proof = std::string(handshake::kProofBytes, '\0');
    size_t proof_read = 0;
    TlsStream* tls = nullptr;  // `stream`, once the TLS handshake has begun
  };

  // True when the handshake is over, one way or the other.
  bool advance(PendingHandshake& pending, const OnAccepted& on_accepted);
  void report_refusal(const handshake::CheckedProof& checked, const LinkSettings& own,
                      const std::string& host);

  Fd listener_;
  const CredentialsFor credentials_for_;
  const OnMismatch on_mismatch_;
  std::list<PendingHandshake> pending_;
  Deadline next_warning_;
};

}  // namespace gradkeel
