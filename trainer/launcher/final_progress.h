// The last progress of a job that has succeeded. The operator polls only now and then, and the sidecar ends
// with the job, so the last steps reach the job's status through the termination message instead. The
// launcher's main thread calls it, once the ranks have ended.
#pragma once

#include <string>

#include "common/worker/config.h"

namespace gradkeel {

// The end of the termination message. It is empty if this pod's ranks have reported nothing, or if the
// sidecar does not answer within two seconds.
std::string ask_for_final_progress(const WorkerConfig& config);

}  // namespace gradkeel
