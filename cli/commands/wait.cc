// `gradkeel wait`: waits for a TrainingJob to finish, and exits with its result.
#include <nlohmann/json.hpp>

#include "cli/commands/commands.h"
#include "cli/commands/job_result.h"
#include "common/error/error.h"
#include "common/flags/flags.h"

namespace gradkeel::cli {
namespace {

constexpr const char* kWaitExamples = R"(Examples:
  gradkeel wait translate && ./evaluate    go on only if the job succeeds
  gradkeel wait --logs translate           follow it as gradkeel submit does
  gradkeel wait translate --timeout 0 -o json    its state now)";

}  // namespace

int wait_for_job(const std::vector<std::string>& arguments) {
  std::string name;
  cluster::Options cluster;
  WaitOptions options;
  int seconds = -1;
  std::string output = "text";
  Flags flags("gradkeel wait", "Waits for a TrainingJob to finish, and exits with its result.",
              kWaitExamples);
  flags.required_text("NAME", name, "The TrainingJob");
  flags.toggle("--logs", options.with_logs, "Print the ranks' output too, from its start");
  flags.number("--timeout", seconds, 0, INT32_MAX, "Seconds after which to give up, with exit code 124");
  flags.choice("-o,--output", output, {"text", "json"}, "The format (default: text); json prints the result");
  cluster.add_to(flags);
  if (!flags.parse(arguments)) return 0;
  options.as_json = output == "json";
  if (options.as_json && options.with_logs)
    throw InvalidInput("--logs and -o json both write to standard output; give just one");
  options.deadline = deadline_after(std::chrono::seconds(seconds));

  const cluster::Connection connection(cluster);
  return wait_for_result(cluster, connection, connection.get_job(name), options);
}

}  // namespace gradkeel::cli
