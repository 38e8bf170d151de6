// Answers the requests that come on the snapshot socket. Each request and each reply is one line of JSON, and
// docs/architecture.md lists them.
//
// Each client's thread calls it. Clients are untrusted: whatever is wrong with a request, its reply is
// {"error": TEXT}.
#pragma once

#include "sidecar/snapshot/part_sender.h"

namespace gradkeel::snapshot {

inline constexpr int kProtocol = 1;

struct Reply {
  std::string line;                // without its newline
  std::shared_ptr<Buffer> buffer;  // whose descriptor goes with it, if any
};

// What the requests act on.
struct RequestContext {
  const Config& config;
  PartStore& store;
  PartSender& sender;
  SnapshotMetrics& metrics;
};

// `wait` and `hand_over` block, until a stop at the latest.
Reply answer(std::string_view request, const RequestContext& context, const std::stop_token& stop);

Reply error_reply(const std::string& text);

}  // namespace gradkeel::snapshot
