// The `gradkeel` command: finds the subcommand and runs it.
#include <algorithm>
#include <array>
#include <iostream>

#include "cli/commands/commands.h"
#include "cli/commands/output.h"
#include "common/error/error.h"
#include "common/text/spelling.h"
#include "common/text/table.h"
#include "common/text/text.h"

namespace gradkeel::cli {
namespace {

struct Subcommand {
  std::string_view name;
  int (*main)(const std::vector<std::string>& arguments);
  std::string_view purpose;
};

constexpr auto kSubcommands = std::to_array<Subcommand>({
    {"run", run, "Run a command or a TrainingJob file on this machine"},
    {"submit", submit, "Run a command on a cluster with this folder's code, and follow it"},
    {"wait", wait_for_job, "Wait for a TrainingJob, and exit with its result"},
    {"delete", delete_job, "Stop a TrainingJob and remove it"},
    {"ls", list_runs, "List your runs, and TrainingJobs where there is a cluster"},
    {"logs", logs, "Print or follow the output of a run or a TrainingJob"},
    {"stacks", stacks, "Show every rank's Python stack now, with equal ones merged"},
    {"top", watch_jobs, "Watch each rank's memory and waiting time, here or on a cluster"},
    {"validate", validate, "Check TrainingJob files as a cluster would"},
    {"render", render_objects, "Print the objects that the operator would create for a job"},
    {"plan", plan, "Show whether training a model fits, and which rank would own what"},
    {"gpus", gpus, "List this machine's GPUs, their users and their peer links"},
    {"bench", bench, "Time collectives on this machine, beside Gloo and Open MPI"},
});

std::string usage() {
  std::vector<Row> rows;
  rows.reserve(kSubcommands.size());
  for (const Subcommand& each : kSubcommands) rows.push_back({cat("  ", each.name), cat(each.purpose)});
  return cat(R"(gradkeel runs distributed training, with gradients reduced by a sidecar.

Usage: gradkeel COMMAND [OPTIONS]

)",
             align(rows), R"(
Examples:
  gradkeel run --gpus 2,3 -- python train.py
  gradkeel validate job.yaml

See gradkeel COMMAND --help, or gradkeel --version.
)");
}

int dispatch(const std::vector<std::string>& words) {
  if (words.empty()) {
    std::cerr << usage();
    return 2;
  }
  const std::string& command = words[0];
  const bool asks_for_help = command == "help" || command == "--help" || command == "-h";
  if (command == "help" && words.size() > 1) return dispatch({words[1], "--help"});
  if (asks_for_help || command == "version" || command == "--version") {
    print(asks_for_help ? usage() : "gradkeel " GRADKEEL_VERSION "\n");
    return 0;
  }
  std::vector<std::string> names;
  for (const Subcommand& each : kSubcommands) {
    if (each.name == command) return each.main({words.begin() + 1, words.end()});
    names.emplace_back(each.name);
  }
  throw InvalidInput(
      cat("there is no command \"", command, "\"; ", suggestion(command, names, "see gradkeel --help")));
}

}  // namespace
}  // namespace gradkeel::cli

int main(int argc, char** argv) {
  return gradkeel::run_main("gradkeel", [&] { return gradkeel::cli::dispatch({argv + 1, argv + argc}); });
}
