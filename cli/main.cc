#include <iostream>

#include "cli/gpus.h"
#include "cli/plan.h"
#include "cli/run.h"
#include "common/error.h"
#include "common/text.h"

namespace {

constexpr const char* kUsage = R"(gradkeel runs distributed training, with gradients reduced by a sidecar.

Usage: gradkeel COMMAND [OPTIONS]

  run    Run a command or a TrainingJob file on this machine
  plan   Show which rank would own each of a model's tensors, and why
  gpus   List this machine's GPUs, their users and their peer links

See gradkeel COMMAND --help, or gradkeel --version.
)";

}  // namespace

int main(int argc, char** argv) {
  using namespace gradkeel;
  return run_main("gradkeel", [&] {
    const std::string command = argc > 1 ? argv[1] : "";
    if (command == "run") return cli::run({argv + 2, argv + argc});
    if (command == "plan") return cli::plan({argv + 2, argv + argc});
    if (command == "gpus") return cli::gpus({argv + 2, argv + argc});
    if (command == "--help" || command == "-h" || command == "--version") {
      std::cout << (command == "--version" ? "gradkeel " GRADKEEL_VERSION "\n" : kUsage);
      return 0;
    }
    if (!command.empty())
      throw InvalidInput(cat("there is no command \"", command, "\"; see gradkeel --help"));
    std::cerr << kUsage;
    return 2;
  });
}
