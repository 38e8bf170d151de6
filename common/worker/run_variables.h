// The variables by which the operator tells a launcher what only the ranks' TORCHELASTIC_* variables need.
//
// They are not in the WorkerConfig, because every job has them, and an older image refuses a setting that it
// does not know. The launcher reads them once, and keeps them from the ranks.
#pragma once

namespace gradkeel {

inline constexpr const char* kRunIdVariable = "GRADKEEL_RUN_ID";
inline constexpr const char* kMaxRestartsVariable = "GRADKEEL_MAX_RESTARTS";

}  // namespace gradkeel
