#include "common/text/text.h"
#include "support/errors.h"
#include "trainer/launcher/console.h"
#include "trainer/launcher/ranks.h"

namespace gradkeel {
namespace {

class ConsoleTest : public testing::Test {
 protected:
  std::string out;
  Console console{[this](int /*fd*/, std::string_view text) { out += text; }};
  Console::Source& a = console.add_source("[a] ", 1, false);
  Console::Source& b = console.add_source("[b] ", 1, false);
};

TEST_F(ConsoleTest, LinesAreNeverTorn) {
  console.feed(a, "one ");
  console.show_prompt();
  console.feed(b, "two\n\nthr");
  console.feed(a, "more\r\n");
  console.end(b);
  EXPECT_EQ(out, "[b] two\n[b] \n[a] one more\n[b] thr\n");
}

TEST_F(ConsoleTest, ABarIsDrawnAsItChanges) {
  console.feed(a, "\r10%");
  EXPECT_EQ(out, "\r[a] 10%");
  console.feed(a, "\r20");
  console.feed(a, "%\n");
  EXPECT_EQ(out, "\r[a] 10%\r[a] 20%\n");
}

TEST_F(ConsoleTest, ABarThatReturnsAfterEachFrameIsDrawnToo) {
  console.feed(a, "1\r");
  console.feed(a, "2\r");
  EXPECT_EQ(out, "[a] 1\r[a] 2");
}

TEST_F(ConsoleTest, ABarGivesWayToOtherLines) {
  console.feed(a, "\r10%");
  console.feed(b, "news\n");
  console.feed(a, "\r20%");
  EXPECT_EQ(out, "\r[a] 10%\n[b] news\n\r[a] 10%\r[a] 20%");
}

TEST_F(ConsoleTest, APromptIsShownOnATerminalAndRestoredWhenInterrupted) {
  Console::Source& terminal = console.add_source("[t] ", 1, true);
  console.feed(terminal, "name? ");
  console.show_prompt();
  console.feed(b, "news\n");
  console.show_prompt();
  EXPECT_EQ(out, "[t] name? \r\033[K[b] news\n[t] name? ");
}

TEST_F(ConsoleTest, AnEndlessLineIsBrokenRatherThanKept) {
  console.feed(a, std::string(3 << 20, 'x'));
  EXPECT_EQ(std::ranges::count(out, '\n'), 2);
}

TEST_F(ConsoleTest, LinesThatAreRedrawnAndAppendedToByTurnsCostLinearOutput) {
  constexpr size_t kDots = 100'000;
  Console::Source& terminal = console.add_source("[t] ", 1, true);
  for (Console::Source* source : {&a, &b}) console.feed(*source, "\r");
  for (size_t dot = 0; dot < kDots; ++dot) {
    for (Console::Source* source : {&a, &b, &terminal}) console.feed(*source, ".");
    console.show_prompt();
    ASSERT_LT(out.size(), 30 * kDots);
  }
  console.end(a);
  EXPECT_TRUE(out.ends_with(cat("[a] ", std::string(kDots, '.'), '\n')));
}

TEST_F(ConsoleTest, ADebuggersPromptIsShownEvenInAPipeAndAheadOfABar) {
  console.feed(b, "(Pdb) ");
  console.feed(a, "\r10%");
  console.show_latest_prompt();
  console.show_latest_prompt();
  EXPECT_EQ(out, "\r[a] 10%\n[b] (Pdb) ");
}

WorkerConfig second_worker() {
  return {.ranks = RankMap({3, 4}), .attempt = 2, .worker = 1, .master = {"m", 99}, .socket_path = "/s"};
}

TEST(Ranks, FindTorchrunsVariables) {
  const auto children =
      rank_processes(second_worker(), {.metrics_port = 7, .prefix = "/p", .run_id = "id", .max_restarts = 5},
                     {{"x"}, {{"PYTHONPATH", "/own"}, {"GRADKEEL_SECRET", "s"}, {"RANK", "9"}}});
  ASSERT_EQ(children.size(), 4);
  EXPECT_EQ(children[1].name, "rank 4");
  EXPECT_EQ(children[1].command.environment,
            (Environment{{"RANK", "4"},
                         {"LOCAL_RANK", "1"},
                         {"WORLD_SIZE", "7"},
                         {"LOCAL_WORLD_SIZE", "4"},
                         {"GROUP_RANK", "1"},
                         {"MASTER_ADDR", "m"},
                         {"MASTER_PORT", "99"},
                         {"OMP_NUM_THREADS", "1"},
                         {"CUDA_VISIBLE_DEVICES", ""},
                         {"GRADKEEL_ATTEMPT", "2"},
                         {"GRADKEEL_SOCKET", "/s"},
                         {"PYTHONUNBUFFERED", "1"},
                         {"GRADKEEL_METRICS_URL", "http://127.0.0.1:7/metrics"},
                         {"GROUP_WORLD_SIZE", "2"},
                         {"ROLE_NAME", "default"},
                         {"ROLE_RANK", "4"},
                         {"ROLE_WORLD_SIZE", "7"},
                         {"TORCHELASTIC_RUN_ID", "id"},
                         {"TORCHELASTIC_RESTART_COUNT", "2"},
                         {"TORCHELASTIC_MAX_RESTARTS", "5"},
                         {"TORCHELASTIC_USE_AGENT_STORE", "False"},
                         {"TORCHELASTIC_ERROR_FILE", "/s.error-1.json"},
                         {"TORCHELASTIC_SIGNALS_TO_HANDLE", "SIGTERM,SIGINT,SIGHUP,SIGQUIT"},
                         {"TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"},
                         {"PYTHONPATH", "/p/python/gradkeel/_startup:/p/python:/own"}}));
}

TEST(Ranks, ThreadsAreLimitedOnlyWhereRanksCompeteAndTheUserHasNotChosen) {
  EXPECT_EQ(
      rank_processes(second_worker(), {}, {{"x"}, {{"OMP_NUM_THREADS", "8"}}})[0].command.environment.at(
          "OMP_NUM_THREADS"),
      "8");
  EXPECT_FALSE(rank_processes({}, {}, {})[0].command.environment.contains("OMP_NUM_THREADS"));
}

TEST(Ranks, PerPodRunsOneCommandWithTorchrunsSettings) {
  WorkerConfig config = second_worker();
  config.per_pod = true;
  const auto children = rank_processes(config, {}, {});
  ASSERT_EQ(children.size(), 1);
  EXPECT_THAT(children[0].command.environment, testing::IsSupersetOf(Environment{{"PET_NNODES", "2"},
                                                                                 {"PET_NPROC_PER_NODE", "4"},
                                                                                 {"PET_NODE_RANK", "1"},
                                                                                 {"PET_MASTER_ADDR", "m"},
                                                                                 {"PET_MASTER_PORT", "99"}}));
  EXPECT_FALSE(children[0].command.environment.contains("RANK"));
  EXPECT_FALSE(children[0].command.environment.contains("TORCHELASTIC_RUN_ID"));
  EXPECT_EQ(children[0].command.environment.at("GRADKEEL_FIRST_RANK"), "3");
}

}  // namespace
}  // namespace gradkeel
