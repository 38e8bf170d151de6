// `gradkeel logs`: the output of a recorded run or of a TrainingJob.
#include "cli/cluster/logs.h"

#include <algorithm>
#include <iostream>
#include <thread>

#include "cli/commands/commands.h"
#include "cli/commands/output.h"
#include "cli/commands/run_lookup.h"
#include "cli/records/log_reader.h"
#include "cli/records/log_writer.h"
#include "common/error/error.h"
#include "common/flags/flags.h"
#include "common/text/text.h"
#include "trainer/launcher/child_observer.h"

namespace gradkeel::cli {
namespace {

constexpr const char* kLogsExamples = R"(Examples:
  gradkeel logs train-3                       all ranks' output in the latest attempt
  gradkeel logs train-3 --rank 1 --attempt 0  one rank's, before the first restart
  gradkeel logs train-3 -f                    and what follows, until the run ends
  gradkeel logs translate -n team             a TrainingJob's)";

constexpr auto kFollowPeriod = 250ms;
constexpr size_t kPrintBytes = 65536;

void note(const std::string& text) { std::cerr << cat("gradkeel: ", text, '\n'); }

// The process whose output has that rank's. Empty for all.
std::string process_of_rank(const records::StoredRun& run, int rank) {
  if (rank < 0) return "";
  const RankMap& ranks = run.whole.ranks;
  if (rank >= ranks.world_size()) {
    throw InvalidInput(
        cat("--rank: run ", run.name, " has ",
            ranks.world_size() == 1 ? "only rank 0" : cat("ranks 0 to ", ranks.world_size() - 1), ", not ",
            rank));
  }
  const int worker = ranks.worker_of(rank);
  const auto has_it = [&](const records::RunRecord& each) {
    return each.worker < 0 || each.worker == worker;
  };
  if (std::ranges::none_of(run.workers, has_it)) {
    throw InvalidInput(cat("--rank: rank ", rank, " belongs to worker ", worker,
                           ", which has no record here; ",
                           "it has not started, or its machine does not share this folder"));
  }
  if (!run.whole.per_pod) return cat("rank ", rank);
  if (ranks.ranks_of(worker) > 1)
    note(cat("under perPod the ranks share their output, so this is that of ", ranks.describe(worker)));
  return cat("worker ", worker);
}

void check_attempt(const records::StoredRun& run, int attempt) {
  const int latest = run.whole.attempt;
  if (attempt > latest) {
    throw InvalidInput(cat("--attempt: run ", run.name, " has ",
                           latest == 0 ? "only attempt 0" : cat("attempts 0 to ", latest), ", not ",
                           attempt));
  }
  const auto has_it = [&](const records::fs::path& worker) {
    std::error_code ignored;
    return records::fs::exists(records::attempt_folder(worker, attempt), ignored);
  };
  if (attempt < latest && std::ranges::none_of(run.folders, has_it)) {
    throw InvalidInput(cat("--attempt: the output of attempt ", attempt,
                           " is not kept; a record has room only for the first attempt and the latest ones"));
  }
}

// False once the reader has gone.
bool print_new_lines(records::LogReader& reader, const records::StoredRun& run, bool with_prefixes) {
  std::string text;
  const auto on_line = [&](const std::string& process, const records::LogLine& line) {
    if ((line.follows_gap || text.size() >= kPrintBytes) && !print(std::exchange(text, {}))) return false;
    if (line.follows_gap)
      note(cat("output of ", process, " is left out here, since a record's size is limited"));
    if (with_prefixes) text += process == kLauncherName ? cat(process, ": ") : cat('[', process, "] ");
    text.append(line.text) += '\n';
    return true;
  };
  try {
    return reader.read(run.folders, on_line) && print(text);
  } catch (const InvalidInput&) {
    print(text);  // all that came before the damage
    throw;
  }
}

// The record is read before the output, so an attempt that it shows as over is printed to its end.
void print_run(records::StoredRun run, const cluster::LogRequest& request) {
  const std::string process = process_of_rank(run, request.rank);
  int attempt = request.attempt < 0 ? run.whole.attempt : request.attempt;
  check_attempt(run, attempt);
  if (request.attempt < 0 && attempt > 0)
    note(cat("this is attempt ", attempt, "; --attempt shows an earlier one"));
  records::LogReader reader(attempt, process);
  while (print_new_lines(reader, run, process.empty())) {
    const auto is_past_it = [&](const records::RunRecord& worker) {
      return worker.attempt > attempt || records::has_ended(worker.state);
    };
    const bool is_over = std::ranges::all_of(run.workers, is_past_it);
    if (!request.follow || (is_over && (request.attempt >= 0 || attempt == run.whole.attempt))) {
      if (!run.whole.output_error.empty()) warn({"the record is incomplete: " + run.whole.output_error});
      return;
    }
    if (is_over) {
      reader = records::LogReader(++attempt, process);
      continue;
    }
    std::this_thread::sleep_for(kFollowPeriod);
    std::optional<records::StoredRun> now = records::read_run(records::store_folder(), run.name);
    if (!now) throw Error(cat("the record of run ", run.name, " has been removed"));
    run = *std::move(now);
  }
}

}  // namespace

int logs(const std::vector<std::string>& arguments) {
  cluster::LogRequest request;
  cluster::Options options;
  Flags flags("gradkeel logs", "Prints the output of a run or a TrainingJob.", kLogsExamples);
  flags.required_text("NAME", request.name, "A run, or else a TrainingJob, as gradkeel ls lists them");
  flags.number("--rank", request.rank, 0, INT32_MAX, "Only this rank's, without prefixes");
  flags.number("--attempt", request.attempt, 0, INT32_MAX,
               "Of this attempt, counted from 0 (default: the latest)");
  flags.toggle("-f,--follow", request.follow, "Go on printing until it ends");
  options.add_to(flags);
  if (!flags.parse(arguments)) return 0;

  if (std::optional<records::StoredRun> run = find_recorded_run(request.name, options)) {
    print_run(*std::move(run), request);
  } else {
    try_on_cluster(request.name, options, [&] { cluster::print_logs(options, request, print); });
  }
  return 0;
}

}  // namespace gradkeel::cli
