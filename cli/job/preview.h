// What a cluster would make of a job, worked out without one, for `gradkeel validate` and `render` on the
// main thread. It uses the operator's own rendering. What only a cluster knows, such as a UID, gets a
// placeholder.
#pragma once

#include <functional>
#include <string>

#include "cli/job/installation.h"
#include "cli/job/job_file.h"
#include "operator/render/render.h"

namespace gradkeel {
class Flags;
}

namespace gradkeel::cli {

struct Preview {
  // With the chart's default values.
  Preview();

  void add_cluster_flags(Flags& flags);
  void add_sidecar_flags(Flags& flags);
  // Checks the parsed flags, and reads the values or the release that they name. Any other flag wins over
  // those.
  void use_flags(const Flags& flags);

  // Gives the job the chart's defaults. Adds what would stop it on a cluster to its problems, and what would
  // do nothing there to its warnings.
  void check(WrittenJob& written) const;

  // Hands over the job's objects in the order in which the operator creates them. It must have passed
  // check().
  void render(const WrittenJob& written, const std::function<void(const Json&)>& take) const;

  std::string name_space;  // of a job that has none
  Installation chart;

 private:
  void check_pods(WrittenJob& written) const;

  std::vector<std::string> values_files_;
  std::string release_;
  std::string kubeconfig_;
  std::string context_;
  bool has_sidecar_flags_ = false;
};

}  // namespace gradkeel::cli
