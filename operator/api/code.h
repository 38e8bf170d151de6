// spec.code: the Secrets that hold a job's code, and where its pods find that code. `gradkeel submit` writes
// the field, validation checks it and the operator renders it. Pure functions, for any thread.
#pragma once

#include <cstddef>

#include "operator/api/field.h"

namespace gradkeel::api {

inline constexpr size_t kMaxCodeSecrets = 8;
inline constexpr size_t kCodeBytesPerSecret = size_t{1} << 20;  // all that Kubernetes lets one hold
inline constexpr const char* kCodeKey = "part";
inline constexpr const char* kCodeFolder = "/gradkeel/code";

// Only in the pods of a job that has code.
inline constexpr const char* kCodeVolume = "gradkeel-code";
inline constexpr const char* kCodeArchiveVolume = "gradkeel-code-archive";

void check_code(const Field& spec);

}  // namespace gradkeel::api
