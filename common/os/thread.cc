#include "common/os/thread.h"

#include "common/text/text.h"

namespace gradkeel {

ThreadError::ThreadError(std::string_view purpose, const std::system_error& error)
    : Error(cat("cannot start a thread ", purpose, ": ", error.code().message(),
                ". Raise the limit on processes (ulimit -u, or the container's on PIDs) or on address space "
                "(ulimit -v)")) {}

}  // namespace gradkeel
