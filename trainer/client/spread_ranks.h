// Evens out the ranks of a group over CPUs that they outnumber.
//
// A collective lasts as long as its fullest CPU needs, and the kernel takes tens of milliseconds to move a
// thread whose cache is warm. So the thread that runs a call moves itself if its CPU has more than its
// share. Its affinity is the same afterwards.
#pragma once

#include <optional>
#include <span>

namespace gradkeel::client {

// Where the rank at position `own` should go, if anywhere. `of_ranks` has the CPU that each is on. All ranks
// work out the same moves.
std::optional<int> emptier_cpu(std::span<const int> of_ranks, size_t own, std::span<const int> allowed);

// These act on the calling thread. It stays where it is if the kernel refuses.
void move_to_cpu(int cpu);
void spread_ranks(std::span<const int> of_ranks, size_t own);

}  // namespace gradkeel::client
