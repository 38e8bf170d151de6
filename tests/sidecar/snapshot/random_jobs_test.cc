// Seeded random jobs against real stores and copies. They save, are killed at any point, lose pods and change
// their size. Throughout, the kept save must stay whole, and each pod's memory within its bound.
#include <random>

#include "sidecar/snapshot/test_pod.h"

namespace gradkeel::snapshot {
namespace {

class RandomJob {
 public:
  explicit RandomJob(int seed) : random_(seed) {
    for (int pod = 0; pod < 3; ++pod) add_pod();
    restart();
  }

  void step() {
    if (one_in(12)) change_pods();
    save();
    check();
  }

  int whole_saves = 0;
  int torn_saves = 0;

 private:
  static constexpr int kRanksInPod = 2;
  static constexpr uint64_t kState = 600000;

  struct Save {
    std::string name;
    int ranks = 0;
    uint64_t bytes = 0;

    TestPart part(int rank) const { return {name, rank, bytes, ranks}; }
  };

  bool one_in(int count) { return random_() % count == 0; }
  int workers() const { return static_cast<int>(pods_.size()); }
  void add_pod() { pods_.push_back(std::make_unique<TestPod>(cat("pod-", ++names_))); }

  void restart() {
    std::vector<TestPod*> pods;
    pods.reserve(pods_.size());
    for (const auto& pod : pods_) pods.push_back(pod.get());
    start_attempt(attempts_++, pods);
    whole_in_attempt_.reset();
  }

  // A pod is lost only while every part of the kept save is in two.
  void change_pods() {
    if (is_kept_twice_ && !one_in(3)) {
      pods_.erase(pods_.begin() + static_cast<int>(random_() % pods_.size()));
      is_kept_twice_ = false;
    }
    if (workers() < 2 || (workers() < 4 && one_in(2))) add_pod();
    std::ranges::shuffle(pods_, random_);
    restart();
  }

  // As in the Python package, no rank begins a save until the last is whole and copied everywhere.
  void save() {
    // While a save is being written to disk, it stays the kept one.
    if (whole_in_attempt_ && !(kept_ && one_in(4))) {
      kept_ = whole_in_attempt_;
      is_kept_twice_ = true;
    }
    if (one_in(10)) state_bytes_ = kState / 2 + random_() % kState;
    const int ranks = workers() * kRanksInPod;
    const Save next{cat("save-", ++names_), ranks, state_bytes_ / ranks};
    largest_part_ = std::max(largest_part_, next.bytes);

    // Each rank comes up twice: first it begins and writes, and then it commits.
    std::vector<int> turns(2 * ranks);
    for (size_t turn = 0; turn < turns.size(); ++turn) turns[turn] = static_cast<int>(turn / 2);
    std::ranges::shuffle(turns, random_);
    const bool is_killed = one_in(4);
    if (is_killed) turns.resize(random_() % (turns.size() + 1));
    std::set<int> begun;
    for (const int rank : turns) {
      const int worker = rank / kRanksInPod;
      if (TestClient& client = pods_[worker]->client; begun.insert(rank).second) {
        client.write(next.part(rank), kept_ ? kept_->name : "");
      } else {
        client.succeed(next.part(rank).request("commit", {{"partner", (worker + 1) % workers()}}));
      }
    }
    saves_[next.name] = next;
    ++(is_killed ? torn_saves : whole_saves);
    if (is_killed) return restart();
    for (int rank = 0; rank < ranks; ++rank)
      ASSERT_EQ(pods_[rank / kRanksInPod]->client.copy_of(next.part(rank)), "done");
    whole_in_attempt_ = next;
  }

  void check() {
    std::set<int> kept_ranks;
    for (const auto& pod : pods_) {
      const auto listed = pod->client.succeed({{"op", "list"}});
      for (const auto& label : listed.at("parts")) {
        const TestPart part = saves_.at(label.at("save")).part(label.at("rank"));
        ASSERT_TRUE(pod->client.has(part)) << part.save << '/' << part.rank << " counts, and has changed";
        if (kept_ && part.save == kept_->name) kept_ranks.insert(part.rank);
      }
      // Two for each of its own ranks, and two for each of its partner's.
      ASSERT_LE(pod->client.held(), 4 * kRanksInPod * capacity_for(largest_part_));
    }
    ASSERT_EQ(kept_ranks.size(), kept_ ? kept_->ranks : 0);
  }

  std::mt19937 random_;
  std::vector<std::unique_ptr<TestPod>> pods_;
  std::map<std::string, Save> saves_;
  std::optional<Save> kept_;
  std::optional<Save> whole_in_attempt_;  // the latest
  bool is_kept_twice_ = false;
  uint64_t state_bytes_ = kState;
  uint64_t largest_part_ = 0;
  int attempts_ = 0;
  int names_ = 0;
};

TEST(RandomSnapshotJobs, NeverLoseOrChangeTheKeptSaveAndStayWithinTheirMemory) {
  int whole = 0;
  int torn = 0;
  for (int seed = 0; seed < 6; ++seed) {
    RandomJob job(seed);
    for (int step = 0; step < 50; ++step)
      ASSERT_NO_FATAL_FAILURE(job.step()) << "seed " << seed << ", step " << step;
    whole += job.whole_saves;
    torn += job.torn_saves;
  }
  EXPECT_GT(whole, 100);
  EXPECT_GT(torn, 30);
}

// The same for the table alone, which is quick enough for many more cases, and whose buffers can be counted.
TEST(RandomSnapshotJobs, NeverHaveMoreThanTwoBuffersForARankOrItsCopy) {
  for (int seed = 0; seed < 100; ++seed) {
    std::mt19937 random(seed);
    PartTable table;
    std::vector<int> ranks{0, 1, 2, 3, 4, 5};  // the first two are here, and the next two's copies come here
    int world = 6;
    std::string keep;
    std::map<int, uint64_t> kept_uses;
    for (int save = 0; save < 60; ++save) {
      SCOPED_TRACE(cat("seed ", seed, ", save ", save));
      std::vector<int> places{0, 1, 2, 3};
      std::ranges::shuffle(places, random);
      const bool is_killed = random() % 3 == 0;
      if (is_killed) places.resize(random() % 5);
      std::map<int, uint64_t> uses;
      for (const int place : places) {
        const uint64_t bytes = random() % 8 == 0 ? random() % (64 * kMiB) : 10 * kMiB;
        Slot& slot = table.begin({{"model", cat(save), ranks[place]}, save, world, bytes},
                                 place < 2 ? Role::kOwn : Role::kCopy, keep);
        ASSERT_GE(slot.capacity, bytes);
        ASSERT_LE(slot.capacity, 2 * bytes + kMiB);
        if (!is_killed || random() % 2 == 0) slot.state = Slot::State::kWhole;
        uses[ranks[place]] = slot.use;
        for (const Role role : {Role::kOwn, Role::kCopy})
          ASSERT_LE(std::ranges::count(table.slots(), role, &Slot::role), 4);
        for (const auto& [rank, use] : kept_uses) ASSERT_NE(table.find_use(use), nullptr) << "rank " << rank;
      }
      if (is_killed) {
        table.start_attempt(save + 1, [](int worker) { return worker; });
        if (random() % 3 == 0) std::ranges::shuffle(ranks, random);
        if (random() % 6 == 0) ++world;
      } else if (random() % 4 != 0) {
        keep = cat(save);
        kept_uses = uses;
      }
    }
  }
}

}  // namespace
}  // namespace gradkeel::snapshot
