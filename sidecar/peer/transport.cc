#include "sidecar/peer/transport.h"

#include <array>

#include "common/ipc/futex_event.h"
#include "common/text/text.h"

namespace gradkeel {
namespace {

constexpr auto kTimeToExplain = 500ms;
constexpr auto kDrainTimeout = 10s;
constexpr auto kDrainTimeoutAfterFailure = 2s;

}  // namespace

Transport::Transport(Membership membership, Fd listener, AttemptFailure& failure, Handlers handlers)
    : membership_(std::move(membership)),
      failure_(failure),
      handlers_(std::move(handlers)),
      mailbox_([this](int worker, uint64_t group) { return has_failed(group) || pool_.has_gone(worker); }),
      on_failure_(failure.token(),
                  [this] {
                    broadcaster_.announce(FailMessage{failure_.cause()});
                    mailbox_.abandon_lost();
                  }),
      pool_(membership_, std::move(listener), pool_handlers()) {
  pool_.start();
}

Transport::~Transport() { close(); }

ConnectionPool::Handlers Transport::pool_handlers() {
  const auto on_lost = [this](int worker, const std::string& why) {
    stop_job(Cause::now(Cause::Kind::kWorkerLost,
                        cat("lost the sidecar of ", membership_.ranks.describe(worker), ": ", why), -1,
                        worker));
  };
  const auto on_error = [this](const std::string& what) {
    failure_.set(cat("the sidecar of ", membership_.ranks.describe(membership_.worker), " failed: ", what));
  };
  const auto on_mismatch = [this](int worker, const std::string& host, const Refused& refusal) {
    if (refusal.result != handshake::Result::kOtherLinks)
      return handlers_.on_mismatch && handlers_.on_mismatch(worker, host, refusal);
    failure_.set(
        cat("cannot work with worker ", worker, ": ", refusal.what(), "; give every worker the same"));
    return true;
  };
  const auto find_reader = [this](const Connection& source, const FrameHeader& header) {
    const bool is_wanted = header.kind == FrameKind::kTagged && !has_failed(header.tag.group);
    return is_wanted ? mailbox_.claim(source.worker(), header) : nullptr;
  };
  return {.on_opened = [this](const std::shared_ptr<Connection>& opened) { broadcaster_.add(opened); },
          .find_reader = find_reader,
          .on_frame = [this](const Connection& source, Frame frame) { take(source, std::move(frame)); },
          .on_closed = [this](const Connection& closed) { broadcaster_.remove(&closed); },
          .on_lost = on_lost,
          .on_changed = [this] { mailbox_.abandon_lost(); },
          .on_error = on_error,
          .on_mismatch = on_mismatch};
}

void Transport::connect(int worker, Deadline deadline) {
  pool_.get(worker, deadline, ConnectionPool::OnRefusal::kThrow);
}

void Transport::write(int worker, FrameKind kind, const Tag& tag, std::span<const Bytes> parts,
                      Deadline deadline) {
  if (pool_.get(worker, deadline)->write(kind, tag, parts, deadline, pool_.closing())) return;
  if (Clock::now() < deadline) throw_ended(worker);
  throw Error(cat(membership_.ranks.describe(worker), " has stopped taking data"));
}

// It first waits a little for a failure, whose message can say why the worker has gone and which rank is
// missed.
void Transport::throw_ended(int worker) const {
  if (!pool_.closing().stop_requested()) sleep_for(failure_.token(), kTimeToExplain);
  failure_.throw_if_set();
  throw Error(cat(membership_.ranks.describe(worker), " has ended while others need it"));
}

void Transport::send(int worker, const Tag& tag, std::span<const Bytes> parts, Deadline deadline) {
  write(worker, FrameKind::kTagged, tag, parts, deadline);
}

void Transport::send_transfer(int worker, const TransferMessage& message, Bytes data) {
  const std::string head = to_wire(message);
  write(worker, FrameKind::kTransfer, {}, std::array{as_bytes(head), data}, kNever);
}

std::optional<Payload> Transport::receive(int worker, const Tag& tag, Deadline deadline) {
  const auto event = std::make_shared<FutexEvent>();
  const auto receive = std::make_shared<PostedReceive>(worker, tag, std::vector<std::span<std::byte>>(),
                                                       [event] { event->notify(); });
  post(receive);
  const bool was_over = event->wait([&] { return receive->is_over(); }, deadline);
  withdraw(*receive);
  if (receive->has_arrived()) return receive->take_payload();
  if (was_over) throw_lost(*receive);
  return std::nullopt;
}

void Transport::throw_lost(const PostedReceive& receive) const {
  group_failures_.throw_if_failed(receive.tag.group);
  throw_ended(receive.worker);
}

void Transport::stop_job(const Cause& cause) {
  if (stopped_.set(cause.text)) {
    broadcaster_.announce(StopMessage{cause});
    if (handlers_.on_stop) handlers_.on_stop(cause);
  }
  if (cause.kind != Cause::Kind::kInterrupted) failure_.raise(cause);
}

void Transport::fail_group(const GroupFailMessage& message) {
  if (!group_failures_.add(message.group, message.cause)) return;
  broadcaster_.announce(message);
  mailbox_.drop(message.group);
  if (handlers_.on_group_failure) handlers_.on_group_failure(message);
}

void Transport::publish(Report report) {
  broadcaster_.spread({static_cast<uint64_t>(membership_.worker), ++reports_published_, std::move(report)});
}

std::string Transport::host_of(int worker) {
  return pool_.get(worker, Clock::now(), ConnectionPool::OnRefusal::kThrow)->stream().remote().host;
}

void Transport::close() {
  if (!pool_.begin_closing()) return;
  broadcaster_.finish();
  pool_.close(Clock::now() + (failure_.is_set() ? kDrainTimeoutAfterFailure : kDrainTimeout));
}

void Transport::take(const Connection& source, Frame frame) {
  const std::string_view body = frame.payload.text();
  if (frame.header.kind == FrameKind::kTagged) {
    if (!has_failed(frame.header.tag.group))
      mailbox_.put(source.worker(), frame.header.tag, std::move(frame.payload));
  } else if (frame.header.kind == FrameKind::kTransfer) {
    const auto message = from_wire<TransferMessage>(body.substr(0, kTransferBytes));
    if (handlers_.on_transfer) handlers_.on_transfer(message, as_bytes(body.substr(kTransferBytes)));
  } else {
    std::visit([&](auto&& message) { handle(source, message); }, from_frame(frame.header, body));
  }
}

void Transport::handle(const Connection& /*source*/, const FailMessage& message) {
  failure_.raise(message.cause);
}

void Transport::handle(const Connection& /*source*/, const StopMessage& message) { stop_job(message.cause); }

void Transport::handle(const Connection& source, ReportMessage& message) {
  const RankMap& ranks = membership_.ranks;
  if (std::cmp_greater_equal(message.worker, ranks.workers()))
    throw Error("it sent the report of a worker that the job does not have");
  const auto worker = static_cast<int>(message.worker);
  message.report.validate(ranks.ranks_of(worker), ranks.world_size());
  if (broadcaster_.spread(message, &source) && handlers_.on_report)
    handlers_.on_report(worker, std::move(message.report));
}

void Transport::handle(const Connection& /*source*/, const GroupFailMessage& message) {
  if (std::cmp_greater_equal(message.waiting_rank, membership_.ranks.world_size()))
    throw Error("it named a rank that the job does not have");
  fail_group(message);
}

void Transport::handle(const Connection& source, GoodbyeMessage /*empty*/) {
  pool_.note_goodbye(source.worker());
}

}  // namespace gradkeel
