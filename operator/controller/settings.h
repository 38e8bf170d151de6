// The chart's values, as main() reads them from its flags. They never change, so any thread may read them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "operator/layout/assignment.h"
#include "operator/render/ports.h"

namespace gradkeel::control {

struct Settings {
  const Json& sidecar_defaults;
  std::optional<GpuAllocation> allocation;  // empty: auto
  std::string name_space;                   // empty: all
  render::PortRange host_ports;
  bool scrape_annotations = false;
  std::vector<std::string> pull_secrets;
  const Json& metrics_peers;         // null: jobs get no NetworkPolicy
  bool sidecar_may_be_older = true;  // than the operator, and so unable to read --config
  const Json& job_defaults;          // for jobs that arrive from now on
  std::string direct_runtime_class;
};

}  // namespace gradkeel::control
