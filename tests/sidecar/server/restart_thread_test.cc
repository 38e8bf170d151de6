// Sidecars that restart in place, over real sockets. The test plays their launchers and the operator.
#include "sidecar/server/restart_thread.h"

#include <filesystem>
#include <fstream>

#include "sidecar/snapshot/test_client.h"
#include "support/errors.h"
#include "support/eventually.h"
#include "support/job_in_process.h"
#include "support/relay.h"

namespace gradkeel {
namespace {

class InPlacePod {
 public:
  explicit InPlacePod(
      const std::string& name, const std::string& secret = "secret", LinkSettings links = {},
      const std::function<void(const std::string&)>& on_fatal_error = [](const std::string& what) {
        ADD_FAILURE() << what;
      }) {
    Fd listener = listen_tcp({kLoopback});
    member = {name, kLoopback, local_address(listener.get()).port, 1};
    const ServerConfig config{.membership = {.job_id = "job-id", .secret = secret, .links = links},
                              .socket_path = socket_,
                              .restarts_in_place = true};
    server_.emplace(config, Fd(), backend_, metrics_);
    snapshots_.emplace(snapshot::Config{socket_ + snapshot::kSocketSuffix, "job-id", secret, links},
                       metrics_.snapshots());
    thread_.emplace(
        RestartThread::Config{.member = name,
                              .members_file = members_file_,
                              .policy = {.backoff_limit = 9, .first_delay = 0s, .is_replaceable = true},
                              .on_fatal_error = on_fatal_error},
        config, std::move(listener), *server_, *snapshots_, metrics_, status);
    launcher = join_sidecar(restart_socket_path(socket_), {}).channel;
    report({});
  }

  void write_members_file(const std::string& text) const {
    std::ofstream(members_file_ + ".new") << text;
    std::filesystem::rename(members_file_ + ".new", members_file_);
  }

  void report(const AttemptResult& result) const { send_launcher_message(launcher.value(), result); }

  template <typename T>
  T next() const {
    return std::get<T>(read_launcher_message(launcher.value().receive().value()));
  }

  // The cause for which the sidecar has its ranks stopped.
  Cause await_stop() const {
    const Channel channel = join_sidecar(socket_, {}).channel;
    while (true) {
      const Message message = channel.receive().value();
      if (message.type == MessageType::kStop) return Cause::parse(message.body);
    }
  }

  TestRank connect(int rank) const { return {socket_, rank}; }

  // The thread answers in a later turn of its loop than any that has begun.
  void await_next_turn() const { join_sidecar(restart_socket_path(socket_), {}); }

  snapshot::TestClient snapshots() const { return snapshot::TestClient(socket_ + snapshot::kSocketSuffix); }

  Member member;
  RestartStatusSlot status;

 private:
  TemporaryFolder folder_;
  const std::string socket_ = cat(folder_.path, "/socket");
  const std::string members_file_ = cat(folder_.path, "/members");
  cpu::CpuBackend backend_;
  Metrics metrics_{"job", "node"};
  std::optional<Server> server_;
  std::optional<snapshot::Service> snapshots_;
  std::optional<RestartThread> thread_;

 public:
  std::optional<Channel> launcher;
};

using InPlacePods = std::vector<const InPlacePod*>;

void issue_list(int version, const InPlacePods& pods) {
  MemberList list{.version = version, .master_port = 29500};
  for (const InPlacePod* pod : pods) list.members.push_back(pod->member);
  pods.front()->write_members_file(to_document(list));
}

void expect_attempt(int attempt, const InPlacePods& pods) {
  std::deque<TestRank> ranks;
  std::deque<std::jthread> threads;
  for (int worker = 0; const InPlacePod* pod : pods) {
    const auto start = pod->next<AttemptStart>();
    EXPECT_EQ(std::pair(start.attempt, start.worker), std::pair(attempt, worker));
    threads.emplace_back([&me = ranks.emplace_back(pod->connect(worker++)), size = pods.size()] {
      std::vector<int32_t> values(10, 1);
      EXPECT_EQ(me.world.sum(values), "ok");
      EXPECT_THAT(values, testing::Each(size));
    });
  }
}

TEST(InPlaceSidecars, RestartReplaceTheCoordinatorAndGrow) {
  auto first = std::make_unique<InPlacePod>("a");
  InPlacePod second("b");
  issue_list(1, {first.get(), &second});
  expect_attempt(0, {first.get(), &second});

  const Cause failure = Cause::now(Cause::Kind::kRankFailed, "rank 1 exited", 1, 1);
  second.report({failure});
  EXPECT_EQ(first->await_stop(), failure);
  first->report({failure});
  EXPECT_EQ(first->next<RestartNotice>().cause, failure);
  EXPECT_EQ(second.next<RestartNotice>().failures, 1);
  expect_attempt(1, {first.get(), &second});

  first.reset();
  const Cause loss = second.await_stop();
  EXPECT_EQ(loss.kind, Cause::Kind::kWorkerLost);
  second.report({loss});
  InPlacePod third("c");
  issue_list(2, {&third, &second});
  expect_attempt(2, {&third, &second});

  const InPlacePod fourth("d");
  issue_list(3, {&fourth, &third, &second});
  for (const InPlacePod* pod : InPlacePods{&third, &second}) {
    const Cause change = pod->await_stop();
    EXPECT_EQ(change.kind, Cause::Kind::kInterrupted);
    pod->report({change});
  }
  expect_attempt(3, {&fourth, &third, &second});
  EXPECT_TRUE(eventually([&] { return !third.status.get().status; }));

  for (const InPlacePod* pod : InPlacePods{&fourth, &third, &second}) pod->report({});
  const auto exit = second.next<ExitOrder>();
  EXPECT_EQ(exit.end, JobEnd::kSucceeded);
  EXPECT_EQ(exit.counts, (RestartCounts{1, {{"RankFailed", 1}}}));
  second.await_next_turn();
  EXPECT_TRUE(second.status.get().has_coordinator);
}

// The old coordinator is not in the new list, so it hears of that only from the member who leaves it.
TEST(InPlaceSidecars, TakeAMemberThatFollowsANewCoordinatorForAChangeAndNotALoss) {
  InPlacePod first("a");
  const InPlacePod second("b");
  issue_list(1, {&first, &second});
  for (const InPlacePod* pod : InPlacePods{&first, &second}) pod->next<AttemptStart>();

  const InPlacePod third("c");
  issue_list(2, {&third, &second});
  const auto status = [&] { return first.status.get().status.value(); };
  ASSERT_TRUE(eventually([&] { return status().missing == std::vector<std::string>{"b"}; }));
  EXPECT_EQ(status().stop_cause.value().kind, Cause::Kind::kInterrupted);
  EXPECT_EQ(first.await_stop().kind, Cause::Kind::kInterrupted);
}

TEST(InPlaceSidecars, CopySnapshotsOverThePeerPortAndKeepThemAcrossAttempts) {
  const InPlacePod first("a");
  const InPlacePod second("b");
  issue_list(1, {&first, &second});
  expect_attempt(0, {&first, &second});
  first.snapshots().save({"1", 0}, "", 1);
  EXPECT_EQ(first.snapshots().copy_of({"1", 0}), "done");

  issue_list(2, {&second, &first});
  for (const InPlacePod* pod : InPlacePods{&first, &second}) pod->report({pod->await_stop()});
  expect_attempt(1, {&second, &first});
  EXPECT_EQ(first.snapshots().ask({{"op", "hello"}})["worker"], 1);
  EXPECT_TRUE(second.snapshots().has({"1", 0}));
  first.snapshots().save({"2", 1}, "1", 0);
  EXPECT_EQ(first.snapshots().copy_of({"2", 1}), "done");
  EXPECT_EQ(second.snapshots().parts(), "1/0 copy of 1, 2/1 copy of 1");
}

TEST(InPlaceSidecars, TellTheCoordinatorOfASaveThatWasMadeInThisAttempt) {
  const InPlacePod pod("a");
  issue_list(1, {&pod});
  const auto failures_before_save = [&](int attempt, const std::vector<std::string>& saves,
                                        std::string keep) {
    expect_attempt(attempt, {&pod});
    for (const std::string& save : saves) pod.snapshots().save({save}, std::exchange(keep, save));
    pod.report({Cause::now(Cause::Kind::kRankFailed, "rank 0 exited", 1, 0)});
    return pod.next<RestartNotice>().counts.failures_before_save;
  };
  EXPECT_EQ(failures_before_save(0, {"1"}, ""), 0);
  EXPECT_EQ(failures_before_save(1, {"2"}, "1"), 0);
  EXPECT_EQ(failures_before_save(2, {"3", "4"}, "2"), 2);
  EXPECT_EQ(failures_before_save(3, {}, "4"), 2);
}

TEST(InPlaceSidecars, HideTheListOfMembersOnlyWithTls) {
  for (const Encryption encryption : {Encryption::kNone, Encryption::kTls}) {
    const InPlacePod first("the coordinator's name", "secret", {.encryption = encryption});
    InPlacePod second("b", "secret", {.encryption = encryption});
    Relay relay({kLoopback, second.member.port});
    second.member.port = relay.address().port;
    issue_list(1, {&first, &second});
    expect_attempt(0, {&first, &second});
    EXPECT_EQ(relay.has_seen(first.member.name), encryption == Encryption::kNone);
  }
}

TEST(InPlaceSidecars, BothEndIfOnlyOneEncrypts) {
  Failure at_coordinator;
  Failure at_member;
  const InPlacePod first("a", "secret", {.encryption = Encryption::kTls},
                         [&](const std::string& what) { at_coordinator.set(what); });
  const InPlacePod second("b", "secret", {}, [&](const std::string& what) { at_member.set(what); });
  issue_list(1, {&first, &second});
  ASSERT_TRUE(eventually([&] { return at_coordinator.is_set() && at_member.is_set(); }));
  EXPECT_THAT(error_of([&] { at_coordinator.throw_if_set(); }),
              HasSubstr("has encryption: none where this worker has tls"));
  EXPECT_THAT(error_of([&] { at_member.throw_if_set(); }),
              HasSubstr("has encryption: tls where this worker has none"));
}

TEST(InPlaceSidecars, MissAMemberWithAnotherSecretOrNameOrNoLauncher) {
  InPlacePod first("a");
  const InPlacePod stranger("b", "another secret");
  InPlacePod later_owner("c");
  later_owner.member.name = "earlier owner of the address";
  InPlacePod deserted("d");
  deserted.launcher.reset();
  const InPlacePod good("e");
  first.write_members_file("{\"version\": 9");
  issue_list(1, {&first, &stranger, &later_owner, &deserted, &good});
  const std::vector<std::string> missing{"b", later_owner.member.name, "d"};
  EXPECT_TRUE(
      eventually([&] { return first.status.get().status.value_or(RestartStatus()).missing == missing; }));
  issue_list(2, {&first, &good});
  expect_attempt(0, {&first, &good});
}

TEST(RestartLinks, EndAfterASilenceThatAnyMessageBreaks) {
  const Fd listener = listen_tcp({kLoopback});
  RestartLink own(std::make_unique<SocketStream>(connect_tcp(local_address(listener.get()), kNever)), 2s);
  ASSERT_TRUE(wait_ready(listener.get(), POLLIN, kNever));
  RestartLink other(std::make_unique<SocketStream>(accept_tcp(listener.get())), 2s);
  own.heartbeat();
  own.heartbeat();
  other.heartbeat();
  ASSERT_TRUE(eventually([&] { return own.receive().has_value(); }));
  own.heartbeat();
  own.heartbeat();
  EXPECT_EQ(error_of([&] { own.heartbeat(); }), "it has been silent for 2 s");
}

}  // namespace
}  // namespace gradkeel
