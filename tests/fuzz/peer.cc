// Any bytes from another sidecar: as its handshake, as its frames, and as the report that they carry.
#include <sys/socket.h>

#include <array>

#include "fuzz/fuzz.h"
#include "sidecar/monitor/hang_analyzer.h"
#include "sidecar/peer/connection.h"
#include "sidecar/peer/handshake.h"
#include "sidecar/peer/messages/restart_messages.h"

namespace gradkeel {
namespace {

void as_handshake(std::string_view input) {
  constexpr std::string_view kSecret = "the job's secret";
  const std::string challenge = handshake::make_challenge();
  const std::string_view proof = input.substr(0, handshake::kProofBytes);
  ensure(handshake::check_proof(kSecret, challenge, proof, {}, 2).outcome.result ==
         handshake::Result::kWrongSecret);
  ensure(handshake::read_reply(kSecret, challenge, proof, input.substr(0, handshake::kReplyBytes)).result ==
         handshake::Result::kWrongSecret);
  accepts<Error>([&] { handshake::make_proof(kSecret, input.substr(0, handshake::kChallengeBytes), {}); });
}

void as_frames(std::string_view input) {
  std::array<int, 2> ends{};
  ensure(::socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0);
  Connection connection(std::make_unique<SocketStream>(Fd(std::get<0>(ends))), 1);
  write_all(Fd(std::get<1>(ends)).get(), input);
  size_t carried = 0;
  accepts<Error>([&] {
    while (const std::optional<Frame> frame = connection.read()) {
      carried += frame->payload.size();
      accepts<Error>([&] { from_frame(frame->header, frame->payload.text()); });
      accepts<Error>([&] { read_restart_frame(frame->header, frame->payload.text()); });
      accepts<Error>([&] { from_wire<TransferMessage>(frame->payload.text().substr(0, kTransferBytes)); });
      accepts<Error>([&] { list_from_wire<CallDigest>(frame->payload.text()); });
      accepts<Error>([&] { describe_disagreement(list_from_wire<RankCall>(frame->payload.text())); });
    }
  });
  ensure(carried <= input.size());
}

// Both workers say the same, and the monitor draws every conclusion that it can.
void as_report(std::string_view input) {
  Report report;
  if (!accepts<Error>([&] { report = from_wire<Report>(input); })) return;
  ensure(from_wire<Report>(to_wire(report)) == report);
  if (!accepts<Error>([&] { report.validate(2, 4); })) return;
  HangAnalyzer analyzer(RankMap({2, 2}));
  for (const int worker : {0, 1}) analyzer.take(worker, report);
  const Wait wait{.call = report.ranks[0].last.value_or(CallReport{.members = RankSet({0, 1, 2, 3})})};
  analyzer.find_exit(wait);
  analyzer.find_conflict(wait);
  analyzer.start_of(wait);
  ensure(analyzer.explain_timeout(wait, 1s, {}).rank < 4);
  analyzer.explain_delay(wait, 1s, analyzer.running_workers());
}

}  // namespace

void fuzz(std::string_view input) {
  as_handshake(input);
  as_frames(input);
  as_report(input);
}

}  // namespace gradkeel
