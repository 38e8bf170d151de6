// A set of ranks that run collectives together, as one sidecar sees it: which pods they are in, and what a
// backend holds for them, such as NCCL communicators.
//
// The server makes a Group at its first collective, and any thread may then read it. Destroying it frees what
// the backend held. That never waits for another pod, and may be done on any thread.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "common/job/rank_map.h"
#include "common/placement/rules.h"

namespace gradkeel {

// The base of what a backend holds for one group, and frees in its destructor.
class GroupResources {
 public:
  virtual ~GroupResources() = default;
};

// A "position" is a rank's number within the group.
struct Group {
  struct Pod {
    int worker = 0;
    std::vector<int> positions;  // ascending
  };

  // Throws InvalidInput unless the members are distinct ranks of the world, some of them this worker's.
  Group(std::vector<int> world_ranks, const RankMap& ranks, int worker, const placement::Rules& rules = {});

  int size() const { return static_cast<int>(members.size()); }
  const Pod& own_pod() const { return pods[own]; }
  int pod_of(int position) const;

  // The offsets of the pods' blocks, and then the total size, in a buffer that holds `bytes` for every member
  // and is ordered by pod.
  std::vector<size_t> blocks_by_pod(size_t bytes) const;

  // The same offsets, in items, for an all-reduce of `count` items. Each pod finishes the sum of its slice.
  std::vector<size_t> slices_by_pod(size_t count) const;

  // The positions at which the placement lets an all-reduce's sums be made, ascending. Empty if all may.
  std::vector<int> owners;

  std::vector<int> members;  // world ranks, by position
  std::vector<Pod> pods;     // those with members, by worker
  int own = -1;              // this sidecar's index in `pods`

  // For the GPU backend alone. The first caller's `make` returns a std::unique_ptr<T>, which the group then
  // owns. Other callers wait for it.
  template <typename T>
  T& resources(const auto& make) const {
    const std::scoped_lock lock(resources_mutex_);
    if (!resources_) resources_ = make();
    return static_cast<T&>(*resources_);
  }

 private:
  mutable std::mutex resources_mutex_;
  mutable std::unique_ptr<GroupResources> resources_;
};

}  // namespace gradkeel
