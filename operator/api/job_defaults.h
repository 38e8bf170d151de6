// The chart's jobDefaults: part of a spec, which a job gets where it sets nothing of its own. The job's
// stored spec is never changed. Its status keeps a record of the defaults as they were when it arrived, so
// that a later change of the chart does not reach it. Pure functions, for the operator and the CLI, on any
// thread.
#pragma once

#include "common/yaml/json.h"

namespace gradkeel::api {

// Throws InvalidInput, naming `source`, unless they are a mapping without the fields that only a job may set.
void check_job_defaults(const Json& defaults, std::string_view source);

// What status.defaults should be. Null for a job that has none: one that arrived when the chart had none.
Json record_of_defaults(const Json& job, const Json& charts_defaults);

// The job with the defaults of `record` in its spec.
Json with_defaults(Json job, const Json& record);

}  // namespace gradkeel::api
