// Gets the Python stacks of ranks that cannot tell their sidecar: they have not connected to it, or native
// code holds the GIL. The Supervisor calls it, on its thread, when a sidecar asks.
//
// gradkeel/_startup/sitecustomize.py has Python's faulthandler answer SIGURG, by writing the main thread's
// stack to a pipe that the process keeps at a fixed descriptor. Only a process that has that pipe gets the
// signal, which by default does nothing.
#pragma once

#include <sys/types.h>

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace gradkeel {

// For each of `ranks`, the stack of the first of `processes` that has that RANK and that pipe, or no text. It
// blocks until all have answered, for less than a second.
std::map<int, std::string> signal_for_stacks(const std::vector<int>& ranks,
                                             const std::vector<pid_t>& processes);

// The innermost frames of what faulthandler wrote, in the order and the words of a traceback.
std::string as_traceback(std::string_view dump);

}  // namespace gradkeel
