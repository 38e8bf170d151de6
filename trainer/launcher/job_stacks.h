// Asks a sidecar for the stacks of all its job's ranks, for `gradkeel stacks`. In a pod that command runs
// `gradkeel-launcher --stacks`. Only who can reach the sidecar's Unix socket can ask. Any thread may call it.
#pragma once

#include <string>

namespace gradkeel {

// The stacks as text, with equal ones merged. It blocks for some seconds if a rank or a worker does not
// answer. Throws Error if this sidecar does not.
std::string read_job_stacks(const std::string& socket_path);

}  // namespace gradkeel
