// Brings a job's status up to date with its spec, before anything is decided from the two. The controller
// calls this pure function on its reconcile threads.
//
// The CRD allows a job's pods and ranks to be edited only while its stored phase is Suspended. So an edit
// never meets an attempt in progress.
#pragma once

#include "operator/decide/decide.h"

namespace gradkeel::control {

// Notes the job's generation. After an edit, it forgets what was worked out from the old spec, and keeps the
// job's history.
void follow_spec(const Json& job, Observed& observed);

}  // namespace gradkeel::control
