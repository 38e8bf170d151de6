// `gradkeel render`: the objects that the operator would create for a job, without a cluster.
#include <nlohmann/json.hpp>

#include "cli/commands/commands.h"
#include "cli/commands/output.h"
#include "cli/job/preview.h"
#include "common/error/error.h"
#include "common/flags/flags.h"
#include "common/text/text.h"

namespace gradkeel::cli {
namespace {

constexpr const char* kRenderExamples = R"(Examples:
  gradkeel render job.yaml
  gradkeel render job.yaml --gpu-allocation devicePlugin -o json
  gradkeel render job.yaml --values values.yaml                      with the chart's jobDefaults
  gradkeel render job.yaml --release gradkeel-system/gradkeel        with those that are installed
  gradkeel render job.yaml | kubectl create --dry-run=server -f -    have a cluster check the pods
  kubectl get tj my-job -o yaml | gradkeel render -                  with the job's true UID and GPUs)";

}  // namespace

int render_objects(const std::vector<std::string>& arguments) {
  std::vector<std::string> files;
  std::string output = "yaml";
  Preview preview;
  Flags flags("gradkeel render",
              "Prints the objects that the operator would create for TrainingJobs, without a cluster.",
              kRenderExamples);
  flags.files("JOB,-f,--filename", files, "TrainingJob files, or - for standard input");
  preview.add_cluster_flags(flags);
  preview.add_sidecar_flags(flags);
  flags.choice("-o,--output", output, {"yaml", "json"}, "The format (default: yaml)");
  if (!flags.parse(arguments)) return 0;
  if (files.empty())
    throw InvalidInput("give a job file, or - for standard input; see gradkeel render --help");
  preview.use_flags(flags);

  // Nothing is printed unless all are valid.
  std::vector<WrittenJob> jobs;
  for (const std::string& file : files) {
    for (WrittenJob& job : find_jobs(read_input(file), source_of(file))) {
      preview.check(job);
      if (!job.problems.empty()) throw InvalidInput(job.refusal(source_of(file)));
      warn(job.warning_lines(source_of(file)));
      jobs.push_back(std::move(job));
    }
  }
  const bool json = output == "json";
  const char* before = json ? "{\"apiVersion\": \"v1\", \"kind\": \"List\", \"items\": [\n" : "";
  for (const WrittenJob& job : jobs) {
    preview.render(job, [&](const Json& object) {
      print(cat(std::exchange(before, json ? ",\n" : "---\n"), json ? to_text(object) : to_yaml(object)));
    });
  }
  if (json) print("\n]}\n");
  return 0;
}

}  // namespace gradkeel::cli
