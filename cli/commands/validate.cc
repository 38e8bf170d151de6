// `gradkeel validate`: checks job files as a cluster would, without one.
#include <iostream>
#include <nlohmann/json.hpp>

#include "cli/commands/commands.h"
#include "cli/commands/output.h"
#include "cli/job/preview.h"
#include "common/error/error.h"
#include "common/flags/flags.h"
#include "common/text/printable.h"
#include "common/text/text.h"
#include "common/text/units.h"

namespace gradkeel::cli {
namespace {

constexpr const char* kValidateExamples = R"(Examples:
  gradkeel validate job.yaml
  gradkeel validate jobs/*.yaml --gpu-allocation devicePlugin
  helm template my-jobs | gradkeel validate - -o json)";

Json as_json(const std::vector<Finding>& findings) {
  Json list = Json::array();
  for (const auto& [line, text] : findings) list.push_back({{"line", line}, {"message", text}});
  return list;
}

// The job's ranks when every worker is at its minReplicas.
RankMap smallest_layout(api::TrainingJob job) {
  for (api::Worker& worker : job.workers) worker.replicas = worker.min_replicas.value_or(worker.replicas);
  return Layout(job).ranks;
}

std::string size_in_words(const RankMap& ranks) {
  return cat(counted(ranks.world_size(), "rank"), " in ", counted(ranks.workers(), "pod"));
}

// Problems go to standard error as they are found, whatever the format.
class ValidationReport {
 public:
  explicit ValidationReport(bool json) : json_(json) {}

  void add(const std::string& source, const WrittenJob& job) {
    const Json& metadata = at(*job.object, {"metadata"});
    const std::string name = text_at(metadata, {metadata.contains("name") ? "name" : "generateName"});
    Json entry = {{"file", source},
                  {"name", name},
                  {"valid", job.problems.empty()},
                  {"problems", as_json(job.problems)},
                  {"warnings", as_json(job.warnings)}};
    if (job.problems.empty()) {
      const api::TrainingJob parsed = api::parse_job(job.object);
      const RankMap ranks = Layout(parsed).ranks;
      const RankMap fewest = smallest_layout(parsed);
      entry.update({{"workers", ranks.workers()}, {"worldSize", ranks.world_size()}});
      std::string size = size_in_words(ranks);
      if (fewest.workers() < ranks.workers()) {
        entry.update({{"minWorkers", fewest.workers()}, {"minWorldSize", fewest.world_size()}});
        size = cat("from ", size_in_words(fewest), " to ", size);
      }
      if (!json_) {
        warn(job.warning_lines(source));
        print(printable(cat(source, ": ", name, " is valid: ", size, '\n')));
      }
    } else {
      refuse(job.refusal(source));
    }
    jobs_.push_back(std::move(entry));
  }

  void add_unreadable(const std::string& source, const std::string& why) {
    refuse(why);
    unreadable_.push_back({{"file", source}, {"message", why}});
  }

  int finish() const {
    if (json_) print(to_text({{"valid", valid_}, {"jobs", jobs_}, {"unreadable", unreadable_}}) + '\n');
    return valid_ ? 0 : 2;
  }

 private:
  void refuse(const std::string& why) {
    valid_ = false;
    std::cerr << cat("gradkeel: ", printable(why), '\n');
  }

  const bool json_;
  bool valid_ = true;
  Json jobs_ = Json::array();
  Json unreadable_ = Json::array();
};

}  // namespace

int validate(const std::vector<std::string>& arguments) {
  std::vector<std::string> files;
  std::string output = "text";
  Preview preview;
  Flags flags("gradkeel validate", "Checks TrainingJob files as a cluster would, without one.",
              kValidateExamples);
  flags.files("JOB,-f,--filename", files, "TrainingJob files, or - for standard input");
  preview.add_cluster_flags(flags);
  flags.choice("-o,--output", output, {"text", "json"}, "The format (default: text)");
  if (!flags.parse(arguments)) return 0;
  if (files.empty())
    throw InvalidInput("give a job file, or - for standard input; see gradkeel validate --help");
  preview.use_flags(flags);

  ValidationReport report(output == "json");
  for (const std::string& file : files) {
    const std::string source = source_of(file);
    try {
      for (WrittenJob& job : find_jobs(read_input(file), source)) {
        preview.check(job);
        report.add(source, job);
      }
    } catch (const InvalidInput& error) {
      report.add_unreadable(source, error.what());
    }
  }
  return report.finish();
}

}  // namespace gradkeel::cli
