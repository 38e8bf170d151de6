#include "sidecar/backend/cpu/pipeline.h"

#include <algorithm>
#include <list>

namespace gradkeel::cpu {
namespace {

constexpr double kLinkBytesPerSecond = 10e9 / 8;

// A thread can sleep on only one rank's event, so a message that arrives must notify that one. The thread
// that reads the network may do so after the collective has ended, which is why this holds the regions.
class Sleeper {
 public:
  explicit Sleeper(const std::vector<Participant>& local) {
    regions_.reserve(local.size());
    for (const Participant& rank : local) regions_.push_back(rank.region);
  }

  FutexEvent& choose_event(const Participant& rank) {
    event_.store(&rank.region->control().for_sidecar);
    return *event_.load();
  }

  void wake() const {
    if (FutexEvent* event = event_.load()) event->notify();
  }

 private:
  std::vector<std::shared_ptr<Region>> regions_;
  std::atomic<FutexEvent*> event_ = nullptr;
};

class Pipeline {
 public:
  Pipeline(Collective& collective, const Participant& own, int threads, RankDataOf data_of, uint64_t first)
      : collective_(collective),
        own_(own),
        data_of_(data_of),
        most_open_((collective.slots + threads - 1) / threads),
        next_(first),
        sleeper_(std::make_shared<Sleeper>(collective.call.local)),
        wake_([sleeper = sleeper_] { sleeper->wake(); }) {}

  // Steps are taken in ascending order, and only by a thread that has room to start one. So every pod is
  // always at work on the oldest unfinished step, however many threads and slots it has.
  void run() {
    while (true) {
      if (!next_ && open_.size() < most_open_) next_ = collective_.take_step();
      if (open_.empty() && !has_step_to_start()) return;
      collective_.throw_if_failed();
      if (const auto ready = first_ready(); ready != open_.end()) {
        advance(ready);
      } else if (const Participant* late = first_late_rank(); late == nullptr && has_step_to_start()) {
        start_next();
      } else {
        wait(late);
      }
    }
  }

 private:
  struct OpenStep {
    uint64_t number = 0;
    std::unique_ptr<Step> step;
  };
  using OpenSteps = std::list<OpenStep>;

  bool has_step_to_start() const { return next_ && *next_ < collective_.steps; }
  bool has_input(const Participant& rank) const { return data_of_(rank).has_input(rank, *next_); }

  OpenSteps::iterator first_ready() {
    return std::ranges::find_if(open_, [](const OpenStep& each) { return each.step->can_advance(); });
  }

  // Null unless the next step waits for a rank.
  const Participant* first_late_rank() const {
    if (!has_step_to_start()) return nullptr;
    for (const Participant& rank : collective_.call.local) {
      if (!has_input(rank)) return &rank;
    }
    return nullptr;
  }

  void start_next() {
    open_.push_back({*next_, start_step(collective_, *next_, data_of_)});
    next_.reset();
    advance(std::prev(open_.end()));
  }

  void advance(OpenSteps::iterator open) {
    if (!open->step->advance(wake_)) return;
    const uint64_t finished = open->number;
    open_.erase(open);
    collective_.finish_step(finished, [this](uint64_t step) {
      const bool is_last = collective_.finish_part(collective_.steps);
      for (const Participant& rank : collective_.call.local)
        data_of_(rank).publish_result(rank, step, is_last);
    });
  }

  void wait(const Participant* late) {
    const auto can_go_on = [&] {
      return (late != nullptr && has_input(*late)) || first_ready() != open_.end() ||
             collective_.has_failed();
    };
    // In a long call the other threads have work, and yielding first would only take CPU time from them.
    FutexEvent& event = sleeper_->choose_event(late != nullptr ? *late : own_);
    collective_.steps > kSlots ? event.wait_asleep(can_go_on, kNever) : event.wait(can_go_on, kNever);
  }

  Collective& collective_;
  const Participant& own_;
  const RankDataOf data_of_;
  const size_t most_open_;
  std::optional<uint64_t> next_;  // taken, and not yet started
  const std::shared_ptr<Sleeper> sleeper_;
  const std::function<void()> wake_;
  OpenSteps open_;  // the oldest first
};

}  // namespace

// A step of an all-reduce, which is the longest, takes two one-way trips for each round of its halves.
size_t slots_to_fill_link(Clock::duration round_trip, int pods) {
  const double seconds = std::chrono::duration<double>(round_trip).count() * round_count(pods);
  const auto on_the_link = static_cast<size_t>(seconds * kLinkBytesPerSecond / kSlotBytes);
  return std::min(kSlots + on_the_link / kSlots * kSlots, kMaxSlots);
}

void run_pipeline(Collective& collective, const Participant& own, int threads, RankDataOf data_of) {
  const uint64_t first = collective.take_step();
  if (first < collective.steps) Pipeline(collective, own, threads, data_of, first).run();
}

}  // namespace gradkeel::cpu
