#include "cli/commands/run_lookup.h"

#include <iostream>
#include <nlohmann/json.hpp>

#include "common/error/error.h"
#include "common/text/spelling.h"
#include "common/text/text.h"

namespace gradkeel::cli {
namespace {

// Without a folder of records there may still be TrainingJobs.
std::optional<records::fs::path> usable_store() try { return records::store_folder(); } catch (const Error&) {
  return std::nullopt;
}

bool is_training_job(const std::string& name) try {
  return cluster::is_configured({}) && cluster::Connection(cluster::Options()).get_job(name).is_object();
} catch (const Error&) {
  return false;
}

}  // namespace

std::optional<records::StoredRun> find_recorded_run(const std::string& name,
                                                    const cluster::Options& options) {
  // A TrainingJob's name may be longer than a run's.
  const std::string problem = records::name_problem(name);
  if (!problem.empty() && (name.size() <= records::kLongestName || name.find('/') != std::string::npos))
    throw InvalidInput(cat("the name \"", name, "\" ", problem, "; gradkeel ls lists the runs"));
  const std::optional<records::fs::path> store = usable_store();
  if (options.any() || !store || !problem.empty()) return std::nullopt;
  if (std::optional<records::StoredRun> run = records::read_run(*store, name)) return run;
  const std::vector<int64_t> numbers = records::run_numbers(*store, name);
  if (numbers.empty()) return std::nullopt;
  std::optional<records::StoredRun> latest = records::read_run(*store, cat(name, '-', numbers.front()));
  if (!latest || (has_ended(latest->whole.state) && is_training_job(name))) return std::nullopt;
  std::cerr << cat("gradkeel: this is run ", latest->name, ", the latest of ", name, '\n');
  return latest;
}

void try_on_cluster(const std::string& name, const cluster::Options& options,
                    const std::function<void()>& use_job) {
  if (options.any()) return use_job();
  const std::optional<records::fs::path> store = usable_store();
  const std::vector<std::string> names = store ? records::run_names(*store) : std::vector<std::string>();
  const std::string no_run =
      cat("you have no run called ", name, "; ", suggestion(name, names, "gradkeel ls lists them"));
  if (!cluster::is_configured(options)) throw InvalidInput(no_run);
  try {
    cluster::Connection(options).get_job(name);
  } catch (const Error& error) {
    throw InvalidInput(cat(no_run, "\nAs for a cluster: ", error.what()));
  }
  use_job();
}

}  // namespace gradkeel::cli
