// One collective as a sidecar sees it: its local ranks' calls, the data path of each, and its progress.
//
// The server makes a Collective on a dispatcher thread, once all ranks' calls agree. The executors of the
// local ranks then share it, from any thread: all but its counters is constant.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "common/error/failure.h"
#include "common/ipc/region.h"
#include "common/job/link_settings.h"
#include "sidecar/backend/exchange.h"
#include "sidecar/backend/group.h"

namespace gradkeel {

class Backend;
class Executor;
class GroupFailures;
class Transport;
struct Backends;

// How a rank's data gets to where it is reduced, and back.
enum class DataPath : uint8_t {
  kSlotCopy,  // the rank copies it through the slots of its Region
  kInPlace,   // the sidecar works on it where it lies, in a buffer that the rank shares
  kGpu,       // the rank's stream copies it through a buffer in device memory
};

// One of this pod's ranks in a collective. The call is a checked copy: the rank cannot change it.
struct Participant {
  int rank = 0;
  int position = 0;
  std::shared_ptr<Region> region;
  PostedCall call;
  std::vector<uint64_t> send_bytes;  // all-to-all only, by position
  std::vector<uint64_t> recv_bytes;
  Clock::time_point arrived;

  // The Collective sets these.
  std::shared_ptr<std::byte> shared_data;  // null unless the rank's data is in a shared buffer
  Executor* executor = nullptr;
};

// The calls that this pod's ranks have made for one collective.
struct GroupCall {
  std::shared_ptr<const Group> group;
  uint64_t number = 0;                            // in its messages' tags, beside the group's id
  std::vector<Participant> local;                 // by position
  const GroupFailures* group_failures = nullptr;  // null if groups cannot fail alone
  Compression compression = Compression::kNone;

  const Signature& signature() const { return local.front().call.signature; }

  // For messages with the group's other pods. Those of different steps never mix.
  std::unique_ptr<Exchange> exchange(Transport& transport, uint64_t step) const;
};

// The one place where a data path is chosen. Ranks of one collective can differ only between kSlotCopy and
// kInPlace.
DataPath choose_data_path(const GroupCall& call, const Participant& rank);

class Collective {
 public:
  using OpenExchange = std::function<std::unique_ptr<Exchange>(const GroupCall&, uint64_t step)>;

  // Gives each rank its executor, and has that announce the collective. `on_finished` runs before any rank
  // sees its last result. Throws Error if a rank's data is outside the shared buffer that it names, or if no
  // backend serves its data path.
  Collective(GroupCall agreed, uint64_t largest_part, const Backends& backends, OpenExchange open_exchange,
             const Failure& job_failure, std::function<void(const Collective&)> on_finished);

  // `rank` must be one of the local ranks.
  const Participant& participant(int rank) const;

  // Whether the job has failed, or the group. The second throws GroupError if it is the group alone.
  bool has_failed() const;
  void throw_if_failed() const;

  std::unique_ptr<Exchange> exchange(uint64_t step) const { return open_exchange_(call, step); }

  // Returns 0, 1, 2 and so on, so that each step is taken by exactly one thread.
  uint64_t take_step() { return next_step_.fetch_add(1); }

  // Steps finish in any order. This calls `publish` for each, in order and one at a time, as soon as all
  // before it have finished too.
  void finish_step(uint64_t step, const std::function<void(uint64_t step)>& publish);

  // Counts one of the `parts` into which the executors have cut the work. The last runs `on_finished`, and
  // returns true. Call it before that part's result is handed to a rank.
  bool finish_part(uint64_t parts);

  const GroupCall call;
  const Failure& failure;

  // How the data is cut to fit the slots in host memory.
  const Plan plan;
  const uint64_t steps;
  const size_t slots;

 private:
  size_t choose_slots(const Backend& host, const OpenExchange& open_exchange) const;

  OpenExchange open_exchange_;
  std::function<void(const Collective&)> on_finished_;
  std::atomic<uint64_t> parts_finished_ = 0;
  std::atomic<uint64_t> next_step_ = 0;

  std::mutex publishing_;
  uint64_t steps_published_ = 0;
  std::set<uint64_t> finished_early_;
};

}  // namespace gradkeel
