// The records of runs: their format, their names, their limits and their output.

#include <fstream>

#include "cli/records/log_reader.h"
#include "cli/records/log_writer.h"
#include "cli/records/record_writer.h"
#include "cli/records/summary.h"
#include "common/os/net.h"
#include "common/text/text.h"
#include "support/errors.h"
#include "support/folder.h"

namespace gradkeel::records {
namespace {

using testing::ElementsAre;
using testing::UnorderedElementsAre;

// Later releases must go on reading this.
constexpr std::string_view kFormat1 =
    R"({"attempt":1,"cause":"rank 1 exited with code 3","command":["python","train.py"],"directory":"/mt",)"
    R"("endedMs":1767225723000,"exitCode":3,"figures":[{"lateMs":2900,"peakBytes":1048576,)"
    R"("peakGpuBytes":2097152,"rank":1}],"format":1,"gpus":[{"index":2,"model":"A100","rank":1,)"
    R"("uuid":"GPU-1f"}],"host":"gpu-7","master":"gpu-6:29500","outputBytes":120,"outputError":"",)"
    R"("perPod":false,"pid":4711,"ranksPerWorker":"1x2","slurmStep":"12.0","startedMs":1767225600000,)"
    R"("state":"Failed","worker":1})"
    "\n";

std::string edited(std::string_view from, std::string_view to) {
  return std::string(kFormat1).replace(kFormat1.find(from), from.size(), to);
}

TEST(RunRecord, Format1IsReadAndWrittenAsItWas) {
  EXPECT_EQ(to_document(parse_record(kFormat1)), kFormat1);
  EXPECT_EQ(to_document(parse_record(edited("{", R"({"addedLater":[1],)"))), kFormat1);
}

TEST(RunRecord, DamageIsNamed) {
  const auto error = [](const std::string& text) { return error_of([&] { parse_record(text); }); };
  EXPECT_EQ(error(""), "it is empty");
  EXPECT_EQ(error(std::string(kFormat1.substr(0, 100))), "it is not a JSON object");
  EXPECT_EQ(error(std::string(1 << 20, '[')), "it is not a JSON object");
  EXPECT_THAT(error(edited(R"("format":1)", R"("format":2)")), HasSubstr("a newer gradkeel wrote it"));
  EXPECT_THAT(error(edited(R"("rank":1)", R"("rank":2)")),
              HasSubstr("\"rank\" is not a whole number from 0 to 1"));
  EXPECT_THAT(error(edited(R"("/mt")", "7")), HasSubstr("\"directory\""));
  EXPECT_THAT(error(edited("Failed", "Lost")), HasSubstr("\"state\""));
}

TEST(RunRecord, ARunIsNamedAfterItsScript) {
  EXPECT_EQ(name_stem({"python", "-u", "src/train.py", "other.py"}), "train");
  EXPECT_EQ(name_stem({"python", "-m", "mt.train"}), "mt.train");
  EXPECT_EQ(name_stem({"python", "-m", "torch.distributed.run", "fit.py"}), "fit");
  EXPECT_EQ(name_stem({"/usr/bin/true"}), "true");
  EXPECT_EQ(name_stem({"python", "my script.py"}), "run");
}

TEST(RunSummary, ItHasTheTimeTheRestartsThePeaksAndWhoWasLate) {
  RunRecord record = parse_record(kFormat1);
  EXPECT_EQ(closing_summary("mt", record),
            "gradkeel: run mt: Failed (exit code 3) after 2 min 3 s, with 1 restart\n"
            "gradkeel:   peak memory: 1.0 MiB (rank 1)\n"
            "gradkeel:   peak GPU memory: 2.0 MiB (rank 1)\n"
            "gradkeel:   waited for: rank 1 (2.9 s)\n"
            "gradkeel:   output: gradkeel logs mt\n");
  record.ranks = RankMap({200});
  for (int rank = 0; rank < 200; ++rank) record.figures[rank] = {uint64_t{1024} * (rank + 1), 0, rank * 1000};
  EXPECT_THAT(closing_summary("", record),
              testing::EndsWith("peak memory: from 1.0 KiB (rank 0) to 200.0 KiB (rank 199)\n"
                                "gradkeel:   waited for: rank 199 (3 min 19 s), rank 198 (3 min 18 s), "
                                "rank 197 (3 min 17 s)\n"));
}

class RunStore : public testing::Test {
 protected:
  void add_ended(const std::string& name, int64_t ended_ms, uint64_t bytes) const {
    const RunRecord record{
        .state = RunState::kSucceeded, .ended_ms = ended_ms, .exit_code = 0, .output_bytes = bytes};
    RecordWriter(store, {name}, record).save(record);
  }
  static RunRecord worker(int number, const std::string& master) {
    return {.host = host_name(), .ranks = RankMap({1, 1}), .worker = number, .master = master};
  }

  TemporaryFolder folder;
  fs::path store = folder.path + "/runs";
};

TEST_F(RunStore, TheRunsThatEndedLongestAgoGoFirstAndALiveOneNever) {
  const RecordWriter live(store, {"live"}, {.host = host_name()});
  for (const auto& [name, ended] : {std::pair{"a", 4}, {"b", 1}, {"c", 3}, {"d", 2}})
    add_ended(name, ended, 10);
  remove_old_runs(store, {.runs = 3, .bytes = 1000});
  EXPECT_THAT(entries_of(store), UnorderedElementsAre("live", "a", "c", "d"));
  remove_old_runs(store, {.runs = 3, .bytes = 25});
  EXPECT_THAT(entries_of(store), UnorderedElementsAre("live", "a", "c"));
  remove_old_runs(store, {.runs = 3, .bytes = 1});
  EXPECT_THAT(entries_of(store), UnorderedElementsAre("live", "a"));
}

TEST_F(RunStore, WorkersFindTheirOwnRunAmongOthersOfTheSameScript) {
  const WantedName train{"train", true};
  const RecordWriter a1(store, train, worker(1, "a:1"));
  const RecordWriter b0(store, train, worker(0, "b:1"));
  const RecordWriter a0(store, train, worker(0, "a:1"));
  const RecordWriter again(store, train, worker(0, "a:1"));
  const RecordWriter b1(store, train, worker(1, "b:1"));
  EXPECT_THAT((std::vector{a0.name(), a1.name(), b0.name(), b1.name(), again.name()}),
              ElementsAre("train-1", "train-1", "train-2", "train-2", "train-3"));
  EXPECT_THAT(error_of([&] { return RecordWriter(store, {"train-1"}, worker(1, "a:1")); }),
              HasSubstr("there is already a run called train-1"));
  EXPECT_EQ(entries_of(store).size(), 3U);
}

TEST_F(RunStore, AWorkerOnAnotherMachineLivesUntilItsTimeRunsOut) {
  const auto state_without_lock = [&](const std::string& name, const std::string& host,
                                      std::chrono::seconds left) {
    RecordWriter(store, {name}, {.host = host}).renew(left);
    return read_run(store, name).value().whole.state;
  };
  EXPECT_EQ(state_without_lock("a", "elsewhere", 1h), RunState::kRunning);
  EXPECT_EQ(state_without_lock("b", "elsewhere", -1s), RunState::kKilled);
  EXPECT_EQ(state_without_lock("c", host_name(), 1h), RunState::kKilled);
}

class RunLog : public testing::Test {
 protected:
  std::vector<std::string> read(LogReader& from) const {
    std::vector<std::string> lines;
    from.read({folder.path}, [&](const std::string& process, const LogLine& line) {
      lines.push_back(cat(line.follows_gap ? "... " : "", process, ": ", line.text));
      return true;
    });
    return lines;
  }

  TemporaryFolder folder;
  LogWriter writer{folder.path, {.file_bytes = 100, .earlier_attempts_bytes = 1000, .earlier_attempts = 3}};
  LogReader reader{0, ""};
};

TEST_F(RunLog, LinesComeWholeAndInTheOrderOfTheirTimes) {
  writer.begin_attempt(0);
  writer.write("rank 1", 1, "one\r\n\nth", 1);
  writer.write("rank 0", 1, "two\n", 2);
  writer.write("rank 1", 2, "error\n", 3);
  writer.write("rank 1", 1, "ree\nno end", 4);
  EXPECT_THAT(read(reader),
              ElementsAre("rank 1: one", "rank 1: ", "rank 0: two", "rank 1: error", "rank 1: three"));
  writer.finish(5);
  EXPECT_THAT(read(reader), ElementsAre("rank 1: no end"));
}

TEST_F(RunLog, AProgressBarShowsItsLatestState) {
  writer.begin_attempt(0);
  writer.write("rank 0", 2, "\r1%\r2%", 1);
  writer.flush(2);
  writer.flush(3);
  EXPECT_THAT(read(reader), ElementsAre("rank 0: 2%"));
  writer.write("rank 0", 2, "\r3%\r100%\n", 4);
  LogReader later(0, "rank 0");
  EXPECT_THAT(read(later), ElementsAre("rank 0: 100%"));
}

TEST_F(RunLog, AFloodKeepsItsStartAndItsEndAndSparesOtherRanks) {
  writer.begin_attempt(0);
  writer.write("rank 1", 1, "quiet\n", 2);
  for (int line = 1000; line < 2000; ++line) writer.write("rank 0", 1, cat("ln ", line, '\n'), 1);
  const std::vector<std::string> lines = read(reader);
  ASSERT_EQ(lines.size(), 31U);
  EXPECT_THAT((std::vector{lines[0], lines[9], lines[10], lines[29], lines[30]}),
              ElementsAre("rank 0: ln 1000", "rank 0: ln 1009", "... rank 0: ln 1980", "rank 0: ln 1999",
                          "rank 1: quiet"));
  writer.write("rank 0", 1, std::string(100 * kLongestLogLine, 'x'), 3);
  EXPECT_LT(bytes_under(folder.path), 3 * kLongestLogLine);
}

TEST_F(RunLog, OfManyAttemptsTheFirstAndTheLatestAreKept) {
  for (int attempt = 0; attempt < 12; ++attempt) writer.begin_attempt(attempt);
  EXPECT_THAT(entries_of(folder.path),
              UnorderedElementsAre("attempt-0", "attempt-9", "attempt-10", "attempt-11"));
  writer.write("rank 0", 1, std::string(2000, 'x'), 1);
  writer.begin_attempt(12);
  EXPECT_THAT(entries_of(folder.path), UnorderedElementsAre("attempt-0", "attempt-11", "attempt-12"));
}

}  // namespace
}  // namespace gradkeel::records
