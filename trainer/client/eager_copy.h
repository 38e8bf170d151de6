// The data path of a small collective within a pod. Each rank copies its input into the group's memory before
// it announces its call. Once the calls agree, it makes its whole result from those copies, and is done. So
// the ranks wait for each other only once.
//
// The thread that runs the call uses these, and neither waits. In an all-reduce every rank makes the same sum
// in the same order, which gives the same bits.
#pragma once

#include "trainer/client/pod_call.h"

namespace gradkeel::client {

// False, with nothing copied, if the call is too large for this path.
bool stage_eagerly(const PodCall& call);

void finish_eagerly(const PodCall& call);

}  // namespace gradkeel::client
