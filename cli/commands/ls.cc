// `gradkeel ls`: the user's recorded runs, and the TrainingJobs of their namespace.
#include <algorithm>
#include <iostream>
#include <nlohmann/json.hpp>
#include <set>

#include "cli/cluster/job_list.h"
#include "cli/commands/commands.h"
#include "cli/commands/output.h"
#include "cli/commands/run_lookup.h"
#include "cli/records/summary.h"
#include "cli/top/job_metrics.h"
#include "common/error/error.h"
#include "common/flags/flags.h"
#include "common/text/runs.h"
#include "common/text/table.h"
#include "common/text/text.h"
#include "common/text/unicode.h"

namespace gradkeel::cli {
namespace {

constexpr const char* kLsExamples = R"(Examples:
  gradkeel ls              your runs, and the TrainingJobs in your namespace if you have a cluster
  gradkeel ls train-3      all that is recorded of one run
  gradkeel ls -n team      only the TrainingJobs of that namespace
  gradkeel ls -o json | jq -r '.runs[] | select(.state == "Failed") | .name')";

constexpr size_t kWidestCommand = 60;

struct Listing {
  std::vector<records::StoredRun> runs;  // oldest first
  std::vector<std::string> damaged;      // a message for each
  std::vector<cluster::JobSummary> jobs;
};

void add_recorded_runs(Listing& listing) {
  records::fs::path store;
  try {
    store = records::store_folder();
  } catch (const Error& error) {
    return warn({cat("runs are left out: ", error.what())});
  }
  for (const std::string& name : records::run_names(store)) {
    try {
      if (std::optional<records::StoredRun> run = records::read_run(store, name))
        listing.runs.push_back(*std::move(run));
    } catch (const InvalidInput& error) {
      listing.damaged.emplace_back(error.what());
    }
  }
  std::ranges::sort(listing.runs, {}, [](const records::StoredRun& run) { return run.whole.started_ms; });
}

Listing list_everything(const cluster::Options& options) {
  if (options.any()) return {.jobs = cluster::list_jobs(options)};
  Listing listing;
  add_recorded_runs(listing);
  try {
    if (cluster::is_configured(options)) listing.jobs = cluster::list_jobs(options);
  } catch (const Error& error) {
    warn({cat("TrainingJobs are left out: ", error.what())});
  }
  return listing;
}

Listing list_one(const std::string& name, const cluster::Options& options) {
  Listing listing;
  if (std::optional<records::StoredRun> run = find_recorded_run(name, options)) {
    listing.runs.push_back(*std::move(run));
    return listing;
  }
  try_on_cluster(name, options, [&] {
    listing.jobs = cluster::list_jobs(options);
    std::erase_if(listing.jobs, [&](const cluster::JobSummary& job) { return job.name != name; });
    if (listing.jobs.empty()) throw InvalidInput(cat("the namespace has no TrainingJob ", name));
  });
  return listing;
}

int64_t epoch_ms(const std::optional<std::chrono::system_clock::time_point>& time) {
  return time ? time->time_since_epoch() / 1ms : 0;
}

std::string short_command(const std::vector<std::string>& command) {
  const std::string whole = records::describe_command(command);
  const bool fits = valid_utf8_prefix(whole, kWidestCommand).size() == whole.size();
  return fits ? whole : cat(valid_utf8_prefix(whole, kWidestCommand - 3), "...");
}

// Their indices, where those are of one machine.
std::string gpu_cell(const records::StoredRun& run) {
  if (run.whole.gpus.empty()) return "-";
  if (run.workers.size() > 1) return cat(run.whole.gpus.size(), " in all");
  std::set<int> indices;
  for (const auto& [rank, gpu] : run.whole.gpus) indices.insert(gpu.index);
  return write_runs({indices.begin(), indices.end()});
}

Row row_of_run(const records::StoredRun& run, int64_t now) {
  const records::RunRecord& whole = run.whole;
  const std::vector<std::string> hosts = split(whole.host, ',');
  const bool has_code = whole.state == records::RunState::kFailed && whole.exit_code;
  return {run.name,
          hosts.size() > 1 ? cat(hosts.front(), " +", hosts.size() - 1) : whole.host,
          cat(name_of(whole.state), has_code ? cat(" (", *whole.exit_code, ')') : ""),
          records::describe_duration(now - whole.started_ms),
          records::describe_duration(duration_ms(whole, now)),
          cat(whole.ranks.world_size()),
          gpu_cell(run),
          cat(whole.attempt),
          short_command(whole.command)};
}

Row row_of_job(const cluster::JobSummary& job, int64_t now) {
  const int64_t created = job.created ? epoch_ms(job.created) : now;
  return {job.name,
          "namespace " + job.name_space,
          job.phase,
          records::describe_duration(now - created),
          records::describe_duration((job.finished ? epoch_ms(job.finished) : now) - created),
          cat(job.ranks),
          job.gpus == 0 ? "-" : cat(job.gpus, " in all"),
          cat(job.restarts),
          short_command(job.command)};
}

std::string listing_as_table(const Listing& listing) {
  const int64_t now = records::now_ms();
  std::vector<Row> rows{{"NAME", "WHERE", "STATE", "AGE", "TIME", "RANKS", "GPUS", "RESTARTS", "COMMAND"}};
  for (const records::StoredRun& run : listing.runs) rows.push_back(row_of_run(run, now));
  for (const cluster::JobSummary& job : listing.jobs) rows.push_back(row_of_job(job, now));
  for (Row& row : rows) std::ranges::transform(row, row.begin(), top::one_line);
  return align(rows);
}

std::string listing_as_json(const Listing& listing) {
  Json runs = Json::array();
  for (const records::StoredRun& run : listing.runs) {
    runs.push_back(as_json(run.whole));
    runs.back()["name"] = run.name;
  }
  Json jobs = Json::array();
  for (const cluster::JobSummary& job : listing.jobs) {
    jobs.push_back({{"name", job.name},
                    {"namespace", job.name_space},
                    {"state", job.phase},
                    {"message", job.message},
                    {"createdMs", epoch_ms(job.created)},
                    {"endedMs", epoch_ms(job.finished)},
                    {"ranks", job.ranks},
                    {"gpuCount", job.gpus},
                    {"restarts", job.restarts},
                    {"command", job.command}});
  }
  return to_text({{"runs", std::move(runs)}, {"jobs", std::move(jobs)}}) + '\n';
}

}  // namespace

int list_runs(const std::vector<std::string>& arguments) {
  std::string name;
  std::string output = "table";
  cluster::Options options;
  Flags flags("gradkeel ls", "Lists your runs, and TrainingJobs where there is a cluster.", kLsExamples);
  flags.text("NAME", name, "Only this one, and of a run all that is recorded");
  flags.choice("-o,--output", output, {"table", "json"}, "The format (default: table)");
  options.add_to(flags);
  if (!flags.parse(arguments)) return 0;

  const Listing listing = flags.given("NAME") ? list_one(name, options) : list_everything(options);
  if (output == "json") {
    print(listing_as_json(listing));
  } else if (!name.empty() && !listing.runs.empty()) {
    print(describe_run(listing.runs.front().name, listing.runs.front().whole, records::now_ms()));
  } else if (!listing.runs.empty() || !listing.jobs.empty()) {
    print(listing_as_table(listing));
  } else if (listing.damaged.empty()) {
    std::cerr << (options.any() ? "gradkeel: there is no TrainingJob in the namespace\n"
                                : "gradkeel: there are no runs yet; see gradkeel run --help\n");
  }
  for (const std::string& message : listing.damaged) std::cerr << cat("gradkeel: ", message, '\n');
  return listing.damaged.empty() ? 0 : 2;
}

}  // namespace gradkeel::cli
