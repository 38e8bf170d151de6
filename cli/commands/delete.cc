// `gradkeel delete`: stops a TrainingJob and removes it, with its pods, logs and code.
#include <nlohmann/json.hpp>

#include "cli/cluster/submission.h"
#include "cli/commands/commands.h"
#include "cli/commands/output.h"
#include "common/flags/flags.h"
#include "common/text/text.h"

namespace gradkeel::cli {

int delete_job(const std::vector<std::string>& arguments) {
  std::string name;
  cluster::Options cluster;
  Flags flags("gradkeel delete", "Stops a TrainingJob and removes it, with its pods, logs and code.",
              "Examples:\n  gradkeel delete translate -n team");
  flags.required_text("NAME", name, "The TrainingJob");
  cluster.add_to(flags);
  if (!flags.parse(arguments)) return 0;

  const cluster::Connection connection(cluster);
  cluster::delete_job(connection, connection.get_job(name));
  print(cat("deleted ", name, " in namespace ", connection.name_space(), '\n'));
  return 0;
}

}  // namespace gradkeel::cli
