#pragma once

#include <string>

#include "operator/layout/layout.h"
#include "operator/render/names.h"

namespace gradkeel::render {

// A job, and all that follows from it alone.
struct Blueprint {
  explicit Blueprint(api::TrainingJob parsed);

  std::string master_host() const { return names.host(attempt, "0"); }

  api::TrainingJob job;
  Layout layout;
  Names names;
  int attempt = 0;
};

inline constexpr const char* kSecretKey = "secret";

Json service(const Blueprint& blueprint);
Json secret(const Blueprint& blueprint, const std::string& value);

// `sidecar_defaults` holds the chart's fields of the containers that gradkeel adds: image and the like.
Json pod(const Blueprint& blueprint, int worker, const Json& sidecar_defaults);

// A child's name, labels and owner, on top of `metadata`.
Json child_metadata(const Blueprint& blueprint, const std::string& name, Json metadata);

}  // namespace gradkeel::render
