// Keeps many steps of a collective in host memory under way, so that neither the network nor the CPU waits.
//
// Each of the dispatcher threads that work on the collective runs one pipeline. A step stays with the thread
// that took it, which turns to another whenever that one waits for a message or for a rank.
#pragma once

#include "sidecar/backend/cpu/step.h"

namespace gradkeel::cpu {

// How many slots a call takes turns in, which is also how many of its steps may be under way in a pod. They
// are enough for 10 Gbit/s, as far as kMaxSlots allows. More than needed would only crowd the CPU's caches.
size_t slots_to_fill_link(Clock::duration round_trip, int pods);

// Returns once all steps have been taken, and this thread's have finished. `own` is the thread's rank, and
// `threads` how many call this. Throws Error or GroupError after a failure, and then writes nothing more.
void run_pipeline(Collective& collective, const Participant& own, int threads, RankDataOf data_of);

}  // namespace gradkeel::cpu
