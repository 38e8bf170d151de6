// Names the resource limit behind an error of the system. Any thread may call it.
#pragma once

#include <string>

namespace gradkeel {

// Text to append to a message, such as "; the limit on open files (ulimit -n) is 64". It is empty if that
// value of errno has nothing to do with a limit that this process has. errno_text() ends with it.
std::string limit_behind(int error);

}  // namespace gradkeel
