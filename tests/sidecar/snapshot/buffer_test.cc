// Allocating a part's memory within the room that there is, and giving it back.
#include <sys/stat.h>
#include <unistd.h>

#include "sidecar/snapshot/test_pod.h"

namespace gradkeel::snapshot {
namespace {

// What the kernel has allocated for the file.
uint64_t bytes_in_memory(const Fd& file) {
  struct stat status{};
  ::fstat(file.get(), &status);
  return status.st_blocks * 512;
}

TEST(SnapshotRoom, LeavesAMarginThatGrowsWithTheLimit) {
  const auto rooms =
      rooms_for_snapshots({{25600 * kMiB, 1000 * kMiB}, {256 * kMiB, 100 * kMiB}, {256 * kMiB, kMiB}});
  EXPECT_EQ(rooms[0].free, 868 * kMiB);
  EXPECT_EQ(rooms[1].free, 67 * kMiB);
  EXPECT_EQ(rooms[2].free, 0);
}

TEST(SnapshotRoom, ARefusalNamesTheTightestRoomAndTheShortfall) {
  EXPECT_EQ(error_of([] { next_step({{4096 * kMiB, 90 * kMiB}, {512 * kMiB, 70 * kMiB}}, 100 * kMiB); }),
            "30.00 MiB of memory is lacking under the sidecar's limit of 512.00 MiB");
  EXPECT_EQ(error_of([] { next_step({{4096 * kMiB, 60 * kMiB}, {512 * kMiB, 70 * kMiB}}, 100 * kMiB); }),
            "40.00 MiB of memory is lacking on the machine, which has 4.00 GiB");
}

TEST(SnapshotRoom, StepsShrinkWithTheRoom) {
  EXPECT_EQ(next_step({{0, 100000 * kMiB}}, 1000 * kMiB), 64 * kMiB);
  EXPECT_EQ(next_step({{0, 640 * kMiB}}, 100 * kMiB), 10 * kMiB);
  EXPECT_EQ(next_step({{0, 10 * kMiB}}, 10 * kMiB), kMiB);
  EXPECT_EQ(next_step({{0, 4096}}, 4096), 4096);
}

// Each would fit alone, and each has seen that before any has taken a page.
TEST(SnapshotBuffers, ThatAreAllocatedAtOnceStayWithinTheLimitThatTheyShare) {
  constexpr uint64_t kLimit = 64 * kMiB;
  constexpr int kSidecars = 8;
  std::deque<Buffer> buffers;
  for (int each = 0; each < kSidecars; ++each) buffers.emplace_back(24 * kMiB);
  const auto used = [&] {
    uint64_t bytes = 0;
    for (const Buffer& buffer : buffers) bytes += bytes_in_memory(buffer.file());
    return bytes;
  };
  std::atomic<int> looks = 0;
  const ReadRooms read_rooms = [&] {
    const uint64_t free = kLimit - std::min(kLimit, used());
    if (++looks <= kSidecars) eventually([&] { return looks >= kSidecars; });
    return std::vector<MemoryRoom>{{kLimit, free}};
  };
  std::atomic<int> refused = 0;
  {
    std::deque<std::jthread> threads;
    for (Buffer& buffer : buffers) {
      threads.emplace_back([&] {
        if (error_of([&] { buffer.allocate(read_rooms, [] {}); }).find("is lacking") != std::string::npos)
          ++refused;
      });
    }
  }
  EXPECT_GE(refused, kSidecars - 1);
  EXPECT_GE(used(), kSidecars * kMiB);
  EXPECT_LT(used(), kLimit);
}

TEST(SnapshotBuffers, AreAllocatedByTheSidecarAndCannotBeResized) {
  TestPod pod;
  const uint64_t capacity = pod.client.succeed(TestPart{"1", 0, 5 * kMiB}.begin_request("")).at("capacity");
  EXPECT_EQ(capacity, capacity_for(5 * kMiB));
  const Fd& file = pod.client.descriptor;
  EXPECT_GE(bytes_in_memory(file), capacity);
  EXPECT_NE(::ftruncate(file.get(), 0), 0);
  EXPECT_NE(::ftruncate(file.get(), static_cast<off_t>(2 * capacity)), 0);
  EXPECT_LT(::pwrite(file.get(), "x", 1, static_cast<off_t>(capacity)), 0);
}

TEST(SnapshotBuffers, ThatAreFreedTakeNoMemoryThoughARankStillHasThem) {
  TestPod pod;
  pod.client.write({"1", 0, 5 * kMiB}, "");
  const Fd file = std::move(pod.client.descriptor);
  pod.client.write({"2", 0, 10 * kMiB}, "");
  EXPECT_EQ(bytes_in_memory(file), 0);
}

TEST(SnapshotBuffers, KeepTheirBytesForAReaderWhenTheSidecarStops) {
  std::optional<TestPod> pod(std::in_place);
  const TestPart part{"1"};
  pod->client.write(part, "");
  const SharedPages pages(pod->client.descriptor, part.bytes);
  pod.reset();
  EXPECT_EQ(std::string_view(reinterpret_cast<const char*>(pages.data()), part.bytes), part.content());
}

}  // namespace
}  // namespace gradkeel::snapshot
