// Takes the parts that another pod sends over one connection, and puts them in the store.
//
// Each such connection has a thread, which calls this. A part counts only once all its bytes and the sender's
// confirmation have come.
#pragma once

#include "sidecar/snapshot/part_stream.h"

namespace gradkeel::snapshot {

// Returns once the connection has been idle for long, or on a stop. Throws Error if it ends in any other way.
void receive_parts(PartStream& stream, PartStore& store, const std::stop_token& stop);

}  // namespace gradkeel::snapshot
