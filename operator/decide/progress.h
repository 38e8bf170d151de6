// When a job's progress goes into its status. decide() calls it last, on its thread.
//
// A job may report many times a second, and every write of its status is stored by the API server and sent to
// all who watch jobs. So two writes for the sake of progress are at least kShortestProgressPause
// apart, but for that of the last report.
#pragma once

#include "operator/decide/decide.h"

namespace gradkeel::control {

inline constexpr Seconds kShortestProgressPause{30};
inline constexpr Seconds kLongestProgressPause{300};

void follow_progress(const Observed& observed, Decision& decision);

}  // namespace gradkeel::control
