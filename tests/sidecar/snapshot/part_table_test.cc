// Which parts count, and which buffers are reused, added and freed.
#include "sidecar/snapshot/part_table.h"

#include "common/text/text.h"
#include "support/errors.h"

namespace gradkeel::snapshot {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::UnorderedElementsAre;

class SnapshotTable : public testing::Test {
 protected:
  struct Options {
    Role role = Role::kOwn;
    uint64_t bytes = 10 << 20;
    int ranks = 4;
    std::string name = "model";
  };

  // Returns its buffer.
  uint64_t put(const std::string& save, int rank, const std::string& keep, const Options& options) {
    Slot& slot =
        table.begin({{options.name, save, rank}, 0, options.ranks, options.bytes}, options.role, keep);
    slot.state = Slot::State::kWhole;
    return slot.buffer;
  }
  uint64_t put(const std::string& save, int rank, const std::string& keep) {
    return put(save, rank, keep, {});
  }

  std::vector<std::string> counting() const {
    std::vector<std::string> parts;
    for (const Slot& slot : table.slots()) {
      if (slot.state != Slot::State::kSpare)
        parts.push_back(cat(slot.label.id.save, '/', slot.label.id.rank));
    }
    return parts;
  }

  void restart() {
    table.start_attempt(table.attempt() + 1, [](int worker) { return worker; });
  }

  PartTable table;
};

TEST_F(SnapshotTable, EachRankAlternatesBetweenItsOwnTwoBuffers) {
  const std::array first{put("1", 0, ""), put("1", 1, "")};
  const std::array second{put("2", 0, "1"), put("2", 1, "1")};
  EXPECT_EQ(put("3", 1, "2"), first[1]);
  EXPECT_THAT(counting(), UnorderedElementsAre("2/0", "2/1", "3/1"));
  EXPECT_EQ(put("3", 0, "2"), first[0]);
  EXPECT_EQ(put("4", 0, "3"), second[0]);
  EXPECT_EQ(put("4", 1, "3"), second[1]);
  EXPECT_EQ(table.slots().size(), 4);
  EXPECT_THAT(table.take_freed(), IsEmpty());
}

TEST_F(SnapshotTable, AnOlderSaveStaysForAsLongAsItIsKept) {
  put("1", 0, "");
  const uint64_t other = put("2", 0, "1");
  for (const char* save : {"3", "4", "5"}) EXPECT_EQ(put(save, 0, "1"), other);
  EXPECT_THAT(counting(), ElementsAre("1/0", "5/0"));
}

TEST_F(SnapshotTable, NamesAreIndependent) {
  put("1", 0, "", {.name = "other"});
  put("2", 0, "");
  put("3", 0, "");
  EXPECT_THAT(counting(), ElementsAre("1/0", "3/0"));
}

TEST_F(SnapshotTable, ABufferIsReusedOnlyIfItIsOfAboutTheRightSize) {
  const uint64_t capacity = capacity_for(10 << 20);
  EXPECT_EQ(capacity, (10 << 20) + (12 << 10) + (64 << 10));
  const uint64_t least = (capacity - (1 << 20)) / 2;
  int saves = 0;
  for (const auto& [bytes, is_reused] :
       {std::pair(capacity, true), {capacity + 1, false}, {least, true}, {least - 1, false}}) {
    table = {};
    const uint64_t buffer = put(cat(++saves), 0, "");
    EXPECT_EQ(put(cat(++saves), 0, "", {.bytes = bytes}) == buffer, is_reused) << bytes;
    EXPECT_EQ(table.take_freed(), is_reused ? std::vector<uint64_t>() : std::vector{buffer});
  }
}

TEST_F(SnapshotTable, ARankThatOutgrowsItsBufferLeavesTheOthersTheirs) {
  const std::array first{put("1", 0, ""), put("1", 1, "", {.bytes = 20 << 20})};
  EXPECT_THAT(first, testing::Not(testing::Contains(put("2", 0, "", {.bytes = 20 << 20}))));
  EXPECT_EQ(put("2", 1, "", {.bytes = 20 << 20}), first[1]);
}

TEST_F(SnapshotTable, BuffersAreReusedAfterAttemptsThatEndInTheMiddleOfASave) {
  for (const int rank : {0, 1}) put("1", rank, "");
  put("1", 2, "", {Role::kCopy});
  const std::array second{put("2", 0, "1"), put("2", 1, "1"), put("2", 2, "1", {Role::kCopy})};
  for (const char* save : {"3", "4"}) {
    restart();
    table.begin({{"model", save, 0}, 0, 4, 10 << 20}, Role::kOwn, "1");
  }
  restart();
  EXPECT_THAT(counting(), ElementsAre("1/0", "1/1", "1/2"));
  EXPECT_EQ(second, (std::array{put("5", 0, "1"), put("5", 1, "1"), put("5", 2, "1", {Role::kCopy})}));
  EXPECT_THAT(table.take_freed(), IsEmpty());
}

TEST_F(SnapshotTable, ARankThatHasMovedHereTakesTheBuffersOfOneThatHasLeft) {
  const std::array old{put("1", 3, ""), put("2", 3, "1")};
  restart();
  EXPECT_EQ(put("3", 0, "2"), old[0]);
  EXPECT_EQ(put("4", 0, "3"), old[1]);
}

TEST_F(SnapshotTable, BuffersThatNobodyUsesAreFreedWhenALaterSaveBegins) {
  const uint64_t copy = put("1", 2, "", {Role::kCopy});
  put("1", 0, "");
  put("2", 0, "1");
  put("3", 0, "2");
  put("3", 1, "2");
  EXPECT_THAT(table.take_freed(), IsEmpty());
  put("4", 0, "3");
  EXPECT_THAT(table.take_freed(), ElementsAre(copy));
}

TEST_F(SnapshotTable, BuffersForAnotherNumberOfRanksAreFreedOnceTheyAreNotKept) {
  const std::array first{put("1", 0, ""), put("1", 2, "", {Role::kCopy})};
  const std::array second{put("2", 0, "1"), put("2", 2, "1", {Role::kCopy})};
  restart();
  put("3", 0, "2", {.ranks = 3});
  EXPECT_THAT(table.take_freed(), testing::ElementsAreArray(first));
  put("4", 0, "3", {.ranks = 3});
  EXPECT_THAT(table.take_freed(), testing::ElementsAreArray(second));
}

TEST_F(SnapshotTable, AHandOverDropsNothing) {
  put("1", 0, "");
  put("2", 0, "1");
  put("0", 3, "", {Role::kHandedOver});
  EXPECT_THAT(counting(), ElementsAre("1/0", "2/0", "0/3"));
}

TEST_F(SnapshotTable, ACopyMayComeBeforeThePodsOwnPartsButNotAfterALaterSave) {
  put("1", 0, "");
  put("2", 2, "1", {Role::kCopy});
  put("2", 0, "1");
  put("3", 0, "2");
  EXPECT_THAT(error_of([&] { put("1", 2, "", {Role::kCopy}); }), HasSubstr("a later save has begun"));
  EXPECT_THAT(error_of([&] { put("3", 0, "2", {Role::kCopy}); }), HasSubstr("a rank in this pod"));
  EXPECT_THAT(error_of([&] { put("2", 0, "2"); }), HasSubstr("both written and kept"));
  EXPECT_THAT(counting(), UnorderedElementsAre("2/0", "2/2", "3/0"));
}

TEST_F(SnapshotTable, ASaveIsKnownToBeWholeOnceItIsKeptInItsOwnAttempt) {
  put("1", 0, "");
  EXPECT_FALSE(table.has_whole_save());
  put("2", 0, "1");
  EXPECT_TRUE(table.has_whole_save());
  restart();
  put("3", 0, "2");
  EXPECT_FALSE(table.has_whole_save());
  put("4", 0, "3");
  EXPECT_TRUE(table.has_whole_save());
}

TEST_F(SnapshotTable, TheNumberOfBuffersIsBounded) {
  const Options options{.ranks = kMostBuffers + 1};
  for (size_t rank = 0; rank < kMostBuffers; ++rank) put("1", static_cast<int>(rank), "", options);
  EXPECT_THAT(error_of([&] { put("1", kMostBuffers, "", options); }), HasSubstr("2048 parts"));
  EXPECT_EQ(table.slots().size(), kMostBuffers);
}

}  // namespace
}  // namespace gradkeel::snapshot
